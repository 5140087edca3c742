"""Runs the stack of layers under a language model's head on the kept tokens alone, and pads its results again."""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.hf.attention import kept_tokens
from fusedops.hf.attention.kept_tokens import REMEDY, KeptTokens
from fusedops.hf.core import ProbeCache, probe
from fusedops.hf.core.model import Stage, is_backbone
from fusedops.hf.report import CallCounter

_CACHES = ("cache", "past_key_values")


class Request(NamedTuple):
    """From the model with the labels, for one call of its backbone."""

    backbone: nn.Module
    input_ids: Tensor
    attention_mask: Tensor
    kept: KeptTokens


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None


state = _ThreadState()


class BackboneStage(Stage):
    kind = "unpad"
    counted = False

    def __init__(self, counter: CallCounter, names: list[str]) -> None:
        self.counter, self.names = counter, names

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        if not is_backbone(module):
            return None
        names = [each.name for each in probe.forward_parameters(module)]
        return cls(cache.counter, names) if {"input_ids", "attention_mask", "position_ids"} <= set(names) else None

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or (request := state.request) is None or request.backbone is not model:
            return forward(model, args, kwargs)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        if given.get("input_ids") is not request.input_ids or given.get("attention_mask") is not request.attention_mask:
            return forward(model, args, kwargs)
        if given.get("return_dict") is False:  # A tuple does not say what its items are.
            return forward(model, args, kwargs)
        state.request = None  # which tells its sender that it was served
        return self._unpadded(forward, model, given, request.kept)

    def _unpadded(self, forward: Callable[..., Any], model: Any, given: dict[str, Any], kept: KeptTokens) -> Any:
        """The padding mask stays as it is, so that the model describes its masks in padded positions."""
        ids, positions = given["input_ids"], given.get("position_ids")
        positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
        given |= {"input_ids": kept.unpad(ids), "position_ids": kept.unpad(positions)}
        cache = _padding_cache(model.config, kept) if _would_make_cache(model, given.get("use_cache")) else None
        if cache is not None:
            given[next(name for name in _CACHES if name in self.names)] = cache
        kept_tokens.state.kept = kept
        try:
            output = forward(model, (), given)
        finally:
            kept_tokens.state.kept = None
            if cache is not None:
                del cache.update
        for name, value in list(output.items()):
            if name == "last_hidden_state":
                output[name] = kept.pad_result(value)
            elif name == "router_logits":
                output[name] = tuple(_pad_rows(each, kept) for each in value)
            elif value is not cache and value is not vars(model).get(name):  # Qwen-VL returns its last images' offsets.
                raise RuntimeError(f"fusedops cannot pad the model's `{name}` again. {REMEDY}")
        return output


def _pad_rows(x: Tensor, kept: KeptTokens) -> Tensor:
    return kept.pad_result(x[None]).flatten(0, 1) if len(x) == len(kept.index) else kept.pad_result(x)


def _would_make_cache(model: Any, use_cache: bool | None) -> bool:
    wanted = getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache
    is_checkpointed = any(getattr(each, "gradient_checkpointing", False) for each in (model, *model.children()))
    return bool(wanted) and not (model.training and is_checkpointed)


def _padding_cache(config: Any, kept: KeptTokens) -> Any:
    """An empty cache that stores keys and values at the stock model's shapes, until its `update` is deleted."""
    cache = sys.modules["transformers.cache_utils"].DynamicCache(config=config)
    store = cache.update

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        store(*(kept.pad_result(each.transpose(1, 2)).transpose(1, 2) for each in (keys, values)), *args, **kwargs)
        return keys, values

    cache.update = update
    return cache
