"""Runs a mixer's forward with our functions in place of the model's."""

import inspect
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.core import Guard, Patch, ProbeCache, probe
from fusedops.hf.core.guard import names_in
from fusedops.hf.mixer import padding
from fusedops.hf.mixer.functions import Functions
from fusedops.hf.report import AttentionCounter, CallCounter
from fusedops.hf.rewrite.rebuild import RebuiltPatch

CACHED = "the call has a cache and takes no gradient, as in generation"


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

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() and padding.has_cache(args, kwargs) and not padding.is_packed(kwargs):
            if not is_dynamo_compiling():
                cast(AttentionCounter, self.counter).declined[CACHED] += 1
            return padding.padded(type(module).forward, module, args, kwargs)
        for guard in self.functions.helpers:
            if reason := guard.changed():
                return self.fall_back(reason, module, args, kwargs)
        if self.functions.has_delta_rule and padding.misplaces_rows(args, kwargs):
            return self.fall_back(f"`{padding.BOUNDARIES}` is not laid out as the tokens are", module, args, kwargs)
        if self.functions.has_delta_rule and self.functions.body.__code__.co_flags & inspect.CO_VARKEYWORDS:
            kwargs = padding.with_documents(args, kwargs)
        if (by_rows := padding.by_rows(args, kwargs)) is not None:
            return super().run(module, *by_rows)
        return padding.padded(self._run_rebuilt, module, args, kwargs)

    def _run_rebuilt(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return super().run(module, args, kwargs)

    def fall_back(self, reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counter.count_fallback(reason)
        return padding.padded(type(module).forward, module, args, kwargs)


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels
