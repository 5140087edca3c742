"""Checks that a model mixes tokens only in attention, and knows their places only from `position_ids`.

A copy of the model's structure, without its weights, takes a small batch on the CPU with and without the padding. Its
own code runs, with something cheap in place of each GEMM. Limiting the operations rules out what a small batch could
miss, such as a count of tokens or a branch on the last position.
"""

import functools
import math
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.hf.attention import interface, kept_tokens
from fusedops.hf.attention.interface import FusedAttention
from fusedops.hf.attention.key_ranges import MASKING
from fusedops.hf.core import UnrecognisedError, patch_of, probe
from fusedops.hf.mixer import fused_function, padding
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.report import AttentionCounter
from fusedops.hf.unpad import backbone
from fusedops.hf.unpad.backbone import Request
from fusedops.hf.unpad.outline import outline

_OPERATIONS = {
    *(probe.ARITHMETIC | probe.CASTS | probe.POWERS),
    *("shape", "size", "ndim", "dim", "len", "device", "is_cuda", "requires_grad", "is_floating_point", "double"),
    *("getitem", "view", "view_as", "reshape", "flatten", "unflatten", "expand", "expand_as", "unsqueeze", "squeeze"),
    *("transpose", "permute", "T", "t", "split", "tensor_split", "chunk", "unbind", "cat", "stack"),
    *("repeat", "repeat_interleave"),
    *("clone", "copy", "setitem", "empty_like", "zeros_like", "ones_like", "new_empty", "set_grad_enabled"),
    *("matmul", "mean", "sum", "norm", "layer_norm", "rms_norm", "normalize", "softmax", "itruediv", "idiv"),
    *("sin", "cos", "polar", "view_as_complex", "view_as_real", "exp", "log", "log1p", "expm1", "floor", "erf"),
    *("tanh", "sigmoid", "softplus", "silu", "gelu", "relu", "clamp", "topk", "gather", "scatter"),
    *("eq", "ne", "gt", "ge", "lt", "le", "and", "or", "invert", "where", "masked_fill"),
}
_TRUSTED = (
    MASKING,
    "transformers.cache_utils",
    *(x.__name__ for x in (interface, kept_tokens, padding, fused_function)),
)
_WEIGHTS = ("_parameters", "_buffers")
_POOLING = ("mean", "sum", "norm", "matmul")
_MASK = [[1] * 5 + [0] * 5, [0] * 2 + [1] * 8, [1] * 10]
_KEPT = sum(map(sum, _MASK))  # A prime that divides few widths, so a tensor's size shows whether it is by token.
# The first row has a label on its first pad, which only a loss that does not shift would take from that pad.
_LABELLED = [[0] + [1] * 5 + [0] * 4, [0] * 3 + [1] * 7, [1] * 10]


def refusal(model: nn.Module) -> str | None:
    return probe.in_own_thread(lambda: _compare(model))


def _compare(model: nn.Module) -> None:
    mask = torch.tensor(_MASK)
    ids = torch.arange(3, 3 + mask.numel()).view_as(mask)
    labels = ids.where(torch.tensor(_LABELLED) == 1, -100)
    batch: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if hasattr(model.config.get_text_config(), "output_router_logits"):  # type: ignore[union-attr, operator]
        batch["output_router_logits"] = True
    ours = _run(model, batch, _WithoutDenseMask(mask == 1))
    if ours.logits[mask == 0].any():
        raise UnrecognisedError("its head would not give zeros for dropped tokens")
    stock = _run(model, batch, None)
    if ours.shapes != stock.shapes or not probe.close(ours.results, stock.results, 3e-4):
        raise UnrecognisedError("its padding or its other sequences affect a token outside attention")
    if [each.shape for each in ours.held] != [each.shape for each in stock.held]:
        raise UnrecognisedError("a module keeps a tensor that would have another shape")
    # The same arithmetic needs no tolerance, within which a term with a small weight could hide.
    filled = _run(model, batch, _Filled(mask == 1))
    a, b = ([*each.results, *each.others, *each.held] for each in (ours, filled))
    if len(a) != len(b) or not all(x is y or torch.equal(x, y) for x, y in zip(a, b, strict=True)):
        raise UnrecognisedError("its loss, or something that it returns or keeps, reads the dropped tokens")
    if any(isinstance(patch_of(each), MixerPatch) for each in model.modules()):  # They may get no padding back.
        mask = mask.sort(1, descending=True).values
        batch |= {"attention_mask": mask, "labels": ids.where(mask == 1, -100), "use_cache": False}
        ours, stock = _run(model, batch, _WithoutDenseMask(mask == 1)), _run(model, batch, None)
        if not probe.close(ours.results, stock.results, 3e-4):
            raise UnrecognisedError("a recurrent layer does not keep its sequences apart")


class _Run(NamedTuple):
    logits: Tensor
    shapes: list[Any]  # of its outputs
    results: list[Tensor]  # the loss, the kept tokens' logits and the buffers
    others: list[Tensor]  # the outputs that may not change at any token
    held: list[Tensor]  # what the modules' attributes hold afterwards


def _run(model: nn.Module, batch: dict[str, Tensor], kept: kept_tokens.KeptTokens | None) -> _Run:
    mask, counter = batch["attention_mask"], AttentionCounter("attention", strict=False)
    copy = outline(model, FusedAttention(counter))
    if kept is not None:
        backbone.state.request = Request(copy.base_model, batch["input_ids"], mask, kept)
    # A stock call may number the positions itself.
    operations = _Operations(_OPERATIONS | {"arange"} if kept is None else _OPERATIONS, copy.base_model)
    with torch.no_grad(), operations:
        output = copy(**batch)
    if backbone.state.request is not None:
        raise UnrecognisedError("it does not pass its inputs straight to its backbone")
    if kept is not None and (reasons := counter.reasons + counter.declined):
        raise UnrecognisedError(f"its attention is not fused, as {next(iter(reasons))}")
    return _Run(
        output.logits,
        [(name, _shapes(value)) for name, value in output.items()],
        [output.loss, output.logits[mask == 1], *copy.buffers()],
        _tensors([value for name, value in output.items() if name not in ("logits", "router_logits")]),
        _tensors([value for each in copy.modules() for name, value in vars(each).items() if name not in _WEIGHTS]),
    )


class _WithoutDenseMask(kept_tokens.KeptTokens):
    def unpad_mask(self, mask: Tensor) -> Tensor:
        raise UnrecognisedError("its layers need a dense mask")


class _Filled(_WithoutDenseMask):
    """Gives dropped tokens other results than zeros."""

    def pad_result(self, x: Tensor) -> Tensor:
        return self.pad(x).where(self.is_kept.view(*self.is_kept.shape, *[1] * (x.ndim - 2)), 10 * x[0, 0])


def _tensors(value: Any) -> list[Tensor]:
    """Those within it, and its floats, which may have been read from one."""
    if isinstance(value, (list, tuple, deque, dict)):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in _tensors(each)]
    if type(value) is float and not math.isnan(value):
        return [torch.tensor(value, dtype=torch.float64)]
    return [value] if isinstance(value, Tensor) else []


def _shapes(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_shapes(each) for each in value]
    if hasattr(value, "layers"):  # a cache
        return type(value), [{name: _shapes(each) for name, each in vars(layer).items()} for layer in value.layers]
    return value.shape if isinstance(value, Tensor) else type(value)


class _Operations(probe.OnlyOperations):
    """The limit holds within `module`. Random operations give their mean."""

    def __init__(self, allowed: set[str], module: nn.Module) -> None:
        super().__init__(allowed)
        self.is_within = False
        module.register_forward_pre_hook(functools.partial(self.note, True))
        module.register_forward_hook(functools.partial(self.note, False))

    def note(self, is_within: bool, *_: Any) -> None:
        self.is_within = is_within

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "linear":
            return _linear(*args, **kwargs)
        if name == "addmm" and not kwargs:
            return _linear(args[1], args[2].T, args[0])
        if name == "embedding":
            if kwargs.get("scale_grad_by_freq") or kwargs.get("max_norm") is not None:
                raise UnrecognisedError("its embedding counts or renormalises the tokens that it is given")
            return args[1][args[0]]
        if name == "dropout":
            return args[0]
        if name == "uniform" and len(args) == 3:
            return args[0].fill_((args[1] + args[2]) / 2)
        is_cast = func is Tensor.bool  # Its namesake `__bool__` branches on a value.
        if not self.is_within or is_cast or (name not in self.allowed and _is_called_by_trusted_code()):
            return func(*args, **kwargs)
        result = super().apply(name, func, args, kwargs)
        # Values would not show it if it only feeds a loss of the layer's own, or a statistic.
        pools = name in _POOLING and any(map(_is_by_token, args)) and not _is_by_token(result)
        if pools and not _is_called_by_trusted_code():
            raise UnrecognisedError("it pools its tokens")
        return result


def _is_by_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() % _KEPT == 0


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of the right shape, and with every output depending on every input, at the cost of one row."""
    y = input[..., torch.arange(len(weight)) % input.shape[-1]] * weight[:, 0] + (input * weight[0]).mean(-1, True)
    return y if bias is None else y + bias


def _is_called_by_trusted_code() -> bool:
    """Attention, mixers, masks and the cache, which know of the unpadding, and the backbone's stage itself."""
    files = {sys.modules[name].__file__ for name in _TRUSTED}
    frame: Any = sys._getframe(3)
    if frame.f_code.co_filename == backbone.__file__:
        return True
    while frame is not None and frame.f_code.co_filename not in files:
        frame = frame.f_back
    return frame is not None
