"""A mixer's forward, and the helpers that it calls, are copied with our functions in place of the model's."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.core import Guard, Patch, ProbeCache, UnrecognisedError, probe
from fusedops.hf.core.guard import globals_used, names_in
from fusedops.hf.mixer.convolution import FusedConvolution
from fusedops.hf.mixer.delta_rule import FusedDeltaRule
from fusedops.hf.mixer.function import FusedFunction, torch_function
from fusedops.hf.mixer.padding import with_padding
from fusedops.hf.report import AttentionCounter, CallCounter
from fusedops.hf.rewrite.rebuild import RebuiltForward, RebuiltPatch, with_globals

CACHED = "the call has a cache; pass use_cache=False to train"


class Functions:
    """What a class's forward reaches through the globals of its own file."""

    def __init__(self, owner: Any, counter: CallCounter) -> None:
        self.counter, self.body = counter, inspect.unwrap(owner.forward)
        self.fused: list[FusedFunction] = []
        self.refusals: list[str] = []
        self.helpers: list[Guard] = []  # for each one that was copied
        self.replacements = self._within(self.body, (self.body,))
        self.has_delta_rule = any(isinstance(each, FusedDeltaRule) for each in self.fused)
        if not self.fused:
            raise UnrecognisedError("; ".join(self.refusals) or "it calls no convolution or delta rule as a function")
        for each in self.fused:
            each.counts_calls = isinstance(each, FusedDeltaRule) or not self.has_delta_rule
        self.rebuilt = RebuiltForward(owner, {}, self.replacements)

    def _within(self, body: FunctionType, callers: tuple[Any, ...]) -> Mapping[str, Any]:
        found = {name: self._replace(name, body.__globals__.get(name), callers) for name in globals_used(body.__code__)}
        return {name: each for name, each in found.items() if each is not None}

    def _replace(self, name: str, value: Any, callers: tuple[Any, ...]) -> Callable[..., Any] | None:
        function = torch_function(value)
        if function is None or function in callers or function.__globals__ is not self.body.__globals__:
            return None
        for kind in (FusedConvolution, FusedDeltaRule):
            if kind.resembles(function):
                try:
                    with probe.failures_as_unrecognised(f"`{name}` is not fused, as "):
                        self.fused.append(kind(value, function, self.counter))
                except UnrecognisedError as reason:
                    self.refusals.append(str(reason))
                    return None
                return self.fused[-1]
        if hasattr(function, "__wrapped__") or not (found := self._within(function, (*callers, function))):
            return None
        self.helpers.append(Guard(None, replaced=(), rebuilt=function))
        return with_globals(function, found)


class MixerPatch(RebuiltPatch):
    kind = "delta_rule"
    counter_type = AttentionCounter

    def __init__(self, module: nn.Module, counter: CallCounter, functions: Functions) -> None:
        super().__init__(module, counter, functions.rebuilt)
        self.functions = functions
        # Its activation's name tells the guard which entry of transformers' table matters.
        names = [name for name in names_in(functions.body.__code__)[0] if isinstance(vars(module).get(name), str)]
        self.guard = Guard(module, names, [each.function for each in functions.fused], functions.body)

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        if not any(map(_is_depthwise, module.children())):
            return None
        functions = cache.once(type(module), lambda: Functions(type(module), cache.counter))
        with probe.failures_as_unrecognised():
            return cls(module, cache.counter, functions)

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        """Audio encoders have such convolutions too, but keep no state."""
        names = inspect.signature(type(module).forward).parameters
        return any("cache" in name or name.startswith("past_") for name in names)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return with_padding(super().forward, *args, **kwargs)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any([hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())]):
            if not is_dynamo_compiling():
                cast(AttentionCounter, self.counter).declined[CACHED] += 1
            return type(module).forward(module, *args, **kwargs)
        for guard in self.functions.helpers:
            if reason := guard.changed():
                return self.fall_back(reason, module, args, kwargs)
        return super().run(module, args, kwargs)


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels
