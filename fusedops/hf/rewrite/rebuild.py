"""A class's own forward, rebuilt for the patched instances: some globals exchanged, some statements rewritten."""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from fusedops.hf.core import Guard, Patch
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite import peephole
from fusedops.hf.rewrite.syntax import Source
from fusedops.nn import zero


class RebuiltForward:
    """A copy of a class's forward and its decorators, whose own globals have `rotations` and `registries` in place of
    the stock ones.

    Given `children`, statements that use them are rewritten too, into calls of `helpers`, which is a `Joins`. After
    that `edit` may change the definition, and says whether it did.
    """

    def __init__(
        self,
        owner: Any,
        rotations: Mapping[str, Any],
        registries: Mapping[str, Any],
        children: Any = None,
        helpers: Any = None,
        edit: Callable[[ast.FunctionDef, CodeType], bool] | None = None,
    ) -> None:
        self.rotations, self.registries, self.edit = rotations, registries, edit
        self.sites: Counter[str] = Counter()
        self.shared_inputs: list[tuple[str, ...]] = []  # the children that each `qkv` site joins, in order
        body = inspect.unwrap(owner.forward)
        code = body.__code__
        if children is not None or edit is not None:
            # Rewriting only adds speed, so a forward whose source cannot be trusted just keeps its code.
            with suppress(UnrecognisedError), failures_as_unrecognised():
                source, sites, shared = Source(body), self.sites, self.shared_inputs
                if children is not None:
                    sites, shared = peephole.rewrite(source.definition, code, children, rotations, bool(registries))
                if (edit is not None and edit(source.definition, code)) or sites:
                    code, self.sites, self.shared_inputs = source.compile(), sites, shared
        self.forward = with_globals(owner.forward, {**rotations, **registries, peephole.HELPERS: helpers}, code)


class RebuiltPatch(Patch):
    """By itself, for a module that only holds blocks, such as a decoder layer. `strict` and the counts ignore that."""

    kind = "layer"

    def __init__(self, module: nn.Module, counter: CallCounter, rebuilt: RebuiltForward) -> None:
        replaced = [rotation.stock for rotation in rebuilt.rotations.values()]
        super().__init__(module, counter, Guard(module, (), replaced, inspect.unwrap(type(module).forward)))
        self.rebuilt = rebuilt

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Not a whole layer, or ZeRO-3 would gather all its weights at once.
        if self.kind != RebuiltPatch.kind and zero.is_started() and zero.must_enter(module):
            return zero.run_block(self.run, module, args, kwargs)
        return self.rebuilt.forward(module, *args, **kwargs)


def with_globals(function: Any, replacements: Mapping[str, Any], code: CodeType | None = None) -> FunctionType:
    """A copy of `function` and its decorators, with these globals, and perhaps this code, in the innermost."""
    body = inspect.unwrap(function)
    return _rebuild(function, {**private_globals(body), **replacements}, code or body.__code__)


def _rebuild(function: Any, private: dict[str, Any], body: CodeType) -> FunctionType:
    """A copy of `function` whose innermost code is `body`, and sees `private` as its globals."""
    if not isinstance(function, FunctionType):
        raise UnrecognisedError("its forward has a decorator that cannot be rebuilt")
    inner = getattr(function, "__wrapped__", None)
    code, scope, cells = body, private, function.__closure__
    if inner is not None:
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise UnrecognisedError("its forward has a decorator that cannot be rebuilt")
        code, scope, replacement = function.__code__, function.__globals__, CellType(_rebuild(inner, private, body))
        cells = tuple(replacement if cell.cell_contents is inner else cell for cell in cells or ())
    return copy_function(function, code, scope, cells)


def private_globals(function: Callable[..., Any]) -> dict[str, Any]:
    """A copy of its globals without `__name__`. With it, Dynamo would look the names up in the real module."""
    return {name: value for name, value in function.__globals__.items() if name != "__name__"}


def copy_function(
    function: FunctionType, code: CodeType, scope: dict[str, Any], cells: tuple[CellType, ...] | None
) -> FunctionType:
    """With `function`'s name and defaults, but this code, these globals and this closure."""
    # Dynamo keeps compiled frames on the code object, and those of the stock function belong to other globals.
    copy = FunctionType(code.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
