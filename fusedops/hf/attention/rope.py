"""RoPE. It is a global function of the modeling file, so the attention's own forward is rebuilt over other globals."""

import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.attention import rope_forms, rope_probe
from fusedops.hf.core.guard import globals_used
from fusedops.hf.core.inputs import unless_sharded, unsupported
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite.rebuild import Plan, RebuiltForward, RebuiltPatch

# The name only says which functions are worth a probe.
_NAMES = re.compile(r"_?apply\w*(rotary|rope)")


class RoPEPatch(RebuiltPatch):
    kind = "rope"
    rebuilt: "RotatingForward"

    def __init__(self, module: nn.Module, rebuilt: "RotatingForward") -> None:
        super().__init__(module, rebuilt.counter, rebuilt, [rotation.stock for rotation in rebuilt.rotations.values()])

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        # One for all the layers of a class, so that torch.compile can share one graph between them.
        rebuilt = cache.once(type(module), lambda: _examine(type(module), cache.counter))
        return None if rebuilt is None else cls(module, rebuilt)


class FusedRotation:
    """Takes the place of one `apply_rotary_pos_emb`."""

    def __init__(self, stock: Callable[..., Any], counter: CallCounter) -> None:
        self.stock = stock
        self.counter = counter
        finding = rope_probe.examine(stock)
        self.form, self.signature, self.names, self.understood, self.default_dim, self.cases = finding[:6]
        self.may_lack_k, self.may_lack_batch = finding.may_lack_k, finding.may_lack_batch
        self.has_usual_order = self.signature.k is not None and self.names[2:4] == ("cos", "sin")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, dim = self.bind(args, kwargs)
        result = "the call has other arguments" if inputs is None else self._rotate(dim, *inputs)
        if isinstance(result, str):
            self.counter.count_fallback(result)
            return self.stock(*args, **kwargs)
        self.counter.count_fused()
        return result

    def _rotate(self, dim: int, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        """The result, or why the kernel cannot give it."""
        alone = k is None and self.may_lack_k
        reason = unsupported(q, cos, sin) if alone else unsupported(q, k, cos, sin)
        if reason and not (alone or self.form.moves_channels) and getattr(q, "ndim", None) == 4:
            reason = unless_sharded(reason, (q, k), (cos, sin))
        if reason:
            return reason
        if self.may_lack_batch and dim == 2 and q.ndim == 3:
            result = self._rotate(dim, q[None], None if alone else k[None], cos[None], sin[None])
            return result if isinstance(result, str) else rope_probe.without_batch(result)
        other = q if alone else k
        in_fp32, reason = self.case(dim, q.dtype, other.dtype, q, other, cos, sin)
        return reason if in_fp32 is None else rope_forms.apply(self.form, in_fp32, dim, q, k, cos, sin)

    def case(
        self, dim: int, q_dtype: torch.dtype, k_dtype: torch.dtype, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[bool | None, str]:
        """The kernel's `compute_in_fp32`, or None and why it cannot serve. Only the shapes of q and k are read."""
        spare = self._spare_channels(dim, q, k, cos, sin)
        if spare < 0:
            return None, "q, k and the tables have shapes that the kernel does not take"
        in_fp32 = self.cases.get((q_dtype, cos.dtype, spare > 0))
        if in_fp32 is None or k_dtype != q_dtype or sin.dtype != cos.dtype:
            return None, "no kernel rotates as it does with these dtypes and widths"
        if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
            return None, "the tables require grad"
        return in_fp32, ""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...] | None, int]:
        """(q, k, cos, sin), or None if the call has an argument that the kernel lacks; and the heads' dimension."""
        if len(args) == 4 and not kwargs and self.has_usual_order:
            return args, self.default_dim
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        dim = given.get("unsqueeze_dim", self.default_dim)
        if len(given) != len(args) + len(kwargs) or dim not in (1, 2) or any(n not in self.understood for n in given):
            return None, dim
        q, k, names = self.signature
        tables = [given.get(name) for name in names]
        if len(tables) == 1:
            if type(table := tables[0]) is not Tensor or table.dtype != torch.complex64:
                return None, dim
            tables = [table.real, table.imag]
        return (given.get(q), None if k is None else given.get(k), *tables), dim

    def _spare_channels(self, dim: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> int:
        """How many channels of a head are not rotated; negative if the kernel would read these shapes otherwise."""
        q_shape, k_shape, table = q.shape, k.shape, cos.shape
        if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != 3 or sin.shape != table:
            return -1
        batch, tokens, width = q_shape[0], q_shape[3 - dim], q_shape[3]
        rotated = 2 * table[2] if self.form.tables == "pairs" else table[2]
        if k_shape[0] != batch or k_shape[3 - dim] != tokens or k_shape[3] != width:
            return -1
        if (table[0] != 1 and table[0] != batch) or table[1] != tokens or rotated == 0 or rotated % 2:
            return -1
        return width - rotated


class RotatingForward(RebuiltForward):
    """An attention's forward, with its rotations fused. `known` saves examining them again."""

    def __init__(
        self,
        owner: type[nn.Module],
        counter: CallCounter,
        plan: Plan | None = None,
        known: dict[str, FusedRotation] | None = None,
    ) -> None:
        self.counter = counter
        self.rotations = known or dict(_fused_rotations(inspect.unwrap(owner.forward), counter))
        super().__init__(owner, self.rotations, plan)


def _fused_rotations(body: FunctionType, counter: CallCounter) -> Iterator[tuple[str, FusedRotation]]:
    for name in _rotations(body):
        try:
            with failures_as_unrecognised():
                rotation = FusedRotation(body.__globals__[name], counter)
        except UnrecognisedError as reason:
            raise UnrecognisedError(f"`{name}` has no kernel: {reason}") from None
        yield name, rotation


def _examine(owner: type[nn.Module], counter: CallCounter) -> RotatingForward | None:
    if _rotations(inspect.getattr_static(owner, "forward", None)):
        return RotatingForward(owner, counter)
    for name, member in vars(owner).items():
        if rotations := _rotations(member):
            raise UnrecognisedError(f"it calls `{rotations[0]}` from `{name}`, not from its forward")
    return None


def _rotations(method: Any) -> list[str]:
    body = inspect.unwrap(method) if isinstance(method, FunctionType) else None
    if not isinstance(body, FunctionType):
        return []
    names = globals_used(body.__code__)
    return [name for name in names if _NAMES.match(name) and callable(body.__globals__.get(name))]
