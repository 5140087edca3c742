"""Tools for finding out what a forward computes, without touching the module that it belongs to.

A probe runs the forward on small CPU tensors, with a `StandIn` as `self`, and allows only the operations that the
expected formula needs. That rules out what numbers could miss (a clamp at 10^4, dropout, a branch on the data). The
results, compared with those of our own CPU kernels, then settle the formula, its rounding and its result's dtype.
"""

import enum
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedops import _torch

T = TypeVar("T")

ARITHMETIC = frozenset({"add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "imul", "neg"})
CASTS = frozenset({"dtype", "to", "float", "type", "type_as", "contiguous"})
POWERS = frozenset({"div", "truediv", "rdiv", "rtruediv", "pow", "square", "sqrt", "rsqrt", "reciprocal"})

_PLAIN = (type(None), type(...), int, float, str, enum.Enum, torch.dtype, FunctionType, BuiltinFunctionType)


class UnrecognisedError(Exception):
    """A block stays as it is. The message completes the report's line about it."""


class failures_as_unrecognised:
    """A model's code can fail in any way on inputs that it was not written for. `prefix` goes before the reason.

    Not a generator: in Python 3.12.1 its frame would tie the error into a cycle, which would hold the model.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, UnrecognisedError):
            raise UnrecognisedError(f"{self.prefix}{error}") from error.__cause__
        if isinstance(error, Exception):
            detail = str(error).partition("\n")[0]
            raise UnrecognisedError(f"{self.prefix}it failed when probed ({type(error).__name__}: {detail})") from error


@contextmanager
def neutral_state() -> Iterator[None]:
    """What a probe finds must not depend on the modes under which `patch` happens to be called.

    Its warnings are hidden too. Filters are global, so this one's category matches in the calling thread alone.
    """
    category = _InOneThread("ProbeWarning", (Warning,), {"thread": threading.get_ident()})
    filters: Any = warnings.filters
    # Setting the device puts a mode around every operation, which would double a probe's time.
    on_cpu = torch.device("cpu") if _torch.has_function_mode() or not torch.empty(0).is_cpu else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), on_cpu:
        filters.insert(0, entry := ("ignore", None, category, None, 0))
        try:
            yield
        finally:
            with suppress(ValueError):  # Somebody has reset the filters.
                filters.remove(entry)


def in_own_thread(find: Callable[[], T], prefix: str = "") -> T | str:
    """`find()`, or why it failed. For a probe during a model's call, whose modes and checkpoints must not see it."""

    def run() -> T | str:
        try:
            with neutral_state(), failures_as_unrecognised(prefix):
                return find()
        except UnrecognisedError as reason:
            return str(reason)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


class _InOneThread(type):
    thread: int

    def __subclasscheck__(cls, category: type) -> bool:
        return threading.get_ident() == cls.thread


class OnlyOperations(TorchFunctionMode):
    """Refuses any other torch operation before it runs, so nothing random or stateful ever does."""

    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self.allowed = allowed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        return self.apply(name.strip("_"), func, args, kwargs or {})

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in self.allowed:
            raise UnrecognisedError(f"it uses `{name}`")
        return func(*args, **kwargs)


def stock_forward(module: nn.Module, members: Mapping[str, Any], read: set[str], training: bool) -> Callable[..., Any]:
    """The class's forward, bound to a `StandIn`."""
    return functools.partial(type(module).forward, StandIn(module, members, read, training))


class StandIn:
    """Takes a module's place as `self`, with `members` for its parameters and children.

    Of the module's other attributes it gives only methods and immutable settings, and adds the latter to `read`.
    """

    def __init__(self, module: nn.Module, members: Mapping[str, Any], read: set[str], training: bool) -> None:
        object.__setattr__(self, "state", (module, members, read, training))

    def __getattribute__(self, name: str) -> Any:
        module, members, read, training = object.__getattribute__(self, "state")
        if name == "__class__":  # lets super() and isinstance accept it
            return type(module)
        if name == "training":
            return training
        if name in members:
            return members[name]
        declared = inspect.getattr_static(type(module), name, None)
        if name not in vars(module) and isinstance(declared, FunctionType | property | staticmethod | classmethod):
            return declared.__get__(self, type(module))
        value = getattr(module, name, ...)
        if _plain_key(value) is None:
            raise UnrecognisedError(f"it depends on `{name}`, a {type(value).__name__}")
        read.add(name)
        if value is ...:
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise UnrecognisedError(f"its forward sets `{name}`")


def _plain_key(value: Any) -> tuple[Any, ...] | None:
    """A key for a value that cannot change without being replaced; None for any other."""
    if isinstance(value, functools.partial):
        return _plain_key((value.func, value.args, tuple(value.keywords.items())))
    if isinstance(value, tuple):
        keys = tuple(map(_plain_key, value))
        return None if None in keys else keys
    return (type(value), value) if isinstance(value, _PLAIN) else None


def fingerprint(module: nn.Module) -> tuple[Any, ...]:
    """Equal for two childless modules only if a probe could not tell them apart."""
    members = {**module._parameters, **module._buffers}
    return (
        type(module),
        tuple((name, _plain_key(value)) for name, value in vars(module).items()),
        tuple((name, None if tensor is None else full_shape(tensor)) for name, tensor in members.items()),
    )


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    """ZeRO-3 empties a parameter between uses, and notes its shape. A lazy module's has none yet."""
    return () if nn.parameter.is_lazy(parameter) else tuple(getattr(parameter, "ds_shape", parameter.shape))


def numbers_among(module: nn.Module, settings: Collection[str]) -> list[Any]:
    return [value for name in sorted(settings) if type(value := getattr(module, name, None)) in (int, float)]


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those of the class's forward, without `self`."""
    with failures_as_unrecognised():
        return list(inspect.signature(type(module).forward).parameters.values())[1:]


def input_name(module: nn.Module) -> str:
    """The name of the forward's only argument. An optional second, such as a gate, is there to be used."""
    parameters = forward_parameters(module)
    if not parameters or any(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters[1:]):
        raise UnrecognisedError("its forward does not take a single input")
    return parameters[0].name


def noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def in_both_modes(find: Callable[[bool], T]) -> T:
    """`find(training)`, which must not depend on that flag."""
    if (found := find(True)) != find(False):
        raise UnrecognisedError("it differs between training and evaluation")
    return found


def call_on_copies(function: Callable[..., Any], inputs: Sequence[Tensor], mode: OnlyOperations) -> Any:
    """For code that must leave its inputs as they are, since our kernels do."""
    copies = [tensor.clone() for tensor in inputs]
    with mode:
        result = function(*copies)
    if not all(map(torch.equal, copies, inputs)):
        raise UnrecognisedError("it overwrites its inputs")
    return result


def with_gradients(function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    """The results, then the inputs' gradients: a detach or a custom backward shows only in those."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    outputs = list(result) if isinstance(result, tuple) else [result]
    upstream = [noise(output.shape, 100 + index).to(output.dtype) for index, output in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)]


def _errors(ours: Tensor, stock: Tensor) -> Tensor:
    """Differences relative to each element and its row, which keeps cancellation from counting as disagreement."""
    if type(stock) is not Tensor or ours.shape != stock.shape or ours.dtype != stock.dtype:
        return torch.tensor(torch.inf)
    ours, stock = (torch.atleast_1d(tensor.detach().double()) for tensor in (ours, stock))
    return (ours - stock).abs() / (stock.abs() + stock.square().mean(-1, keepdim=True).sqrt() + 1e-30)


def close(ours: Sequence[Tensor], stock: Sequence[Tensor], tolerance: float = 3e-5) -> bool:
    """The same formula. The default allows for fp32's rounding alone."""
    return len(ours) == len(stock) and all(_errors(a, b).max() <= tolerance for a, b in zip(ours, stock, strict=True))


def rounds_alike(ours: Tensor, stock: Tensor) -> bool:
    """Whether both round to 16 bits at the same steps. That changes 1 element in 4; the order of a sum, 1 in 1000."""
    errors = _errors(ours, stock)
    return bool(errors.max() <= 2 * torch.finfo(torch.bfloat16).eps and (errors > 1e-5).double().mean() <= 0.02)
