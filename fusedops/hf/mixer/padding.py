"""In an unpadded call a mixer gets its padding back, and so computes what the stock one does with any mask."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedops.hf.attention.kept_tokens import RecurrentMask


def with_padding(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a mixer. Dropped tokens become zeros, as its mask would make them; unpad/probe.py checks that it does."""
    masks = [each for each in (*args, *kwargs.values()) if isinstance(each, RecurrentMask)]
    if not masks:
        return forward(*args, **kwargs)
    kept = masks[0].kept

    def padded(value: Any) -> Any:
        if isinstance(value, RecurrentMask):
            return value.padded
        return kept.pad(value) if isinstance(value, Tensor) and value.shape[:2] == (1, len(kept.index)) else value

    return kept.unpad(forward(*map(padded, args), **{name: padded(each) for name, each in kwargs.items()}))
