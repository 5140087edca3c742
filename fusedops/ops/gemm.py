"""The matrix kernels that the linear, MLP and expert ops are made of. Each allocates its results."""

import math
from typing import NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend
from fusedops.kernel_config import DEFAULT, KernelConfig

_DSCALE_COLUMNS = _C.DSCALE_COLUMNS

# (low, low_weight): low_weight[g] @ low[r] is added to a GEMM's sums. See csrc/ops/grouped_linear.h for its layout.
Update = tuple[Array | None, Array | None]
NO_UPDATE = None, None


class Gate(NamedTuple):
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or activation(gate) if ungated."""

    activation: str = "silu"
    layout: str = "halves"  # of gate and up among a weight's outputs: "halves", "interleaved" or "ungated"
    limit: float = math.inf
    up_offset: float = 0.0


def _settings(backend: Backend, operand: Array, config: KernelConfig) -> tuple[int, int, int, bool]:
    return config.tile_columns, config.cluster, config.band, operand.dtype == backend.float32 and backend.allows_tf32()


def _rows(matrix: Array, gather: Array | None) -> int:
    return (matrix if gather is None else gather).shape[0]


def grouped(
    backend: Backend,
    x: Array,
    weight: Array,
    offsets: Array | None,
    bias: Array | None = None,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    update: Update = NO_UPDATE,
    zero_rest: bool = False,
    out: Array | None = None,
    config: KernelConfig = DEFAULT,
) -> Array:
    """y[scatter[r]] = weight[g] @ x[gather[r]] + bias[g]. The weight and the bias may be lists of their parts."""
    y = out
    if y is None:
        y = backend.empty(x, (_rows(x, gather), (weight[0] if isinstance(weight, (list, tuple)) else weight).shape[-2]))
    backend.kernels.grouped_gemm(
        x, weight, offsets, bias, gather, scatter, *update, y, zero_rest, *_settings(backend, x, config)
    )
    return y


def weight_gradient(
    backend: Backend,
    dy: Array,
    x: Array,
    offsets: Array | None,
    out: Array,
    *,
    dy_gather: Array | None = None,
    x_gather: Array | None = None,
    accumulate: bool = False,
    config: KernelConfig = DEFAULT,
) -> Array:
    """out[g] = dy[rows of g].T @ x[rows of g]. `out` has their dtype, or is fp32 and may then be added to."""
    backend.kernels.grouped_weight_gradient(
        dy, x, offsets, dy_gather, x_gather, out, accumulate, *_settings(backend, x, config)
    )
    return out


def bias_gradient(
    backend: Backend, dy: Array, offsets: Array, gather: Array | None = None, scales: Array | None = None
) -> Array:
    """dbias[g] = the sum of scales[r] * dy[gather[r]] over the rows of g."""
    dbias = backend.empty(dy, (offsets.shape[0], dy.shape[1]))
    backend.kernels.grouped_bias_gradient(dy, offsets, gather, scales, dbias)
    return dbias


def gate_forward(
    backend: Backend,
    x: Array,
    weight: Array,
    offsets: Array | None,
    gate: Gate,
    *,
    up_weight: Array | None = None,
    bias: Array | None = None,
    gather: Array | None = None,
    update: Update = NO_UPDATE,
    pre: Array | None = None,
    config: KernelConfig = DEFAULT,
) -> tuple[Array, Array]:
    """(pre-activations, hidden). With `up_weight`, `weight` is the gate's alone."""
    rows, outputs = _rows(x, gather), weight.shape[-2] * (1 if up_weight is None else 2)
    pre = backend.empty(x, (rows, outputs)) if pre is None else pre
    hidden = backend.empty(x, (rows, outputs if gate.layout == "ungated" else outputs // 2))
    backend.kernels.grouped_gate_forward(
        x, weight, up_weight, offsets, bias, gather, *update, pre, hidden, *gate, *_settings(backend, x, config)
    )
    return pre, hidden


def gate_backward(
    backend: Backend,
    dy: Array,
    down: Array,
    offsets: Array | None,
    pre: Array,
    gate: Gate,
    needed: tuple[bool, bool],
    *,
    gather: Array | None = None,
    scales: Array | None = None,
    update: Update = NO_UPDATE,
    config: KernelConfig = DEFAULT,
) -> tuple[Array, Array | None, Array | None]:
    """For y = scales * (down[g] @ hidden): (dpre, scales * hidden, parts whose row sums are dscales).

    `needed` is for the last two.
    """
    rows, columns = pre.shape[0], down.shape[-1]
    parts = (columns + _DSCALE_COLUMNS - 1) // _DSCALE_COLUMNS
    dpre = backend.empty(pre, pre.shape)
    hidden = backend.empty(pre, (rows, columns)) if needed[0] else None
    dscales = backend.empty(pre, (rows, parts), backend.float32) if needed[1] else None
    settings = _settings(backend, dy, config)
    backend.kernels.grouped_gate_backward(
        dy, down.mT, offsets, gather, *update, pre, scales, dpre, hidden, dscales, *gate, *settings
    )
    return dpre, hidden, dscales
