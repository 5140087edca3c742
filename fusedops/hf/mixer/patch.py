"""Runs a mixer's forward with our functions in place of the model's."""

import inspect
import re
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.core import Guard, Patch, ProbeCache, UnrecognisedError, probe
from fusedops.hf.core.guard import names_in
from fusedops.hf.mixer import padding
from fusedops.hf.mixer.functions import Functions
from fusedops.hf.report import AttentionCounter, CallCounter
from fusedops.hf.rewrite.rebuild import RebuiltPatch

CACHED = "the call has a cache and takes no gradient, as in generation"
_NAMED_AS_MIXER = re.compile(r"(Convolution|Mixer|LSTMLayer)$")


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
            if _NAMED_AS_MIXER.search(type(module).__name__) and not any(map(_is_depthwise, module.modules())):
                raise UnrecognisedError("it has no depthwise convolution")
            return None
        functions = cache.once(type(module), lambda: Functions(type(module), cache.counter))
        with probe.failures_as_unrecognised():
            return cls(module, cache.counter, functions)

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        """Audio encoders have such convolutions too, but keep no state."""
        names = inspect.signature(type(module).forward).parameters
        return any("cache" in name or name.startswith("past_") or name == "state" for name in names)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_packed = kwargs.get(padding.BOUNDARIES) is not None or kwargs.get("seq_idx") is not None
        if is_packed and (reason := self._unserved_packing(args, kwargs)):
            return self.fall_back(reason, module, args, kwargs)
        if not torch.is_grad_enabled() and padding.has_cache(args, kwargs):
            if not is_dynamo_compiling():
                cast(AttentionCounter, self.counter).declined[CACHED] += 1
            return padding.padded(type(module).forward, module, args, kwargs)
        for guard in self.functions.helpers:
            if reason := guard.changed():
                return self.fall_back(reason, module, args, kwargs)
        if self.functions.has_delta_rule and (by_rows := padding.by_rows(args, kwargs)) is not None:
            return super().run(module, *by_rows)
        return padding.padded(self._run_rebuilt, module, args, kwargs)

    def _unserved_packing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The model's functions may refuse packing. That must stand wherever documents would meet in other code."""
        has_mask = any([isinstance(x, Tensor) and x.ndim == 2 for x in (*args, kwargs.get("attention_mask"))])
        if has_mask or padding.has_cache(args, kwargs):
            return "the call is packed, which attention ignores with a mask or a cache; pass use_cache=False"
        if self.functions.has_scan or self.functions.has_other_convolution:
            return "the call is packed, and the model also mixes tokens in code of its own"
        if self.functions.has_delta_rule and kwargs.get(padding.BOUNDARIES) is None:
            return f"the call is packed, but has no `{padding.BOUNDARIES}`"
        return None

    def _run_rebuilt(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return super().run(module, args, kwargs)

    def fall_back(self, reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counter.count_fallback(reason)
        return padding.padded(type(module).forward, module, args, kwargs)


def _is_depthwise(module: nn.Module) -> bool:
    for name in ("original_module", "base_layer"):  # PEFT's wrappers answer for the weights that a mixer reads.
        module = module._modules.get(name) or module
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels
