"""What the fused stand-ins for a mixer's global functions share."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor

from fusedops.hf.core import UnrecognisedError
from fusedops.hf.mixer.passes import made
from fusedops.hf.report import CallCounter

_CHOOSERS = ("transformers.integrations.hub_kernels", "kernels.")


def _is_chooser(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith(_CHOOSERS)


def torch_function(value: Any) -> FunctionType | None:
    """The function within the wrappers that may choose a hub kernel or another package's in its place."""
    if _is_chooser(getattr(type(value), "forward", None)):  # `kernels` makes a module of the function.
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    while _is_chooser(value):
        value = getattr(value, "__wrapped__", None)
    return value if isinstance(value, FunctionType) else None


def parameter_names(function: FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount + function.__code__.co_kwonlyargcount]


class FusedFunction:
    """Takes the place of the global `stock`. `function` is its code in torch, which the constructor probes."""

    options: ClassVar[tuple[str, ...]]  # The named parameters that `run` serves. The others must keep their defaults.
    inputs: ClassVar[int]  # how many leading parameters it takes by position
    token_axis: ClassVar[int]  # of the first of those
    boundaries: ClassVar[str]  # the argument through which it gets `cu_seq_lens_q`

    def __init__(self, stock: Callable[..., Any], function: FunctionType, counter: CallCounter) -> None:
        self.stock, self.function, self.counter = stock, function, counter
        self.has_delta_rule = False  # whether its mixer does
        self.may_remake = False  # whether that delta rule may convolve again in backward
        self.names = parameter_names(function)
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        self.defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        rest = parameters.keys() - set(self.names)
        for instruction in dis.get_instructions(function):
            read = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if instruction.opname.startswith("LOAD") and rest.intersection(read):
                raise UnrecognisedError("it reads further arguments")

    def obstacle(self, inputs: list[Any], given: dict[str, Any]) -> str | None:
        raise NotImplementedError

    def run(self, inputs: list[Any], given: dict[str, Any]) -> Any:
        raise NotImplementedError

    def cut(self, name: str, value: Any, tokens: slice) -> Any:
        """An argument, for some of the flattened tokens."""
        raise NotImplementedError

    def join(self, results: list[Any], first_input: Tensor) -> Any:
        raise NotImplementedError

    def counts_calls(self) -> bool:
        """A mixer's call counts once, however many functions it has."""
        return True

    def take(self, inputs: list[Any]) -> list[Any]:
        """The inputs for `obstacle` and `run`, of which some may be a `Deferred`."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        inputs = self.take([given.get(name) for name in self.names[: self.inputs]])
        if reason := self._unserved(given) or self.obstacle(inputs, given):
            self.counter.count_fallback(reason)
            return self.in_place_of(self.stock, *args, **kwargs)
        if self.counts_calls():
            self.counter.count_fused()
        return self.run(inputs, given)

    def in_place_of(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's function, which knows nothing of deferred copies, and may know nothing of documents."""
        args = tuple([made(each) for each in args])
        if (boundaries := self.given_boundaries(kwargs)) is None:
            return stock(*args, **kwargs)
        options, results = {name: each for name, each in kwargs.items() if name not in (self.boundaries, "seq_idx")}, []
        for first, end in itertools.pairwise(
            sorted({*boundaries.tolist(), args[0].shape[0] * args[0].shape[self.token_axis]})
        ):
            cut = functools.partial(self.cut, tokens=slice(first, end))
            results.append(stock(*map(cut, self.names, args), **{name: cut(name, x) for name, x in options.items()}))
        return self.join(results, args[0])

    def given_boundaries(self, given: dict[str, Any]) -> Tensor | None:
        """Other mixers' functions know documents by `seq_idx` alone."""
        return given.get(self.boundaries) if self.has_delta_rule else None

    def _unserved(self, given: dict[str, Any]) -> str | None:
        for name in self.names[self.inputs :]:
            value, default = given.get(name), self.defaults.get(name, ...)
            if name not in self.options and not (type(value) is type(default) and value == default):
                return f"the call has `{name}`"
        return None
