"""What the fused stand-ins for a mixer's global functions share."""

import dis
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor, nn

from fusedops.hf.attention.kept_tokens import KeptTokens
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


def document_starts(seq_idx: Tensor) -> Tensor:
    """From each token's document: whether each of the flattened tokens is the first of one."""
    return nn.functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True).flatten()


class FusedFunction:
    """Takes the place of the global `stock`. `function` is its code in torch, which the constructor probes."""

    options: ClassVar[tuple[str, ...]]  # The named parameters that `run` serves. The others must keep their defaults.
    inputs: ClassVar[int]  # how many leading parameters it takes by position
    boundaries: ClassVar[str]  # the argument through which it gets `cu_seq_lens_q`

    def __init__(self, stock: Callable[..., Any], function: FunctionType, counter: CallCounter) -> None:
        self.stock, self.function, self.counter = stock, function, counter
        self.has_delta_rule = False  # whether its mixer does
        self.serves_packing = True  # Beside the model's own scan, the model's code decides what packing means.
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

    def pad(self, kept: KeptTokens, name: str, value: Any) -> Any:
        """An argument, in the padded batch's layout."""
        raise NotImplementedError

    def unpad(self, kept: KeptTokens, result: Any) -> Any:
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
        """Calls the model's function, which knows nothing of deferred copies or of dropped padding."""
        args = tuple([made(each) for each in args])
        if not isinstance(kept := kwargs.get(self.boundaries), KeptTokens):
            return stock(*args, **kwargs)
        padded = [self.pad(kept, name, each) for name, each in zip(self.names, args, strict=False)]
        options = {name: None if each is kept else self.pad(kept, name, each) for name, each in kwargs.items()}
        return self.unpad(kept, stock(*padded, **options))

    def given_boundaries(self, given: dict[str, Any], x: Tensor) -> Tensor | None:
        boundaries = given.get(self.boundaries)
        if boundaries is None:
            return None
        return (boundaries.boundaries if isinstance(boundaries, KeptTokens) else boundaries).to(x.device)

    def _unserved(self, given: dict[str, Any]) -> str | None:
        if not self.serves_packing and given.get("seq_idx") is not None:
            return "the call is packed, and its recurrence is not fused"
        for name in self.names[self.inputs :]:
            value, default = given.get(name), self.defaults.get(name, ...)
            if name not in self.options and not (type(value) is type(default) and value == default):
                return f"the call has `{name}`"
        return None
