"""Frozen weights of four bits a value, which are decoded for each GEMM. csrc/ops/four_bit.h has the format."""

import math
from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend


class FourBit(NamedTuple):
    """The fields up to `format` are the decoding kernel's."""

    codes: Array
    scales: Array
    scale_codes: Array | None
    scale_levels: Array | None
    scale_offset: Array | None
    block: int
    scale_block: int
    format: str
    shape: tuple[int, ...]
    dtype: Any  # of the values, and so of the GEMMs


def encoded(backend: Backend, values: Array) -> FourBit:
    """In NF4, with scales of the values' own dtype, in which they are exact."""
    count, block = math.prod(values.shape), _C.NF4_BLOCK
    codes = backend.empty(values, ((count + 1) // 2,), backend.uint8)
    scales = backend.empty(values, ((count + block - 1) // block,))
    backend.kernels.nf4_encode(values.reshape(count), codes, scales)
    return FourBit(codes, scales, None, None, None, block, 0, "nf4", tuple(values.shape), values.dtype)


def decoded(backend: Backend, weight: Array | FourBit) -> Array:
    """A dense weight is returned as it is."""
    if type(weight) is not FourBit:
        return weight
    values = backend.empty(weight.codes, weight.shape, weight.dtype)
    backend.kernels.four_bit_decode(*weight[:8], values)
    return values
