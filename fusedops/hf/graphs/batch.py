"""A call's tokens as one row of a rounded size, in buffers that never move. Its sequences become packed documents."""

from collections.abc import Hashable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.arrays.torch import DIRECT
from fusedops.hf.attention import key_ranges
from fusedops.hf.attention.lazy_mask import Layout, LazyMask
from fusedops.hf.core import UnrecognisedError
from fusedops.ops.attention import NO_WINDOW, Mask

MOST_TOKENS = 8192  # With more, the GPU sets the pace, and rounding up would only cost time.
_LEAST_STEP, _LEAST_BOUNDARIES = 128, 32
_BY_TOKEN, MASK = ("position_embeddings", "position_ids"), "attention_mask"

Staged = tuple[Hashable, Any]  # what a graph has built in of an argument, and what the layer gets in its place


def rounded_size(tokens: int) -> int:
    """Four sizes to each doubling."""
    step = max(_LEAST_STEP, 1 << (tokens - 1).bit_length() >> 3)
    return -(-tokens // step) * step


class Batch:
    def __init__(self, buffers: dict[Hashable, Tensor], like: Tensor) -> None:
        self.buffers, self.shape, self.device = buffers, like.shape[:2], like.device
        self.tokens = self.shape.numel()
        self.size = rounded_size(self.tokens)
        self.rows: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self.staged: dict[Hashable, tuple[Any, Staged]] = {}

    def fill(self, place: Hashable, x: Tensor) -> Tensor:
        """Copies [sequences or 1, positions, ...] to a row, whose other tokens are zeros."""
        key = place, x.dtype, x.shape[2:]
        if key not in self.rows:
            row = self._buffer(key, (1, MOST_TOKENS, *x.shape[2:]), x.dtype)[:, : self.size]
            if self.tokens < self.size:
                row[:, self.tokens :] = 0
            self.rows[key] = row, self.of_row(row)
        row, tokens = self.rows[key]
        tokens.copy_(x)
        return row

    def of_row(self, row: Tensor) -> Tensor:
        """The reverse, as a view of a contiguous row."""
        _, *strides = row.stride()
        return row.as_strided((*self.shape, *row.shape[2:]), (self.shape[1] * strides[0], *strides))

    def arguments(self, layer: nn.Module, given: Mapping[str, Any]) -> tuple[Hashable, dict[str, Any]]:
        keys, arguments = [], {}
        for name, value in given.items():
            key, arguments[name] = self._mask(layer, value) if name == MASK else self._argument(name, value)
            keys.append((name, key))
        return (self.size, *keys), arguments

    def _buffer(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """With a version counter of its own, since an earlier call's may be saved for a backward yet to be captured."""
        if key not in self.buffers:
            self.buffers[key] = torch.empty(shape, dtype=dtype, device=self.device)
        return self.buffers[key].data

    def _argument(self, name: str, value: Any) -> Staged:
        if value is None or type(value) in (bool, str):
            return value, value
        if name in _BY_TOKEN and type(value) is tuple:
            parts = [self._argument(name, each) for each in value]
            return tuple([key for key, _ in parts]), tuple([each for _, each in parts])
        if name not in _BY_TOKEN or type(value) is not Tensor:
            return ..., _Unread(name)
        if (known := (id(value), _torch.version_of(value))) not in self.staged:
            fits = value.shape[:2] in (self.shape, (1, self.shape[1])) and value.device == self.device
            place = len(self.staged), value.dtype, value.shape[2:]
            staged = (place, self.fill(place, value)) if fits and not value.requires_grad else (..., _Unread(name))
            self.staged[known] = value, staged
        return self.staged[known][1]

    def _mask(self, layer: nn.Module, mask: Any) -> Staged:
        """No mask stands for a causal one."""
        layout = None if mask is None else mask.for_kernel(layer) if type(mask) is LazyMask else "its mask is dense"
        if isinstance(layout, str):
            raise UnrecognisedError(layout)
        if layout is not None and (layout.keyless is not None or mask.call[:3] != (*self.shape, self.device)):
            raise UnrecognisedError("its mask has queries that see no key, or was made for another call")
        if id(mask) not in self.staged:
            dtype = torch.bool if mask is None else mask.dtype
            place, packed = self._packed(None if layout is None else layout.mask)
            lazy = LazyMask(_refuse_dense_mask, Layout(packed, None, None), None, (1, self.size), dtype, self.device)
            self.staged[id(mask)] = mask, ((place, dtype), lazy)
        return self.staged[id(mask)][1]

    def _packed(self, mask: Mask | None) -> tuple[Hashable, Mask]:
        """The added tokens come after the last boundary, where they see nothing. Spare documents are empty."""
        bounds, ranges = None if mask is None else mask.bounds, None
        count = max(_LEAST_BOUNDARIES, 1 << (self.shape[0] if bounds is None else len(bounds)).bit_length())
        if bounds is None:
            boundaries = torch.arange(0, count * self.shape[1], self.shape[1], device=self.device).clamp_(
                max=self.tokens
            )
        else:
            boundaries = nn.functional.pad(bounds, (0, count - len(bounds)), value=self.tokens)
        if mask is not None:
            ranges = key_ranges.flattened(mask.spans[..., :2]).reshape(1, self.tokens, 2)
            ranges = nn.functional.pad(ranges, (0, 0, 0, self.size - self.tokens), value=self.tokens)
        place = len(self.staged), count
        spans = self._buffer(("spans", place[0]), (1, MOST_TOKENS, 4), torch.int32)[:, : self.size]
        packed = Mask(spans, self._buffer(("bounds", place), (count + 1,), torch.int32))
        DIRECT.kernels.attention_mask(boundaries, ranges, *packed, mask is None, NO_WINDOW)
        return place, packed


class _Unread:
    """Stands for an argument that a graph cannot take. Most only pass through a layer, as `num_items_in_batch` does."""

    def __init__(self, name: str) -> None:
        self.argument = name

    def refuse(self, *arguments: Any) -> NoReturn:
        raise UnrecognisedError(f"it uses its argument `{self.argument}`")

    __getattr__ = __getitem__ = __setitem__ = __bool__ = __eq__ = __hash__ = __index__ = refuse


def _refuse_dense_mask() -> NoReturn:
    raise UnrecognisedError("its attention is not fused")
