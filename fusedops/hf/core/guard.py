"""Notices when anything that a recognised block depends on has changed since it was probed.

A fused block no longer runs the model's code, so it would otherwise miss a replaced helper, global, method or setting.
The guard finds all of those in the bytecode, once, and compares them by identity at every call. Dynamo traces the
comparison into guards of its own.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedops.hf.core.probe import UnrecognisedError

_IMMUTABLE = (type(None), type(...), int, float, complex, str, bytes)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fusedops"}
_KERNELS = ("bitsandbytes.functional", "bitsandbytes.autograd._functions")  # These fill caches as they run.
# What these return can change while every object stays the same.
_STATEFUL = {"os", "random", "time", "numpy.random", "numpy.random.mtrand"}
# Attributes that a call reaches although no bytecode names them.
_IMPLICIT = {"__call__", "__wrapped__", "forward", "backward", "_forward_hooks", "_forward_pre_hooks"}
_OPERATORS = {f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "matmul", "truediv", "pow")}
_WRAPPED_BY = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class Guard:
    """What `module`'s forward depends on. It holds no reference to the module, so copies and replicas can share it.

    `settings` names the attributes of the module that a probe saw it read. `replaced` is the code that no longer runs,
    if that is not the whole forward. A copy of `rebuilt` does run, so what that function calls needs no guard.
    """

    def __init__(
        self,
        module: nn.Module | None,
        settings: Collection[str] = (),
        replaced: Iterable[Any] | None = None,
        rebuilt: FunctionType | None = None,
    ) -> None:
        self.forward = None if module is None else type(module).forward
        self.settings = tuple((name, getattr(module, name, ...)) for name in sorted(settings))
        found = _Dependencies(module, [value for _, value in self.settings if isinstance(value, str)])
        if rebuilt is not None:
            found.note_function(rebuilt)
        found.search([*([self.forward] if replaced is None else replaced), *(value for _, value in self.settings)])
        self.methods, self.method_names = tuple(found.methods.items()), frozenset(found.methods)
        names = sorted(name for name in found.names | _OPERATORS | {"__neg__", "__getitem__"} if hasattr(Tensor, name))
        self.read_tensor_methods = operator.attrgetter(*(name for name in names if name != "__call__"))
        self.tensor_methods = self.read_tensor_methods(Tensor)
        self.attributes = tuple(found.attributes.values())
        self.entries = tuple(found.entries.values())
        self.cells = tuple(found.cells)
        self.containers = tuple(found.containers)

    def changed(self, module: Any = None) -> str | None:
        """What has changed, as a reason to fall back."""
        if module is not None:
            owner = type(module)
            if owner.forward is not self.forward:
                return "the class's forward was replaced after patching"
            for name, value in self.settings:
                current = getattr(module, name, ...)
                if current is not value and _differs(current, value):
                    return f"`{name}` changed after patching"
            for name, value in self.methods:
                if getattr(owner, name, ...) is not value or name in module.__dict__:
                    return f"`{name}` changed after patching"
        for holder, name, value, label in self.attributes:
            current = getattr(holder, name, ...)
            if current is not value and _differs(current, value):
                return f"`{label}` changed after patching"
        for namespace, name, value in self.entries:
            current = namespace.get(name, ...)
            if current is not value and _differs(current, value):
                return f"`{name}` changed after patching"
        for read, value, name in self.cells:
            current = read()
            if current is not value and _differs(current, value):
                return f"`{name}` changed after patching"
        for container, contents in self.containers:
            if container != contents:
                return "a list, set or dict that it reads changed after patching"
        return self.changed_tensor_method()

    @torch.compiler.assume_constant_result  # as Dynamo takes them to be in the stock model
    def changed_tensor_method(self) -> str | None:
        same = self.read_tensor_methods(Tensor) == self.tensor_methods
        return None if same else "a method of torch.Tensor changed after patching"


def _differs(current: Any, value: Any) -> bool:
    # Dynamo does not know one partial reached by two routes for the same object.
    if isinstance(current, functools.partial) and isinstance(value, functools.partial):
        return current.func is not value.func or current.args != value.args or current.keywords != value.keywords
    return isinstance(current, (Tensor, np.ndarray)) or current != value


class _Dependencies:
    """Collects what some functions can reach: globals, closures, attributes and the functions among those.

    Objects get passed around, so every name in the bytecode is tried as an attribute of every object found.
    `...` stands for the value of a name that is missing.
    """

    def __init__(self, module: nn.Module | None, keys: list[str]) -> None:
        self.module, self.keys = module, keys
        self.methods: dict[str, Any] = {}
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any, str]] = {}
        self.entries: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.cells: list[tuple[Callable[[], Any], Any, str]] = []
        self.containers: list[tuple[Any, Any]] = []
        self.seen: dict[int, Any] = {}
        self.holders: list[Any] = [] if module is None else [module]
        self.names = set(_IMPLICIT)
        self.optional_names: set[str] = set()  # for getattr and hasattr, where a missing attribute matters too

    def search(self, roots: list[Any]) -> None:
        for root in roots:
            self.visit(root)
        done: set[tuple[int, str]] = set()
        while pairs := [(x, name) for x in self.holders for name in sorted(self.names) if (id(x), name) not in done]:
            for holder, name in pairs:
                done.add((id(holder), name))
                self.visit_method(name) if holder is self.module else self.visit_attribute(holder, name)

    def visit(self, value: Any) -> None:
        if isinstance(value, _IMMUTABLE) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if _home(value).startswith("kernels.") and not callable(value):  # state that chooses among equal hub kernels
            return
        if isinstance(value, (Tensor, np.ndarray, ContextVar)) or _home(value) in _STATEFUL:
            what = _home(value) if _home(value) in _STATEFUL else f"a {type(value).__name__} from outside the module"
            raise UnrecognisedError(f"it depends on {what}, which can change unnoticed")
        parts: Iterable[Any] = ()
        if isinstance(value, FunctionType):
            parts = [getattr(value, "__wrapped__", None)] if is_library(_home(value)) else self.follow(value)
        elif isinstance(value, dict):
            contents = dict(dict.items(value))  # A subclass may build something at each look-up.
            self.containers.append((value, contents))
            # A registry that a setting indexes holds much that this block never runs.
            parts = [contents[key] for key in self.keys if key in contents] or contents.values()
        elif isinstance(value, (list, set)):
            self.containers.append((value, value.copy()))
            parts = value
        elif isinstance(value, (tuple, frozenset)):
            parts = value
        elif type(value) in _WRAPPED_BY:
            parts = [getattr(value, name) for name in _WRAPPED_BY[type(value)]]
        elif not inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            self.holders.append(value)
            parts = () if isinstance(value, (type, ModuleType)) else [type(value)]
        for part in list(parts):
            self.visit(part)

    def follow(self, function: FunctionType) -> list[Any]:
        names, strings = names_in(function.__code__)
        self.names |= names
        if not names.isdisjoint(("getattr", "hasattr")):
            self.names |= strings
            self.optional_names |= strings
        return [*self.note_function(function), *map(sys.modules.get, globals_used(function.__code__, "IMPORT_NAME"))]

    def note_function(self, function: FunctionType) -> list[Any]:
        """Returns the values of its defaults, its closure and its globals."""
        code, label = function.__code__, function.__name__
        if globals_used(code, "STORE_GLOBAL"):
            raise UnrecognisedError(f"`{label}` assigns to a global")
        self.note(function, "__code__", label)
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        return [
            *(self.note(function, name, label) for name in defaults),
            *(self.note_cell(cell, name) for name, cell in cells),
            *(self.note_entry(function.__globals__, name) for name in globals_used(code)),
        ]

    def visit_method(self, name: str) -> None:
        """Of the module only methods are noted: the probe found its settings, and each call reads its parameters."""
        module = self.module
        assert module is not None
        if name == "__class__":
            self.visit(type(module))
        if hasattr(nn.Module, name) or name in vars(module):
            return
        member = inspect.getattr_static(type(module), name, None)
        if isinstance(member, classmethod):
            self.visit(type(module))
        elif isinstance(member, (FunctionType, staticmethod, property)):
            self.methods[name] = getattr(type(module), name)
            self.visit(member)

    def visit_attribute(self, holder: Any, name: str) -> None:
        if isinstance(holder, ModuleType):
            # Not getattr, which may import something or warn.
            if name in vars(holder) or (name in self.optional_names and not is_library(holder.__name__)):
                self.visit(self.note_entry(vars(holder), name))
        elif isinstance(holder, type) and name == "__dict__":  # a live view, which always equals itself
            return
        elif isinstance(holder, type):
            bases = [base for base in holder.__mro__ if not is_library(base.__module__)]  # all, for `super()`
            if name in self.optional_names or any(name in vars(base) for base in bases):
                for base in bases:
                    if isinstance(getattr(base, name, None), MethodType):  # A class method is bound anew each time.
                        self.note_entry(vars(base), name)
                    elif name != "__call__" or name in vars(base):  # Otherwise that is the metaclass's.
                        self.note(base, name, name)
                    self.visit(vars(base).get(name))
        elif inspect.isroutine(value := getattr(holder, name, ...)) and getattr(value, "__self__", None) is holder:
            if hasattr(holder, "__dict__"):  # A method, which the instance must not come to override.
                self.note_entry(vars(holder), name)
        elif value is not ... or name in self.optional_names:
            self.visit(self.note(holder, name, name))

    def note(self, holder: Any, name: str, label: str) -> Any:
        value = getattr(holder, name, ...)
        self.attributes[id(holder), name] = holder, name, value, label
        return value

    def note_cell(self, cell: CellType, name: str) -> Any:
        value = cell.cell_contents
        if name != "__class__":
            # A function over the same cell: Dynamo fails on a closure whose cell it has seen as an object.
            self.cells.append((FunctionType((lambda: value).__code__, globals(), closure=(cell,)), value, name))
        return value

    def note_entry(self, namespace: Any, name: str) -> Any:
        # A file's globals go by way of its module: Dynamo guards on a dict's length, and adds names to this one.
        file = sys.modules.get(namespace.get("__name__"))
        if file is not None and vars(file) is namespace and (name in namespace or "__getattr__" not in namespace):
            return self.note(file, name, name)
        value = namespace.get(name, ...)
        self.entries[id(namespace), name] = namespace, name, value
        return value


def _home(value: Any) -> str:
    """The name of the Python module that it comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "")  # `functools.wraps` changes `__module__`.
    if inspect.isbuiltin(value):
        return _home(value.__self__)
    return type(value).__module__


def is_library(name: str) -> bool:
    """Its functions are compared but not followed. torch's own layers, such as nn.SiLU, are model code."""
    is_layer = name.startswith("torch.nn.modules.") and name != nn.Module.__module__
    return (name.partition(".")[0] in _LIBRARIES and not is_layer) or name in _KERNELS


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names in `code` and in the functions that it defines, and the strings that could be names."""
    names, strings = set(code.co_names), set[str]()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            names, strings = names | inner[0], strings | inner[1]
        elif isinstance(constant, str) and constant.isidentifier():
            strings.add(constant)
    return frozenset(names), frozenset(strings)


@functools.lru_cache(maxsize=1024)
def globals_used(code: CodeType, opname: str = "LOAD_GLOBAL") -> tuple[str, ...]:
    own = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == opname]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in globals_used(each, opname)]
    return tuple(dict.fromkeys(own + inner))
