"""What a rewritten mixer calls in place of a pass over its tensors.

Each takes the function that the statement named, and calls that unless it can give the same for less. torch.compile
always gets the statement as it was written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops import _C, _torch
from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.decay_gate import DecayGateFunction
from fusedops.autograd.function import Function, call, snapshot
from fusedops.hf.core import unsupported

_CAT, _SPLIT, _TENSOR_SPLIT, _SOFTPLUS = torch.cat, torch.split, torch.tensor_split, nn.functional.softplus


def _are_plain(*tensors: Any) -> bool:
    return not (is_dynamo_compiling() or unsupported(*tensors)) and backend_of(tensors[0]) is DIRECT


class Deferred:
    """Stands for a copy of `parts`, which is made only if something other than our kernels reads it."""

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int], make: Callable[[], Tensor]) -> None:
        self._parts, self.shape, self._make = parts, torch.Size(shape), make
        self._versions, self._has_grad = [*map(_torch.version_of, parts)], torch.is_grad_enabled()
        self._value: Tensor | None = None

    def is_pending(self) -> bool:
        """Whether a kernel may read the parts instead. A copy that was made may have been written to."""
        return self._value is None and self._has_grad == torch.is_grad_enabled()

    def parts(self) -> Sequence[Tensor]:
        if [*map(_torch.version_of, self._parts)] != self._versions:
            raise RuntimeError(
                "a mixer wrote to a tensor whose copy was put off. Call fusedops.patch with delta_rule=False"
            )
        return self._parts

    def made(self) -> Tensor:
        if self._value is None:
            self.parts()
            with torch.set_grad_enabled(self._has_grad):
                self._value = self._make()
        return self._value

    def transpose(self, first: int, second: int) -> Any:
        return self.made().transpose(first, second)


class Repeated(Deferred):
    """Its one part, with each head several times."""


class Joined(Deferred):
    """Its parts [sequences, positions, channels], side by side."""

    def transpose(self, first: int, second: int) -> Any:
        if not self.is_pending():
            return super().transpose(first, second)
        return ChannelsFirst(self.parts(), [self.shape[at] for at in (0, 2, 1)], lambda: self.made().transpose(1, 2))


class ChannelsFirst(Deferred):
    """A `Joined` after `transpose(1, 2)`."""


def made(value: Any) -> Any:
    return value.made() if isinstance(value, Deferred) else value


def repeat_heads(x: Any, times: Any) -> Any:
    if type(times) is not int or times < 1 or not _are_plain(x) or x.ndim != 4 or x.is_inference():
        return x.repeat_interleave(times, dim=2)
    return Repeated([x], (*x.shape[:2], x.shape[2] * times, x.shape[3]), lambda: x.repeat_interleave(times, dim=2))


def join_channels(cat: Any, parts: Any) -> Any:
    if cat is not _CAT or not _are_plain(*parts):
        return cat(parts, dim=-1)
    tokens, dtype = parts[0].shape[:2], parts[0].dtype
    if any([x.shape[:-1] != tokens or x.ndim != 3 or x.dtype != dtype or x.is_inference() for x in parts]):
        return cat(parts, dim=-1)
    return Joined(parts, (*tokens, sum([x.shape[2] for x in parts])), lambda: cat(parts, dim=-1))


def join_results(cat: Any, parts: Any, dim: Any) -> Any:
    """For parts that nothing else will read."""
    is_whole = cat is _CAT and len(parts) == 1 and _are_plain(*parts) and parts[0].is_contiguous()
    return parts[0] if is_whole else cat(parts, dim=dim)


def split_channels(split: Any, x: Any, widths: Any) -> Any:
    if split is not _SPLIT or not _are_plain(x) or not x.requires_grad:
        return split(x, widths, dim=-1)
    return call(_SplitFunction, x, widths)


class _SplitFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: Any) -> Any:
        ctx.shape = x.shape
        return x.split(widths, -1)

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> Any:
        if torch.is_grad_enabled() or not _are_side_by_side(parts):
            return torch.cat(parts, -1), None
        return parts[0].as_strided(ctx.shape, parts[0].stride()), None


def _are_side_by_side(parts: Sequence[Tensor]) -> bool:
    if not _are_plain(*parts):
        return False
    memory, strides, offset = parts[0].untyped_storage().data_ptr(), parts[0].stride(), parts[0].storage_offset()
    for part in parts:
        if (part.untyped_storage().data_ptr(), part.stride(), part.storage_offset()) != (memory, strides, offset):
            return False
        offset += part.shape[-1] * strides[-1]
    return True


def split_tokens(tensor_split: Any, x: Any, end: Any) -> Any:
    """Autograd copies a slice's gradient, even if the slice is the whole."""
    if tensor_split is _TENSOR_SPLIT and _are_plain(x) and type(end) is int and x.shape[1:2] == (end,):
        return x, x[:, end:]
    return tensor_split(x, [end], dim=1)


def last_tokens(x: Any, count: Any) -> Any:
    return x if _are_plain(x) and type(count) is int and x.shape[2:] == (count,) else x[:, :, -count:]


def decay(softplus: Any, log_rate: Any, x: Any, bias: Any) -> Any:
    is_served = softplus is _SOFTPLUS and _are_plain(x, log_rate, bias) and x.shape[-1:] == log_rate.shape == bias.shape
    if is_served and x.ndim == 3 and 0 < len(bias) <= _C.DELTA_MOST_HEADS:
        inputs = x, log_rate, bias  # The statement saves none of them.
        return call(DecayGateFunction, *[snapshot(each, *inputs) for each in inputs])
    return -log_rate.float().exp() * softplus(x.float() + bias)
