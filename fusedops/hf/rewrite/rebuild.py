"""A class's own forward, rebuilt for the patched instances: some globals exchanged, some statements rewritten."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from fusedops.hf.core.guard import Guard
from fusedops.hf.core.patch import Patch
from fusedops.hf.core.probe import UnrecognisedError, failures_as_unrecognised
from fusedops.hf.report import CallCounter
from fusedops.hf.rewrite import peephole
from fusedops.hf.rewrite.source import Source


class Plan(NamedTuple):
    """What to rewrite a forward for."""

    children: peephole.Children
    helpers: object  # a Joins


class RebuiltForward:
    """With its decorators, over a private copy of its globals in which `rotations` take the place of the stock ones."""

    def __init__(self, owner: type[nn.Module], rotations: Mapping[str, Any], plan: Plan | None) -> None:
        body = inspect.unwrap(owner.forward)
        private = private_globals(body) | dict(rotations)
        code = body.__code__
        self.sites: Counter[str] = Counter()
        if plan is not None:
            code, self.sites = _rewritten(body, plan.children, rotations)
            private[peephole.HELPERS] = plan.helpers
        self.forward = _rebuild(owner.forward, private, code)


class RebuiltPatch(Patch):
    def __init__(
        self, module: nn.Module, counter: CallCounter, rebuilt: RebuiltForward, replaced: Iterable[Any] = ()
    ) -> None:
        super().__init__(module, counter, Guard(module, (), replaced, inspect.unwrap(type(module).forward)))
        self.rebuilt = rebuilt

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.rebuilt.forward(module, *args, **kwargs)


def _rewritten(
    body: FunctionType, children: peephole.Children, rotations: Mapping[str, Any]
) -> tuple[CodeType, Counter[str]]:
    """The code and its sites. Without a source to trust, the code as it is: joining is never owed."""
    try:
        with failures_as_unrecognised():
            source = Source(body)
            sites = peephole.rewrite(source.definition, body.__code__, children, rotations)
            code = source.compile() if sites else None
    except UnrecognisedError:
        code = None
    return (body.__code__, Counter()) if code is None else (code, sites)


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
    """A copy of its globals without `__name__`, given which Dynamo would look the names up in the real module."""
    return {name: value for name, value in function.__globals__.items() if name != "__name__"}


def copy_function(
    function: FunctionType, code: CodeType, scope: dict[str, Any], cells: tuple[CellType, ...] | None
) -> FunctionType:
    """With `function`'s name and defaults, but this code, these globals and this closure."""
    # Dynamo keeps compiled frames on the code object, and those of the stock function belong to other globals.
    copy = FunctionType(code.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
