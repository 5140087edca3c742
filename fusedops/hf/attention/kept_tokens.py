"""The tokens of a padded batch that an unpadded call keeps, laid end to end as one sequence."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

REMEDY = "Call fusedops.patch with unpad=False"


class KeptTokens:
    def __init__(self, is_kept: Tensor) -> None:
        self.is_kept = is_kept  # [sequences, positions]
        self.index = is_kept.flatten().nonzero()[:, 0]

    def unpad(self, x: Tensor) -> Tensor:
        """[sequences or 1, positions, ...] to [1, kept, ...]."""
        return x.expand(len(self.is_kept), *x.shape[1:]).flatten(0, 1).index_select(0, self.index)[None]

    def pad(self, x: Tensor) -> Tensor:
        """The reverse, with zeros."""
        rows = x.new_zeros(self.is_kept.numel(), *x.shape[2:]).index_copy_(0, self.index, x[0])
        return rows.unflatten(0, self.is_kept.shape)

    def pad_result(self, x: Tensor) -> Tensor:
        """As `pad`, for what the model returns. Those zeros are not the stock values, so nothing may train on them."""
        return _PadResult.apply(x, self)

    def unpad_mask(self, mask: Tensor) -> Tensor:
        """A boolean or additive [sequences, 1, positions, positions] to [1, 1, kept, kept]."""
        rows, columns = self.index // self.is_kept.shape[1], self.index % self.is_kept.shape[1]
        hidden = False if mask.dtype is torch.bool else torch.finfo(mask.dtype).min
        return self.unpad(mask[:, 0]).index_select(2, columns).masked_fill_(rows[:, None] != rows, hidden)[None]

    @functools.cached_property
    def places(self) -> Tensor:
        """For each token of the flattened batch, and for its end: how many are kept before it."""
        return torch.searchsorted(self.index, torch.arange(self.is_kept.numel() + 1, device=self.index.device))

    @functools.cached_property
    def boundaries(self) -> Tensor:
        """Of the rows, as `cu_seqlens`."""
        return self.places[:: self.is_kept.shape[1]].contiguous()


class RecurrentMask:
    """The mask of an unpadded call's recurrent layers. It is no tensor, so code that does not know of it fails."""

    def __init__(self, padded: Tensor | None, kept: KeptTokens) -> None:
        self.padded, self.kept = padded, kept
        self.drops_only_ends = not (kept.is_kept[:, 1:] > kept.is_kept[:, :-1]).any()

    def __getitem__(self, index: Any) -> Tensor:
        raise RuntimeError("a recurrent layer that is not patched needs its padding")


class _PadResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: KeptTokens) -> Tensor:
        ctx.kept = kept
        return kept.pad(x).detach()  # Autograd would forbid writing to a view.

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        dx = ctx.kept.unpad(dy)
        # A step that has overflowed is left to the loss scaler.
        if (dy.flatten(2).any(2) & ~ctx.kept.is_kept).any() and dx.isfinite().all():
            raise RuntimeError(f"fusedops: a gradient reached padding that the forward pass had dropped. {REMEDY}")
        return dx, None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.kept: KeptTokens | None = None  # Only mask makers read it. Layers get it with their mask.


state = _ThreadState()
