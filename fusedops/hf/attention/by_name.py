"""`attn_implementation="fusedops"`, which gives what the model's eager attention does and falls back to that.

Every model has eager attention, and one that does its own arithmetic on the mask expects eager's additive one.
"""

import sys
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch, registration
from fusedops.hf.attention import masks
from fusedops.hf.attention.interface import Attend, FusedAttention
from fusedops.hf.attention.key_ranges import MASKING
from fusedops.hf.attention.patch import eager_function_of
from fusedops.hf.core import UnrecognisedError
from fusedops.hf.report import AttentionCounter

_fused = FusedAttention(AttentionCounter("attention", strict=False))


def attend(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        stock = eager_function_of(type(module))
    except UnrecognisedError as reason:
        selected = f'attn_implementation="{registration.NAME}"'
        raise ValueError(f"{selected} cannot run {type(module).__name__}: {reason}") from None
    if is_dynamo_compiling() or _torch.missing(_torch.ATTENTION):
        return stock(module, *args, **kwargs)
    return Attend(_fused, stock, True)(module, *args, **kwargs)


def make_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stock = sys.modules[MASKING].eager_mask
    if is_dynamo_compiling() or _torch.missing(_torch.ATTENTION):
        return stock(*args, **kwargs)
    return masks.make(stock, *args, **kwargs)
