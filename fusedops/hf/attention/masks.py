"""Has a model make lazy masks. Its forward, and the helpers through which that reaches transformers' registry of mask
makers, are copied with that one global replaced. So whether a batch is packed, say, is still the model's decision.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.hf.attention import kept_tokens, key_ranges, sdpa
from fusedops.hf.attention.lazy_mask import Layout, LazyMask, refuse_unpadded
from fusedops.hf.attention.patch import registry_of
from fusedops.hf.core import Guard, ProbeCache, UnrecognisedError, patch_of, probe, unsupported
from fusedops.hf.core.guard import globals_used
from fusedops.hf.core.model import Stage
from fusedops.hf.core.patch import FORWARD_REPLACED
from fusedops.hf.report import AttentionCounter, CallCounter
from fusedops.hf.rewrite.rebuild import with_globals
from fusedops.ops.attention import make_mask

# The name only says which globals are worth following.
_HELPERS = re.compile(r"_?create_\w*mask|\w*MASK_FUNCTION_MAPPING")
_WEIGHTS = "output_attentions"


class MaskStage(Stage):
    """It runs the model's code itself, so it must be the innermost stage."""

    kind = "attention"
    counter_type = AttentionCounter
    counted = False

    def __init__(self, module: nn.Module, counter: CallCounter, forward: Any, guards: list[Guard]) -> None:
        self.counter, self.stock, self.forward, self.guards = counter, type(module).forward, forward, guards
        names = [each.name for each in probe.forward_parameters(module)]
        self.position = names.index(_WEIGHTS) if _WEIGHTS in names else len(names)

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        if not hasattr(type(module), "config_class") or _torch.missing(_torch.ATTENTION):
            return None
        if not any(registry_of(type(each)) for each in module.modules()):
            return None
        guards: list[Guard] = []
        with probe.failures_as_unrecognised():
            forward = _lazy(type(module).forward, guards)
        return cls(module, cache.counter, forward, guards) if guards else None

    def changed(self, model: nn.Module) -> str | None:
        """What keeps the copies from being the code that the model would run."""
        if getattr(patch_of(model), "inner", None) is not None or type(model).forward is not self.stock:
            return FORWARD_REPLACED
        return next(filter(None, (guard.changed() for guard in self.guards)), None)

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            return forward(model, args, kwargs)
        wants_weights = args[self.position] if len(args) > self.position else kwargs.get(_WEIGHTS)
        if (
            wants_weights
            or getattr(model.config, _WEIGHTS, False)
            or self.changed(model)
            or _has_compiled_layers(model)
        ):
            return forward(model, args, kwargs)
        return self.forward(model, *args, **kwargs)


def _has_compiled_layers(module: nn.Module, depth: int = 3) -> bool:
    """Those run the model's attention, and a lazy mask would break their graphs."""
    for child in module._modules.values():
        if child is not None and (_torch.is_compiled(child) or (depth > 1 and _has_compiled_layers(child, depth - 1))):
            return True
    return False


class _View:
    """A table whose entries go through `convert` as they are read."""

    def __init__(self, table: Any, convert: Callable[[Any], Any]) -> None:
        self.table, self.convert = table, convert

    def __getitem__(self, key: str) -> Any:
        return self.convert(self.table[key])

    def __contains__(self, key: str) -> bool:
        return key in self.table

    def __iter__(self) -> Any:
        return iter(self.table)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)


def _lazy(value: Any, guards: list[Guard], callers: tuple[Any, ...] = ()) -> Any:
    """What makes lazy masks in place of `value`, or `value` itself if that makes none. Each copy adds a guard."""
    if _is_registry(value):
        return _View(value, lambda maker: functools.partial(make, maker))
    if type(value) is dict:
        copies = {each: _lazy(each, guards, callers) for each in {*filter(inspect.isfunction, value.values())}}
        return _View(value, lambda each: copies.get(each, each) if isinstance(each, FunctionType) else each)
    if not isinstance(value, FunctionType) or value in callers:
        return value
    if (value.__module__, value.__name__) == (key_ranges.MASKING, "create_recurrent_attention_mask"):
        return functools.partial(_make_recurrent, value)
    body = inspect.unwrap(value)
    used = {name: body.__globals__.get(name) for name in globals_used(body.__code__)}
    followed = {name: each for name, each in used.items() if _HELPERS.match(name) or _is_registry(each)}
    found = {name: _lazy(each, guards, (*callers, value)) for name, each in followed.items()}
    if all(found[name] is each for name, each in followed.items()):
        return value
    guards.append(Guard(None, replaced=(), rebuilt=body))
    return with_globals(value, found)


def _is_registry(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == (key_ranges.MASKING, "AttentionMaskInterface")


def _make_recurrent(stock: Any, /, *args: Any, **options: Any) -> Any:
    if (kept := kept_tokens.state.kept) is None:
        return stock(*args, **options)
    if (x := options.get("inputs_embeds")) is None:
        return refuse_unpadded()
    options["inputs_embeds"] = x[:, :1].expand(*kept.is_kept.shape, -1)  # Only its shape is read.
    return kept_tokens.RecurrentMask(stock(*args, **options), kept)


@torch.compiler.disable
def make(stock: Any, /, *args: Any, **options: Any) -> Any:
    """What the mask maker `stock` returns, but lazy if that is a dense mask of a sequence with itself."""
    if (kept := kept_tokens.state.kept) is not None:
        sequences, positions = kept.is_kept.shape
        options |= {"batch_size": sequences, "q_length": positions, "kv_length": positions}
    build = functools.partial(stock, *args, **options)
    if args or not _may_be_lazy(stock, options):
        return build() if kept is None else refuse_unpadded()
    if kept is None:
        try:
            return build(mask_function=_refuse, use_vmap=False)  # None, where the model does without a mask
        except _MaskNeededError:
            pass
    device = torch.empty(0, device=options["device"]).device  # with its index
    dtype = torch.bool if stock.__name__ == "sdpa_mask" else options["dtype"]
    shape = options["batch_size"], options["q_length"]
    described: Layout | str
    try:
        found = key_ranges.read(options["mask_function"], options.get("attention_mask"), shape, device)
    except UnrecognisedError as reason:
        described = str(reason)
    else:
        described = _layout(found, kept, dtype is torch.bool)
    return LazyMask(build, described, kept, shape if kept is None else (1, len(kept.index)), dtype, device)


def _layout(found: key_ranges.KeyRanges, kept: kept_tokens.KeptTokens | None, is_sdpa: bool) -> Layout:
    """With boundaries, so that no tile of the kernel spans two documents or rows: it is faster, and a NaN stays put."""
    ranges, keyless, boundaries = found
    if kept is not None:  # It keeps a query without keys only if that gets zeros.
        ranges, keyless = kept.places[kept.unpad(key_ranges.flattened(ranges))], None
        boundaries = kept.boundaries if boundaries is None else kept.places[boundaries]
    elif boundaries is not None:
        ranges = key_ranges.flattened(ranges)
    if keyless is not None and is_sdpa and sdpa.gives_zeros(ranges.device):
        keyless = None
    at = None if keyless is None else keyless.any(0).nonzero()[:, 0]
    return Layout(make_mask(backend_of(ranges), ranges, False, None, boundaries, ranges), keyless, at)


def _may_be_lazy(stock: Any, options: dict[str, Any]) -> bool:
    # transformers may have decorated its own, but another library's wrapper could change the mask.
    outer, inner = (getattr(each, "__globals__", {}).get("__name__", "") for each in (stock, inspect.unwrap(stock)))
    is_stock = outer.startswith("transformers.") and inner == key_ranges.MASKING
    if not is_stock or stock.__name__ not in ("sdpa_mask", "eager_mask"):
        return False
    if not options.keys() >= {"batch_size", "q_length", "kv_length", "mask_function", "dtype", "device"}:
        return False
    offsets = options.get("q_offset", 0), options.get("kv_offset", 0)
    if any(type(each) is not int or each for each in offsets) or not 0 < options["q_length"] == options["kv_length"]:
        return False
    blank = torch.empty(0, device=options["device"])
    return not (getattr(options.get("config"), _WEIGHTS, False) or unsupported(blank) or is_capturing(blank))


class _MaskNeededError(Exception):
    pass


def _refuse(*indices: Tensor) -> Tensor:
    raise _MaskNeededError
