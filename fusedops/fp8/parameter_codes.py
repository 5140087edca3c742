"""The bytes and scales of an FP8 weight, as `Fp8Tensor` describes them."""

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.ops import fp8

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _blocks(matrix: Tensor) -> tuple[int, int]:
    return matrix.shape[0], (matrix.shape[1] + 31) // 32


def _by_gemm(matrix: Tensor, scales: Tensor) -> Tensor:
    return matrix.view(scales.shape[0], matrix.shape[0] // scales.shape[0], matrix.shape[1])


def empty_codes(values: Tensor, gemms: int, blockwise: bool) -> tuple[Tensor, Tensor]:
    if values.dtype not in DTYPES:
        raise TypeError(f"an FP8 weight stands for float32, bfloat16 or float16 values, not {values.dtype}")
    if values.ndim != 2:
        raise ValueError(f"an FP8 weight is a matrix, but the values have shape {list(values.shape)}")
    if gemms < 1 or values.shape[0] % gemms:
        raise ValueError(f"an FP8 weight's {values.shape[0]} rows cannot be shared evenly among {gemms} GEMMs")
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    return codes, codes.new_empty(_blocks(codes)) if blockwise else codes.new_empty(gemms, dtype=torch.float32)


def check_codes(codes: Tensor, scales: Tensor, dtype: torch.dtype, master: Tensor | None = None) -> None:
    """For what a file holds."""
    if master is not None and (master.shape, master.dtype) != (codes.shape, dtype):
        raise ValueError(
            f"a master of {master.dtype} {list(master.shape)} is not of an FP8 weight of {dtype} {list(codes.shape)}"
        )
    if codes.dtype == torch.uint8 and codes.ndim == 2 and codes.is_contiguous() and dtype in DTYPES:
        if scales.dtype == torch.uint8 and scales.shape == _blocks(codes):
            return
        if scales.dtype == torch.float32 and scales.ndim == 1 and len(scales) and len(codes) % len(scales) == 0:
            return
    raise ValueError(
        f"codes of {codes.dtype} {list(codes.shape)} and scales of {scales.dtype} {list(scales.shape)} "
        f"do not make an FP8 weight of {dtype}"
    )


def encode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Rounds to nearest, by scales taken from the values themselves, so that nothing saturates."""
    if codes.is_meta:
        return
    if scales.ndim == 2:
        fp8.quantize_blocks(backend_of(codes), values, out=(codes, scales))
    else:
        out = fp8.Cast(_by_gemm(codes, scales), None, scales)
        fp8.cast_weight(backend_of(codes), _by_gemm(values, scales), None, out=out)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    values = codes.new_empty(codes.shape, dtype=dtype)
    if codes.is_meta:
        return values
    if scales.ndim == 2:
        fp8.dequantize_blocks(backend_of(codes), codes, scales, dtype, out=values)
    else:
        fp8.dequantize(backend_of(codes), _by_gemm(codes, scales), scales, dtype, out=_by_gemm(values, scales))
    return values
