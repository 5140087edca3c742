"""RoPE. It is a global function of the modeling file, so the attention's own forward is rebuilt over other globals."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from . import rope_probe
from .base import Patch, Survey
from .guards import unsupported
from .probe import UnrecognisedError, failures_as_unrecognised, neutral_state
from .report import Tally

# The name only says which functions are worth a trial.
_NAMES = re.compile(r"_?apply\w*(rotary|rope)")


class RoPEPatch(Patch):
    kind = "rope"

    def __init__(self, module: nn.Module, rebuilt: "RebuiltForward") -> None:
        super().__init__(module, rebuilt.tally)
        self.rebuilt = rebuilt

    @classmethod
    def recognise(cls, module: nn.Module, survey: Survey) -> Patch | None:
        # One for all the layers of a class, so that torch.compile can share one graph between them.
        rebuilt = survey.once(type(module), lambda: _examine(type(module), survey.tally))
        return None if rebuilt is None else cls(module, rebuilt)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rebuilt = self.rebuilt
        for name, value in rebuilt.copied:
            if rebuilt.source.get(name) is not value:
                return self.fall_back(f"the global `{name}` was replaced after patching", module, args, kwargs)
        return rebuilt.forward(module, *args, **kwargs)


class FusedRotation:
    """Takes the place of one `apply_rotary_pos_emb`."""

    def __init__(self, stock: Callable[..., Any], tally: Tally) -> None:
        self.stock = stock
        self.tally = tally
        self.form, self.names, self.understood, self.default_dim, self.cases = rope_probe.examine(stock)

    def rotate(self, *args: Any, **kwargs: Any) -> Any:
        inputs, dim = (args, self.default_dim) if len(args) == 4 and not kwargs else self._bind(args, kwargs)
        reason = "the call has other arguments" if inputs is None else unsupported(*inputs)
        if inputs is not None and reason is None:
            q, k, cos, sin = inputs
            spare = self._spare_channels(dim, q, k, cos, sin)
            in_fp32 = self.cases.get((q.dtype, cos.dtype, spare > 0))
            if spare < 0:
                reason = "q, k and the tables have shapes that the kernel does not take"
            elif in_fp32 is None or k.dtype != q.dtype or sin.dtype != cos.dtype:
                reason = "no kernel rotates as it does with these dtypes and widths"
            elif (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
                reason = "the tables require grad"
            else:
                self.tally.count_fused()
                return rope_probe.apply(self.form, in_fp32, dim, q, k, cos, sin)
        self.tally.count_fallback(str(reason))
        return self.stock(*args, **kwargs)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...] | None, int]:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        dim = given.get("unsqueeze_dim", self.default_dim)
        if len(given) != len(args) + len(kwargs) or dim not in (1, 2) or any(n not in self.understood for n in given):
            return None, dim
        return tuple(given.get(name) for name in self.names[:4]), dim

    def _spare_channels(self, dim: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> int:
        """How many channels of a head are not rotated; negative if the kernel would read these shapes otherwise."""
        q_shape, k_shape, table = q.shape, k.shape, cos.shape
        if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != 3 or sin.shape != table:
            return -1
        batch, tokens, width = q_shape[0], q_shape[3 - dim], q_shape[3]
        rotated = 2 * table[2] if self.form.tables == "half" else table[2]
        if k_shape[0] != batch or k_shape[3 - dim] != tokens or k_shape[3] != width:
            return -1
        if (table[0] != 1 and table[0] != batch) or table[1] != tokens or rotated == 0 or rotated % 2:
            return -1
        return width - rotated


class RebuiltForward:
    """A class's forward, with its decorators, over a private copy of its globals in which the rotations are fused."""

    def __init__(self, owner: type[nn.Module], tally: Tally) -> None:
        self.owner = owner
        self.tally = tally
        body = inspect.unwrap(owner.forward)
        self.source = body.__globals__
        if any(_globals_used(body.__code__, "STORE_GLOBAL")):
            raise UnrecognisedError("its forward assigns to a global")
        used = dict.fromkeys(_globals_used(body.__code__))
        self.copied = tuple((name, self.source[name]) for name in used if name in self.source)

        # Given `__name__`, Dynamo would look the names up in the real module.
        private = {name: value for name, value in self.source.items() if name != "__name__"}
        for name in _rotations(body):
            try:
                with failures_as_unrecognised():
                    private[name] = FusedRotation(self.source[name], tally).rotate
            except UnrecognisedError as reason:
                raise UnrecognisedError(f"`{name}` has no kernel: {reason}") from None
        self.forward = _rebuild(owner.forward, private)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.owner, self.tally)


def _restore(owner: type[nn.Module], tally: Tally) -> RebuiltForward:
    """Functions cannot be pickled or copied, so a copy examines the class afresh."""
    with neutral_state():
        return RebuiltForward(owner, tally)


def _examine(owner: type[nn.Module], tally: Tally) -> RebuiltForward | None:
    if _rotations(inspect.getattr_static(owner, "forward", None)):
        return RebuiltForward(owner, tally)
    for name, member in vars(owner).items():
        if rotations := _rotations(member):
            raise UnrecognisedError(f"it calls `{rotations[0]}` from `{name}`, not from its forward")
    return None


def _rotations(method: Any) -> list[str]:
    body = inspect.unwrap(method) if isinstance(method, FunctionType) else None
    if not isinstance(body, FunctionType):
        return []
    names = dict.fromkeys(_globals_used(body.__code__))
    return [name for name in names if _NAMES.match(name) and callable(body.__globals__.get(name))]


def _globals_used(code: CodeType, opname: str = "LOAD_GLOBAL") -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == opname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, opname)


def _rebuild(function: Any, private: dict[str, Any]) -> FunctionType:
    """A copy of `function` whose innermost body sees `private` as its globals."""
    if not isinstance(function, FunctionType):
        raise UnrecognisedError("its forward has a decorator that cannot be rebuilt")
    inner = getattr(function, "__wrapped__", None)
    scope, cells = private, function.__closure__
    if inner is not None:
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise UnrecognisedError("its forward has a decorator that cannot be rebuilt")
        scope, replacement = function.__globals__, CellType(_rebuild(inner, private))
        cells = tuple(replacement if cell.cell_contents is inner else cell for cell in cells or ())
    # Dynamo keeps compiled frames on the code object, and those of the stock function belong to other globals.
    rebuilt = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt
