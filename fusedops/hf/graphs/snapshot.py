"""All that a layer's graphs have built in: its modules' attributes, its weights' addresses and its code."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fusedops import _torch
from fusedops.hf.attention.patch import registry_of
from fusedops.hf.core import Guard, patch_of, probe
from fusedops.hf.core.guard import globals_used, is_library
from fusedops.hf.core.patch import Patch, class_forward

_describe = operator.attrgetter("dtype", "nbytes", "requires_grad")  # With the strides, they stand for a shape too.


class Snapshot:
    """`guards` has one for each class of module, and is shared among layers."""

    def __init__(self, layer: nn.Module, guards: dict[type, Guard]) -> None:
        self.refusal: str | None = None
        self.views: list[Iterable[Any]] = []  # of the values of each container
        self.empty: list[Any] = []  # the other containers, most of which are tables of hooks
        self.tensors: list[Tensor] = []
        self.functions: list[FunctionType] = []  # those that are attributes
        modules, seen = list(layer.modules()), set[int]()
        self.examples = {type(each): each for each in modules[1:]}
        self.guards: dict[type, Guard] = {}
        self.is_causal = all(getattr(each, "is_causal", True) for each in modules)
        self.names = [each.name for each in probe.forward_parameters(layer)]
        self.places = [(each._parameters, name) for each in modules for name in each._parameters]
        self.trained = [each for each in layer.parameters() if each.requires_grad]
        for module in modules:
            self.refusal = self.refusal or _refusal(module)
            if type(module) not in self.guards:
                self.guards[type(module)] = self._or_refuse(_guard_of(module, guards))
            if (name := registry_of(type(module))) is not None:
                registry = inspect.unwrap(type(module).forward).__globals__[name]
                self._visit(registry, seen)
                self._visit(getattr(registry, "_global_mapping", None), seen)
        self.functions.clear()  # The attention function has a guard of its own.
        self._visit(layer, seen)
        self.closures = self._or_refuse(_guard(None, (), self.functions)) if self.functions else None
        self.contents, self.addresses = list(itertools.chain.from_iterable(self.views)), self._addresses()
        with _torch.no_subclass_functions():
            self.versions = list(map(_torch.version_of, self.tensors))
            self.descriptions = list(map(_describe, self.tensors))
            self.strides = list(map(Tensor.stride, self.tensors))
            if len({each.device for each in self.tensors}) > 1:
                self.refusal = "its tensors are on several devices"
        if sum(each[2] for each in self.descriptions) != len(self.trained):
            self.refusal = self.refusal or "it trains a tensor that is not a plain parameter"

    def _or_refuse(self, guard: Guard | str) -> Guard:
        if not isinstance(guard, str):
            return guard
        self.refusal = self.refusal or guard
        return Guard(None, replaced=())

    def _visit(self, value: Any, seen: set[int]) -> None:
        if self.refusal and callable(value) and not isinstance(value, nn.Module):  # A hook can reach anything.
            return
        if isinstance(value, MethodType):
            self._visit(value.__self__, seen)
            value = None if value.__func__ is getattr(type(value.__self__), "forward", None) else value.__func__
        if isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__", "")):
            self.functions.append(value)
        if id(value) in seen or isinstance(value, (type, ModuleType, Patch)) or inspect.isroutine(value):
            return
        seen.add(id(value))
        if isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
            self.tensors.append(value)
        elif isinstance(value, (Tensor, np.ndarray)) and not type(value).__module__.startswith("fusedops."):
            self.refusal = self.refusal or f"it holds a {type(value).__name__}, as when its weights are sharded"
            return
        if isinstance(value, (dict, list, set, tuple)):
            parts = list(view := dict.values(value) if isinstance(value, dict) else value)
            self.views.append(view) if parts else self.empty.append(value)
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, *value.keywords.values()]
        else:
            parts = [vars(value)] if hasattr(value, "__dict__") else []
        for part in parts:
            self._visit(part, seen)

    def _addresses(self) -> list[int]:
        with _torch.no_subclass_functions():
            return list(map(Tensor.data_ptr, self.tensors))

    def has_moved(self) -> bool:
        return self._addresses() != self.addresses

    def was_written_to(self) -> bool:
        with _torch.no_subclass_functions():
            return list(map(_torch.version_of, self.tensors)) != self.versions

    def holds(self, layer: nn.Module, unchanged: set[Guard]) -> bool:
        """The layers of one call share `unchanged`, so that each class's code is compared once."""
        with _torch.no_subclass_functions():
            if (
                list(map(_describe, self.tensors)) != self.descriptions
                or list(map(Tensor.stride, self.tensors)) != self.strides
                or list(map(Tensor.data_ptr, self.tensors)) != self.addresses
            ):
                return False
        return self.runs_alike(layer, unchanged)

    def runs_alike(self, layer: nn.Module, unchanged: set[Guard]) -> bool:
        """Whether its attributes and its code are the same, wherever its weights are."""
        contents = list(itertools.chain.from_iterable(self.views))  # A layer has thousands, so no loop is Python's.
        if any(self.empty) or len(contents) != len(self.contents) or (self.closures and self.closures.changed()):
            return False
        if not all(map(operator.is_, contents, self.contents)):
            pairs, differ = zip(contents, self.contents, strict=True), map(operator.is_not, contents, self.contents)
            if not all(itertools.starmap(_is_renewed, itertools.compress(pairs, differ))):
                return False
            self.contents = contents
        if not unchanged.issuperset(self.guards.values()):
            if any(_has_changed(self.examples.get(kind, layer), kind, each) for kind, each in self.guards.items()):
                return False
            unchanged.update(self.guards.values())
        return type(layer) in self.guards

    @contextmanager
    def aliased(self) -> Iterator[list[Tensor]]:
        """Gives the layer other leaves over its trained weights: those have their own stream, and no hooks."""
        leaves = {id(each): nn.Parameter(each.data) for each in self.trained}
        taken = [(table, name, table[name]) for table, name in self.places if id(table.get(name)) in leaves]
        for table, name, parameter in taken:
            table[name] = leaves[id(parameter)]
        try:
            yield list(leaves.values())
        finally:
            for table, name, parameter in taken:
                table[name] = parameter


def _is_renewed(new: Any, old: Any) -> bool:
    """TRL switches checkpointing off and on at each step, which makes an equal function."""
    if not (type(new) is type(old) is functools.partial and new.func is old.func is checkpoint):
        return False
    return new.args == old.args == () and new.keywords == old.keywords


def _has_changed(module: nn.Module, kind: type, guard: Guard) -> bool:
    return type(module) is not kind or guard.changed(module) is not None


def _guard(*arguments: Any) -> Guard | str:
    return probe.in_own_thread(lambda: Guard(*arguments))


def _guard_of(module: nn.Module, guards: dict[type, Guard]) -> Guard | str:
    """Attention reaches every back end, some of which cannot be guarded. Then only its own globals are."""
    kind = type(module)
    if kind in guards and not guards[kind].changed(module):
        return guards[kind]
    guard = _guard(module, settings := _class_settings(module))
    if isinstance(guard, str) and registry_of(kind) is not None:
        forward, rebuilt = inspect.unwrap(kind.forward), getattr(patch_of(module), "rebuilt", None)
        used = [forward.__globals__.get(name) for name in globals_used(forward.__code__)]
        replaced = [each.stock for each in getattr(rebuilt, "rotations", {}).values()]
        replaced += [each for each in used if inspect.ismodule(each) or inspect.isbuiltin(each)]  # such as `random`
        guard = _guard(module, settings, replaced, forward)
    if not isinstance(guard, str):
        guards[kind] = guard
    return guard


def _class_settings(module: nn.Module) -> set[str]:
    """The names of the values that it takes from its class."""
    members = [each for base in type(module).__mro__ if base not in nn.Module.__mro__ for each in vars(base).items()]
    values = {name for name, value in members if not (callable(value) or hasattr(value, "__get__"))}
    return {name for name in values - vars(module).keys() if not name.startswith("__")}


def _refusal(module: nn.Module) -> str | None:
    patch, own = patch_of(module), vars(module).get("forward")
    if _torch.hooks_of(module):
        return "it has hooks"
    if own is not None and own != (class_forward(module) if patch is None else patch.forward):
        return "something else has replaced a forward within it"
    if _torch.is_compiled(module):
        return "it is compiled"
    if patch is not None and patch.fp8 is not None:
        return "it runs in FP8"
    if any(each.requires_grad and type(each) is not nn.Parameter for each in module.parameters(recurse=False)):
        return "it trains a tensor that is not a plain parameter"
    return None
