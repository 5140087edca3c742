"""Mixers in a call whose padding was dropped. unpad/probe.py checks that either way gives the stock model's results."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusedops.hf.attention.kept_tokens import RecurrentMask

BOUNDARIES = "cu_seq_lens_q"  # A mixer hands this argument on to its functions.


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any([hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())])


def _mask_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> RecurrentMask | None:
    masks = [each for each in (*args, *kwargs.values()) if isinstance(each, RecurrentMask)]
    return masks[0] if masks else None


def by_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments that make each row a document, if no kept token comes after a dropped one.

    Earlier padding would decay the state and shift the convolution, and a cache holds the state after the padding.
    """
    if (mask := _mask_among(args, kwargs)) is None or not mask.drops_only_ends or has_cache(args, kwargs):
        return None
    unpadded = None if mask.padded is None else mask.kept.unpad(mask.padded)
    options = {name: unpadded if each is mask else each for name, each in kwargs.items()}
    return tuple(unpadded if each is mask else each for each in args), options | {BOUNDARIES: mask.kept.boundaries}


def padded(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a mixer with its padding back. Dropped tokens become zeros, as its mask would make them."""
    if (mask := _mask_among(args, kwargs)) is None:
        return forward(module, *args, **kwargs)
    kept = mask.kept

    def pad(value: Any) -> Any:
        if isinstance(value, RecurrentMask):
            return value.padded
        return kept.pad(value) if isinstance(value, Tensor) and value.shape[:2] == (1, len(kept.index)) else value

    return kept.unpad(forward(module, *map(pad, args), **{name: pad(each) for name, each in kwargs.items()}))
