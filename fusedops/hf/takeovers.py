"""Notices patched blocks that no call reaches any more, because another library has replaced them or their forward."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedops.hf.core import Patch, model, patch_of
from fusedops.hf.core.patch import forward_slot
from fusedops.hf.report import CallCounter, Left, PatchError, left_lines

_MOST_OBJECTS = 500  # to search for a wrapper's way to the patch
_HOLDER = "layer"
_NONE = type(None)  # It stands for a dead reference.


class _Entry(NamedTuple):
    block: Left  # without a reason
    module: Callable[[], nn.Module | None]
    parent: Callable[[], nn.Module | None]


class Takeovers:
    """Iterates over the blocks that are taken over now. It keeps no module alive."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def watch(self, modules: dict[str, nn.Module], kinds: dict[nn.Module, str]) -> None:
        """`modules` are a model's, by name and parents first. Those that hold a block are watched too."""
        kinds, root = dict(kinds), next(iter(modules))
        for name, module in reversed(modules.items()):
            if (kind := kinds.get(module)) is not None:
                parent = None if name == root else modules[name.rpartition(".")[0]]
                block = Left(kind, name, type(module).__name__, "")
                self.entries.append(
                    _Entry(block, weakref.ref(module), _NONE if parent is None else weakref.ref(parent))
                )
                if parent is not None:
                    kinds.setdefault(parent, _HOLDER)

    def __iter__(self) -> Iterator[Left]:
        for block, module, parent in reversed(self.entries):
            reason = _replaced_module(block.name, module(), parent())
            if reason := reason or (None if block.kind == _HOLDER else _replaced_forward(module())):
                yield block._replace(reason=reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class StrictStage(model.Stage):
    """A block that is taken over cannot raise, as it is not called. So its model does."""

    kind = "strict"
    counted = False

    def __init__(self, takeovers: Takeovers, lenient: Collection[str]) -> None:
        self.counter, self.takeovers, self.lenient = CallCounter(self.kind, strict=True), takeovers, lenient

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if lines := self.lines():
            raise PatchError("strict=True, but these blocks were taken over after patching:\n" + lines)
        return forward(model, args, kwargs)

    @torch.compiler.assume_constant_result  # Dynamo traces again when a module or its forward is replaced.
    def lines(self) -> str:
        return "\n".join(left_lines([block for block in self.takeovers if block.kind not in self.lenient]))


def _replaced_module(name: str, module: nn.Module | None, parent: nn.Module | None) -> str | None:
    child = None if parent is None else parent._modules.get(name.rpartition(".")[2])
    if child is None or child is module or any(each is module or patch_of(each) for each in child.modules()):
        return None
    return f"a {type(child).__module__}.{type(child).__name__} has taken its place"


def _replaced_forward(module: nn.Module | None) -> str | None:
    if module is None or (patch := patch_of(module)) is None:
        return None
    forward = vars(module).get(forward_slot(module), type(module).forward)
    # Globals come second, as they could use up the search.
    if forward == patch.forward or any(_leads_to(forward, patch, module, by_globals) for by_globals in (False, True)):
        return None
    function = getattr(forward, "func", forward)
    if not hasattr(function, "__code__"):
        return f"its forward is now a {type(function).__module__}.{type(function).__name__}"
    # `functools.wraps` would have given it our names.
    return f"its forward is now `{function.__code__.co_name}` of {function.__globals__.get('__name__')}"


def _leads_to(forward: Any, patch: Patch, module: nn.Module, by_globals: bool) -> bool:
    """Whether it is a wrapper: one that holds the patch's forward, or names an attribute or a global that does."""
    found, seen = [forward], set[int]()
    for value in found:
        if value is patch or (type(value) is FunctionType and value.__globals__ is vars(model)):  # its `__func__`
            return True
        if id(value) in seen or len(seen) > _MOST_OBJECTS or issubclass(type(value), (nn.Module, type, ModuleType)):
            continue
        seen.add(id(value))
        if type(value) is FunctionType:
            found += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            for names in (vars(module), value.__globals__) if by_globals else (vars(module),):
                found += [names[name] for name in value.__code__.co_names if name in names]
        else:
            found += filter(gc.is_tracked, gc.get_referents(value)[:_MOST_OBJECTS])
    return False
