"""A function of (x [sequences, channels, positions], weight, bias, activation) that is our convolution."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _C
from fusedops.autograd import causal_conv1d
from fusedops.autograd.function import snapshot
from fusedops.hf.core import UnrecognisedError, probe, unsupported
from fusedops.hf.mixer.fused_function import FusedFunction, parameter_names
from fusedops.hf.mixer.padding import BOUNDARIES
from fusedops.hf.mixer.passes import ChannelsFirst, made
from fusedops.hf.report import CallCounter

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_OPERATIONS = {*probe.CASTS, "shape", "unsqueeze", "getitem", "pad", "conv1d", "silu"}


class FusedConvolution(FusedFunction):
    inputs, token_axis = 2, 2
    options = ("bias", "activation", "seq_idx")
    boundaries = BOUNDARIES

    def __init__(self, stock: Callable[..., Any], function: FunctionType, counter: CallCounter) -> None:
        super().__init__(stock, function, counter)
        for taps, name in zip((3, 4, 2), _ACTIVATIONS, strict=True):
            shapes = [(2, 5, 11), (5, taps)] + ([] if name == "swish" else [(5,)])
            inputs = [probe.noise(shape, seed) for seed, shape in enumerate(shapes)]
            probe.call_on_copies(
                functools.partial(function, activation=name), inputs, probe.OnlyOperations(_OPERATIONS)
            )
            ours, expected = (
                probe.with_gradients(functools.partial(each, activation=name), *inputs)
                for each in (_convolve, function)
            )
            if not probe.close(ours, expected):
                raise UnrecognisedError("it is not a depthwise causal convolution")

    @staticmethod
    def resembles(function: FunctionType) -> bool:
        return parameter_names(function)[1:4] == ("weight", "bias", "activation")

    def counts_calls(self) -> bool:
        return not self.has_delta_rule

    def take(self, inputs: list[Any]) -> list[Any]:
        x, weight = inputs
        return [x if isinstance(x, ChannelsFirst) and x.is_pending() else made(x), made(weight)]

    def cut(self, name: str, value: Any, tokens: slice) -> Any:
        return value.transpose(1, 2).flatten(0, 1)[None, tokens].transpose(1, 2) if name == self.names[0] else value

    def join(self, results: list[Any], first_input: Tensor) -> Any:
        return torch.cat(results, 2)[0].unflatten(1, first_input.shape[::2]).transpose(0, 1)

    def obstacle(self, inputs: list[Any], given: dict[str, Any]) -> str | None:
        (x, weight), bias, documents = inputs, given["bias"], given.get("seq_idx")
        parts = x.parts() if isinstance(x, ChannelsFirst) else [x]
        if reason := unsupported(*parts, weight, *([] if bias is None else [bias])):
            return reason
        if len(x.shape) != 3 or weight.shape[:-1] != x.shape[1:2] or not 0 < weight.shape[-1] <= _C.CONV_MOST_TAPS:
            return "no kernel takes a convolution of this shape"
        if documents is not None and documents.shape != x.shape[::2]:
            return "`seq_idx` is not laid out as the tokens are"
        return None if given["activation"] in _ACTIVATIONS else "its convolution has another activation than SiLU"

    def run(self, inputs: list[Any], given: dict[str, Any]) -> Any:
        (x, weight), bias, activation = inputs, given["bias"], given["activation"]
        if (boundaries := self.given_boundaries(given)) is None and given.get("seq_idx") is not None:
            boundaries = _boundaries(given["seq_idx"])
        boundaries = None if boundaries is None else boundaries.to(weight.device)
        parts = x.parts() if isinstance(x, ChannelsFirst) else [x]
        # Stock code saves neither, so the caller may write to them before backward.
        bias, boundaries = [snapshot(each, weight, bias, *parts) for each in (bias, boundaries)]
        if not isinstance(x, ChannelsFirst):
            return _convolve(x, weight, bias, activation, boundaries, self.may_remake)
        y = causal_conv1d.apply_to_parts(parts, weight, bias, _ACTIVATIONS[activation], boundaries, self.may_remake)
        return y.to(parts[0].dtype).mT


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    boundaries: Any = None,
    offers: bool = False,
) -> Tensor:
    """Models transpose before and after it, so these two transpositions leave nothing to copy."""
    y = causal_conv1d.apply(x.transpose(1, 2), weight, bias, _ACTIVATIONS[activation], boundaries, offers)
    return y.to(x.dtype).transpose(1, 2)


def _boundaries(documents: Tensor) -> Tensor:
    """From each token's document. Counting them would wait for the GPU, so empty ones fill up to one for each token."""
    starts = nn.functional.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten()
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, len(starts) + 2, device=starts.device))
