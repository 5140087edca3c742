"""Gated MLPs.

Plain projections make one `gated_mlp`. Any others are called as modules, so that adapters, hooks, quantisation and
sharding keep working, and only the activation and plain LoRA are fused.
"""

import functools
import re
from typing import Any

from torch import Tensor, nn

from fusedops.autograd import gated_mlp as mlp_function
from fusedops.autograd.function import cast_for_gemm, snapshot
from fusedops.functional.elementwise import gated_activation, packed_gated_activation
from fusedops.hf.core import activation, probe
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import unless_sharded, unsupported, unsupported_gemm
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.linear import dense
from fusedops.hf.mlp.graph import read_structure
from fusedops.hf.report import JoinCounter
from fusedops.nn.plain import is_observed, mlp_weights

_NAMES = re.compile(r"(MLP|Mlp|FeedForward|FFN)$")
_CHILDREN = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}, {"w1", "w2", "w3"})


class MLPPatch(InnerPatch):
    kind = "mlp"
    joins: JoinCounter

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        structure, read = read_structure(module)
        super().__init__(module, cache.counter, Guard(module, read))
        self.inputs, self.gate_first, self.down, source = structure

        # The activation is a child module or a function.
        self.child: str | None = None
        try:
            if isinstance(source, str):
                child = getattr(module, source)
                self.activation, read = cache.once(probe.fingerprint(child), lambda: activation.name_module(child))
                self.child, self.child_guard = source, Guard(child, read)
            else:
                self.function = functools.partial(source[0], **dict(source[1]))
                self.activation = cache.once(source, lambda: activation.name_function(self.function))
        except UnrecognisedError as reason:
            raise UnrecognisedError(f"its activation has no kernel: {reason}") from None

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        return cls(module, cache) if len(module._modules) >= 2 else None

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        return bool(_NAMES.search(type(module).__name__)) or any(names <= module._modules.keys() for names in _CHILDREN)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) + len(kwargs) != 1 or (kwargs and self.input_name not in kwargs):
            return self.fall_back("the call has further arguments", module, args, kwargs)
        if self.child is not None and (reason := self._child_needed(module._modules.get(self.child))):
            return self.fall_back(reason, module, args, kwargs)
        x = args[0] if args else kwargs[self.input_name]
        if (y := self._whole(module, x)) is not None:
            self.counter.count_fused()
            return y
        hidden = self._packed(module, x) if len(self.inputs) == 1 else self._separate(module, x)
        return dense.project(self.joins, getattr(module, self.down), hidden, None)

    def _project(self, module: nn.Module, name: str, x: Any, copies: dict[int, Tensor]) -> Any:
        projection = getattr(module, name)
        y = dense.project(self.joins, projection, x, copies)
        # ReLU saves its result, so a hook that keeps its input may write to it.
        return snapshot(y) if self.activation in ("relu", "relu2") and is_observed(projection) else y

    def _child_needed(self, child: nn.Module | None) -> str | None:
        if child is None or type(child).forward is not self.child_guard.forward:
            return "the activation was replaced after patching"
        if is_observed(child):
            return "the activation has hooks, or a forward of its own"
        return self.child_guard.changed(child)

    def _whole(self, module: nn.Module, x: Any) -> Tensor | None:
        """The result, if the projections are plain and there is enough work."""
        children = module._modules
        found = mlp_weights(x, *map(children.get, self.inputs), children.get(self.down))
        if found is None or unsupported_gemm(x, *found):
            return None
        gate, up, down = (found[0], None, found[1]) if len(found) == 2 else found
        if not self.gate_first:
            gate, up = up, gate
        if gate is None or gate.shape[1:] != x.shape[-1:] or (up is not None and up.shape != gate.shape):
            return None
        return mlp_function.apply_checked(*cast_for_gemm(x, gate, up, down), self.activation)

    def _separate(self, module: nn.Module, x: Any) -> Tensor:
        # In the stock order, so that adapters with dropout draw the same random numbers.
        copies: dict[int, Tensor] = {}
        return self._combine(module, *[self._project(module, name, x, copies) for name in self.inputs])

    def _packed(self, module: nn.Module, x: Any) -> Tensor:
        both = self._project(module, self.inputs[0], x, {})
        if self.gate_first and unsupported(both) is None and both.shape[-1] % 2 == 0:
            self.counter.count_fused()
            return packed_gated_activation(both, self.activation)
        return self._combine(module, *both.chunk(2, dim=-1))

    def _combine(self, module: nn.Module, first: Tensor, second: Tensor) -> Tensor:
        gate, up = (first, second) if self.gate_first else (second, first)
        if reason := unsupported(gate, up):
            reason = unless_sharded(reason, (gate, up), elementwise=True)
        if reason is None and (gate.dtype != up.dtype or gate.shape != up.shape):
            reason = "gate and up differ in dtype or shape"
        if reason is None:
            self.counter.count_fused()
            return gated_activation(gate, up, self.activation)
        # Not the stock forward: that would run the projections, and their hooks, a second time.
        self.counter.count_fallback(reason)
        return (self.function if self.child is None else getattr(module, self.child))(gate) * up
