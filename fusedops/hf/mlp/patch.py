"""Gated MLPs.

Plain projections make one `gated_mlp`, and frozen ones with LoRA or four bits make its like, as do those in FP8. Any
others run one by one, so that hooks, sharding and other adapters and formats keep working, and the activation is fused
between them.
"""

import re
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.autograd import gated_mlp as mlp_function
from fusedops.autograd.coded_norm import values_of
from fusedops.autograd.function import cast_with_masters, snapshot
from fusedops.functional.elementwise import gated_activation, packed_gated_activation
from fusedops.hf.core import Patch, ProbeCache, probe, unless_sharded, unsupported, unsupported_gemm
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.linear import dense, frozen, lora, weights
from fusedops.hf.mlp.graph import Structure
from fusedops.hf.report import JoinCounter
from fusedops.nn import zero
from fusedops.nn.plain import is_observed, mlp_weights

_NAMES = re.compile(r"(MLP|Mlp|FeedForward|FFN)$")
_CHILDREN = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}, {"w1", "w2", "w3"})


class MLPPatch(InnerPatch):
    kind = "mlp"
    joins: JoinCounter

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        self.mlp = Structure(module, cache)
        super().__init__(module, cache.counter, self.mlp.guard)

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if len(module._modules) >= 2 else None

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        return bool(_NAMES.search(type(module).__name__)) or any(names <= module._modules.keys() for names in _CHILDREN)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        mlp, x = self.mlp, args[0]
        if reason := mlp.activation_changed(module):
            return self.fall_back(reason, module, args, kwargs)
        if (y := self._whole(module, x)) is not None:
            self.counter.count_fused()
            return y
        # In the stock order, so that adapters with dropout draw the same random numbers.
        projected = []
        for name in mlp.inputs:
            projection = getattr(module, name)
            y = dense.project(self.joins, projection, x)
            # The stock ReLU saves its result and not its input, so a hook that keeps that input may write to it.
            projected.append(snapshot(y) if mlp.activation in ("relu", "relu2") and is_observed(projection) else y)
        return dense.project(self.joins, getattr(module, mlp.down), self._activate(module, *projected), True)

    def fall_back(self, reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for child in () if is_dynamo_compiling() else module.children():
            lora.take_dropouts(child)
        args, kwargs = tuple([values_of(each) for each in args]), {key: values_of(kwargs[key]) for key in kwargs}
        return super().fall_back(reason, module, args, kwargs)

    def projections(self, module: nn.Module) -> list[Any]:
        """Gate, up and down; or the one that packs the first two, and down."""
        inputs = self.mlp.inputs if self.mlp.gate_first else self.mlp.inputs[::-1]
        return [module._modules.get(name) for name in (*inputs, self.mlp.down)]

    def _whole(self, module: nn.Module, x: Any) -> Tensor | None:
        """The result, if the projections' weights can be read and there is enough work."""
        children = module._modules
        projections = [*map(children.get, self.mlp.inputs), children.get(self.mlp.down)]
        found: Any = mlp_weights(x, *projections)
        if found is None and len(projections) == 3 and (state := weights.fp8_state(projections[0])) is not None:
            y = state.mlp(x, self.projections(module), self.mlp.activation)
            self.joins.count("fp8_mlp", y is not None)
            return y
        if found is None:
            is_frozen = self.mlp.gate_first and not is_dynamo_compiling() and any(map(frozen.kinds_of, projections))
            return frozen.mlp(self.joins, x, projections, self.mlp.activation) if is_frozen else None
        if unsupported_gemm(x, *found):
            return None
        gate, up, down = (found[0], None, found[1]) if len(found) == 2 else found
        if not self.mlp.gate_first:
            gate, up = up, gate
        if gate is None or gate.shape[1:] != x.shape[-1:] or (up is not None and up.shape != gate.shape):
            return None
        casts = None
        if _torch.is_any_autocast_enabled():
            x, casts, gate, up, down = cast_with_masters(x, gate, up, down)
        return mlp_function.apply_checked(x, casts, gate, up, down, self.mlp.activation)

    def _activate(self, module: nn.Module, first: Tensor, second: Any = None) -> Tensor:
        """activation(gate) * up, from the results of two projections or of one that packs both."""
        if len(self.mlp.inputs) == 1:
            if self.mlp.gate_first and unsupported(first) is None and first.shape[-1] % 2 == 0:
                self.counter.count_fused()
                return packed_gated_activation(first, self.mlp.activation)
            first, second = first.chunk(2, dim=-1)
        gate, up = (first, second) if self.mlp.gate_first else (second, first)
        if reason := unsupported(gate, up):
            reason = unless_sharded(reason, (gate, up), elementwise=True)
        if reason is None and (gate.dtype != up.dtype or gate.shape != up.shape):
            reason = "gate and up differ in dtype or shape"
        if reason is None:
            self.counter.count_fused()
            return gated_activation(gate, up, self.mlp.activation)
        # Not the stock forward: that would run the projections, and their hooks, a second time.
        self.counter.count_fallback(reason)
        return (self.mlp.function if self.mlp.child is None else getattr(module, self.mlp.child))(gate) * up
