"""FP8 casts, scales and GEMMs, as csrc/ops/fp8_*.h describe them. Each is one call, and allocates its results.

Codes are uint8, and a format is "e4m3" or "e5m2". A weight is [outputs, inputs], [groups, outputs, inputs] or a list of
either, with any strides. `scales` and `amax` are fp32 vectors with an entry for each group, or one for all.

Delayed scaling passes `scales`, and an `amax` that the cast raises and `update_scales` clears; None records nothing.
A scale of 0 has no history, and its group's own amax stands in. `warm` promises that there is none, to save a launch.
Current scaling passes `scales=None`. An `amax` is then overwritten, and need be given only to see it or to share it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops.dense import scratch

_RUN, _ALIGNMENT, _BLOCK = _C.FP8_RUN, _C.FP8_ALIGNMENT, _C.MX_BLOCK

# A lone weight of so many values has its GEMMs, and its gradient, run by cuBLASLt. A smaller one's time is mostly the
# launch. The rows do not count, or a compiled graph would depend on them.
LEAST_CUBLAS_WEIGHT: float = 2**18

Weight = Array  # or a list of them


class Cast(NamedTuple):
    """Codes with their last dimension padded by zeros to a multiple of 16, and the scales that they were made with."""

    codes: Array | None  # [rows, padded columns], or a weight's [groups, outputs, padded inputs]
    transposed: Array | None  # [columns, places], or a weight's [groups, inputs, padded outputs]
    inverse_scales: Array  # [groups]


def padded(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _sizes(weight: Weight) -> tuple[Array, int, int, int]:
    """(an array to allocate like, groups, outputs, inputs)."""
    first, count = (weight[0], len(weight)) if isinstance(weight, (list, tuple)) else (weight, 1)
    return first, count * (first.shape[0] if first.ndim == 3 else 1), first.shape[-2], first.shape[-1]


def _amax_for(backend: Backend, result: Cast, scales: Array | None, amax: Array | None) -> Array | None:
    return backend.empty_like(result.inverse_scales) if scales is None and amax is None else amax


def _empty_weight(backend: Backend, weight: Weight, codes: bool, transposed: bool) -> Cast:
    like, groups, outputs, inputs = _sizes(weight)
    return Cast(
        backend.empty(like, (groups, outputs, padded(inputs)), backend.uint8) if codes else None,
        backend.empty(like, (groups, inputs, padded(outputs)), backend.uint8) if transposed else None,
        backend.empty(like, (groups,), backend.float32),
    )


def _empty_rows(backend: Backend, like: Array, rows: int, groups: int, codes: bool, transposed: bool) -> Cast:
    columns = like.shape[-1]
    return Cast(
        backend.empty(like, (rows, padded(columns)), backend.uint8) if codes else None,
        backend.empty(like, (columns, (rows // _RUN + groups) * _RUN), backend.uint8) if transposed else None,
        backend.empty(like, (groups,), backend.float32),
    )


def cast(
    backend: Backend,
    x: Array,
    offsets: Array | None,
    scales: Array | None,
    amax: Array | None = None,
    format: str = "e4m3",
    *,
    gather: Array | None = None,
    codes: bool = True,
    transposed: bool = False,
    warm: bool = False,
) -> Cast:
    """Of x[gather]. GEMMs take `codes`, and weight gradients `transposed`. With neither, it only finds the amax."""
    rows, groups = (x if gather is None else gather).shape[0], 1 if offsets is None else offsets.shape[0]
    result = _empty_rows(backend, x, rows, groups, codes, transposed)
    amax = _amax_for(backend, result, scales, amax)
    backend.kernels.fp8_cast(x, offsets, gather, scales, amax, *result, format, warm)
    return result


def norm_forward(
    backend: Backend,
    x: Array,
    residual: Array | None,
    weight: Array | None,
    summed: Array | None,
    scales: Array,
    eps: float,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
    *,
    transposed: bool = False,
) -> tuple[Cast, Array]:
    """`cast` of the RMSNorm of x, or of x + residual, which goes to `summed`; and its amax.

    The scale must not be cold, and the width must need no padding.
    """
    result, amax = _empty_rows(backend, x, x.shape[0], 1, True, transposed), backend.empty(x, (1,), backend.float32)
    backend.kernels.fp8_norm_forward(x, residual, weight, scales, summed, amax, *result, eps, offset, weight_in_fp32)
    return result, amax


def gate_forward(
    backend: Backend,
    gate: Array,
    up: Array,
    activation: str,
    scales: Array | None,
    amax: Array | None = None,
    *,
    transposed: bool = False,
    warm: bool = False,
) -> Cast:
    """`cast` of activation(gate) * up."""
    result = _empty_rows(backend, gate, gate.shape[0], 1, True, transposed)
    amax = _amax_for(backend, result, scales, amax)
    backend.kernels.fp8_gate_forward(gate, up, scales, amax, *result, warm, activation)
    return result


def gate_backward(
    backend: Backend,
    dy: Array,
    gate: Array,
    up: Array,
    activation: str,
    scalings: Sequence[tuple[Array | None, Array | None]],
    format: str = "e5m2",
    *,
    codes: bool = True,
    transposed: bool = False,
    warm: bool = False,
) -> list[Cast]:
    """`cast` of the gradients of gate and of up. `scalings` holds the (scales, amax) of each."""
    results: list[Cast] = []
    outputs: list[Array | None] = []
    for scales, amax in scalings:
        results.append(_empty_rows(backend, gate, gate.shape[0], 1, codes, transposed))
        outputs += [scales, _amax_for(backend, results[-1], scales, amax), *results[-1]]
    backend.kernels.fp8_gate_backward(gate, up, dy, *outputs, format, warm, activation)
    return results


def cast_weight(
    backend: Backend,
    weight: Weight,
    scales: Array | None,
    amax: Array | None = None,
    format: str = "e4m3",
    *,
    codes: bool = True,
    transposed: bool = False,
    out: Cast | None = None,
    warm: bool = False,
) -> Cast:
    """The forward GEMM takes `codes`, and the input gradient's `transposed`. Those of `out` need not be padded."""
    result = _empty_weight(backend, weight, codes, transposed) if out is None else out
    amax = _amax_for(backend, result, scales, amax)
    backend.kernels.fp8_cast_weight(weight, scales, amax, *result, format, warm)
    return result


def arrange_codes(
    backend: Backend, weight: Weight, inverse_scales: Weight, *, codes: bool = True, transposed: bool = False
) -> Cast:
    """As `cast_weight`, for a weight that is codes already: stacks, pads and transposes them, and copies the scales."""
    result = _empty_weight(backend, weight, codes, transposed)
    backend.kernels.fp8_arrange_codes(weight, inverse_scales, *result)
    return result


def dequantize(
    backend: Backend, codes: Array, inverse_scales: Array, dtype: Any, format: str = "e4m3", *, out: Array | None = None
) -> Array:
    """codes[g] * inverse_scales[g], for codes [groups, outputs, inputs] or [outputs, inputs]."""
    values = backend.empty(codes, codes.shape, dtype) if out is None else out
    backend.kernels.fp8_dequantize(codes, inverse_scales, values, format)
    return values


def update_scales(
    backend: Backend,
    amax: Array,
    history: Array,
    scales: Array,
    format: str = "e4m3",
    rule: str = "max",
    margin: float = 0.0,
    inverse_scales: Array | None = None,
) -> None:
    """Moves each amax to the end of its history, clears it, and sets its scale by `rule`, "max" or "most_recent".

    `amax` and `scales` are [tensors, groups] or [groups], and `history` has its length as one dimension more.
    Where an amax is not finite, the `inverse_scales` of the cast that found it become NaN.
    """
    backend.kernels.fp8_update_scales(amax, history, scales, inverse_scales, format, rule, margin)


def round_blocks(
    backend: Backend,
    x: Array,
    offsets: Array | None,
    dtype: Any,
    format: str = "e4m3",
    *,
    gather: Array | None = None,
    along_rows: bool = True,
    along_columns: bool = False,
) -> tuple[Array | None, Array | None]:
    """x[gather] rounded to MXFP8's values, in blocks (along each row, for GEMMs; down each column of a group).

    They are exact in bf16 and fp32, but may leave fp16's range.
    """
    shape = (x if gather is None else gather).shape[0], x.shape[-1]
    by_rows = backend.empty(x, shape, dtype) if along_rows else None
    by_columns = backend.empty(x, shape, dtype) if along_columns else None
    backend.kernels.fp8_round_blocks(x, offsets, gather, by_rows, by_columns, format)
    return by_rows, by_columns


def round_weight_blocks(
    backend: Backend,
    weight: Weight,
    dtype: Any,
    format: str = "e4m3",
    *,
    along_rows: bool = True,
    along_columns: bool = False,
) -> tuple[Array | None, Array | None]:
    """Both [groups, outputs, inputs], in blocks (of inputs, for the forward GEMM; of outputs, for dx)."""
    like, groups, outputs, inputs = _sizes(weight)
    by_rows = backend.empty(like, (groups, outputs, inputs), dtype) if along_rows else None
    by_columns = backend.empty(like, (groups, outputs, inputs), dtype) if along_columns else None
    backend.kernels.fp8_round_weight_blocks(weight, by_rows, by_columns, format)
    return by_rows, by_columns


def quantize_blocks(
    backend: Backend, values: Array, format: str = "e4m3", *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """A matrix as MXFP8's (codes, exponents [rows, blocks of 32])."""
    if out is None:
        blocks = values.shape[0], (values.shape[-1] + _BLOCK - 1) // _BLOCK
        out = backend.empty(values, values.shape, backend.uint8), backend.empty(values, blocks, backend.uint8)
    backend.kernels.fp8_quantize_blocks(values, *out, format)
    return out


def dequantize_blocks(
    backend: Backend, codes: Array, exponents: Array, dtype: Any, format: str = "e4m3", *, out: Array | None = None
) -> Array:
    """The values that `quantize_blocks` kept."""
    values = backend.empty(codes, codes.shape, dtype) if out is None else out
    backend.kernels.fp8_dequantize_blocks(codes, exponents, values, format)
    return values


def suits_cublas(weight: Array) -> bool:
    """Whether a GPU would offer cuBLASLt the GEMM of these codes, if it has no offsets."""
    return weight.shape[-2] * weight.shape[-1] >= LEAST_CUBLAS_WEIGHT


def gemm(
    backend: Backend,
    x: Array,
    x_inverse_scales: Array,
    weight: Array,
    weight_inverse_scales: Array,
    offsets: Array | None,
    dtype: Any,
    bias: Weight | None = None,
    *,
    x_format: str = "e4m3",
    accumulate: bool = False,
    zero_rest: bool = False,
    out: Array | None = None,
    config: KernelConfig = DEFAULT,
) -> Array:
    """y[r] = weight[g] @ x[r] + bias[g], from the `codes` of x, or of dy with the weight's `transposed`.

    `accumulate` adds that to `out`.
    """
    y = backend.empty(x, (x.shape[0], weight.shape[-2]), dtype) if out is None else out
    operands = x, x_inverse_scales, weight, weight_inverse_scales
    room = scratch(backend, x, y.shape[0] * y.shape[1])[0] if offsets is None and suits_cublas(weight) else None
    backend.kernels.fp8_gemm(*operands, offsets, bias, y, room, x_format, accumulate, zero_rest, *_settings(config))
    return y


def weight_gradient(
    backend: Backend,
    dy: Array,
    dy_inverse_scales: Array,
    x: Array,
    x_inverse_scales: Array,
    offsets: Array | None,
    rows: int,
    out: Weight,
    *,
    dy_format: str = "e5m2",
    accumulate: bool = False,
    config: KernelConfig = DEFAULT,
) -> Weight:
    """out[g] = dy[rows of g].T @ x[rows of g], from both `transposed`. An fp32 `out` may be added to."""
    operands = dy, dy_inverse_scales, x, x_inverse_scales
    values = dy.shape[0] * x.shape[0]
    room = scratch(backend, x, values)[0] if offsets is None and values >= LEAST_CUBLAS_WEIGHT else None
    backend.kernels.fp8_weight_gradient(*operands, offsets, out, room, rows, dy_format, accumulate, *_settings(config))
    return out


def _settings(config: KernelConfig) -> tuple[int, int, int, bool]:
    return config.tile_columns, config.cluster, config.band, False
