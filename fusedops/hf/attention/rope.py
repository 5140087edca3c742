"""RoPE is a global function of the modeling file, so the attention's forward is copied with that global replaced."""

import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.attention import rope_forms, rope_probe
from fusedops.hf.core import Patch, ProbeCache, unless_sharded, unsupported
from fusedops.hf.core.guard import globals_used
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite.rebuild import RebuiltForward, RebuiltPatch

# The name only says which functions are worth a probe.
_NAMES = re.compile(r"_?apply\w*(rotary|rope)")
_OTHER_SHAPES = "q, k and the tables have shapes that the kernel does not take"


class RoPEPatch(RebuiltPatch):
    kind = "rope"

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        # One for all the layers of a class, so that torch.compile can share one graph between them.
        rebuilt = cache.once(type(module), lambda: _rebuild(type(module), cache.counter))
        return None if rebuilt is None else cls(module, cache.counter, rebuilt)


class FusedRotation(rope_probe.Rotation):
    """Takes the place of one `apply_rotary_pos_emb`."""

    def __init__(self, stock: Callable[..., Any], counter: CallCounter) -> None:
        super().__init__(stock)
        self.stock, self.counter = stock, counter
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
        in_fp32 = self.case(dim, q.dtype, other.dtype, q.shape, other.shape, cos, sin)
        return in_fp32 if isinstance(in_fp32, str) else rope_forms.apply(self.form, in_fp32, dim, q, k, cos, sin)

    def case(
        self, dim: int, q_dtype: torch.dtype, k_dtype: torch.dtype, q_shape: Any, k_shape: Any, cos: Tensor, sin: Tensor
    ) -> bool | str:
        """The kernel's `compute_in_fp32`, or why it cannot serve."""
        table = cos.shape
        if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != 3 or sin.shape != table:
            return _OTHER_SHAPES
        batch, tokens, width = q_shape[0], q_shape[3 - dim], q_shape[3]
        rotated = 2 * table[2] if self.form.tables == "pairs" else table[2]
        if k_shape[0] != batch or k_shape[3 - dim] != tokens or k_shape[3] != width:
            return _OTHER_SHAPES
        if (table[0] != 1 and table[0] != batch) or table[1] != tokens or not 0 < rotated <= width or rotated % 2:
            return _OTHER_SHAPES
        in_fp32 = self.cases.get((q_dtype, cos.dtype, width - rotated > 0))
        if in_fp32 is None or k_dtype != q_dtype or sin.dtype != cos.dtype:
            return "no kernel rotates as it does with these dtypes and widths"
        if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
            return "the tables require grad"
        return in_fp32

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


def _rebuild(owner: type[nn.Module], counter: CallCounter) -> RebuiltForward | None:
    """The class's forward with its rotations fused, or None if it has none."""
    fused = {}
    for name in _rotations(inspect.getattr_static(owner, "forward", None)):
        with failures_as_unrecognised(f"`{name}` has no kernel: "):
            fused[name] = FusedRotation(inspect.unwrap(owner.forward).__globals__[name], counter)
    if fused:
        return RebuiltForward(owner, fused, {})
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
