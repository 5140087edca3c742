"""summed = x + residual, and y = rms_norm(summed)."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array, promoted
from fusedops.ops.norm_gradients import allocate


@for_any_array("add_rms_norm", "x")
def forward(
    backend: Backend,
    x: Array,
    residual: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
    dtype: Any = None,
) -> tuple[Array, Array]:
    """(y, summed). Given a `dtype`, y is rounded to that."""
    summed = backend.empty_like(x, dtype=promoted(backend, x, residual))
    y = backend.empty_like(
        summed, dtype=dtype if weight_in_fp32 or dtype is not None else promoted(backend, summed, weight)
    )
    backend.kernels.add_rms_norm_forward(x, residual, weight, y, summed, eps, offset, weight_in_fp32)
    return y, summed


@for_any_array("add_rms_norm", "summed")
def backward(
    backend: Backend,
    dy: Array,
    dsum: Array | None,
    summed: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    needed: Sequence[bool] = (True, True),
) -> tuple[Array | None, Array | None]:
    """(dx, dweight). dx is the residual's gradient too, and has summed's dtype."""
    dx, dweight, _, partials = allocate(backend, "add_rms_norm", summed, weight, None, needed)
    backend.kernels.add_rms_norm_backward(summed, weight, dy, dsum, dx, None, dweight, partials, eps, offset)
    return dx, dweight


def backward_mixed(
    backend: Backend,
    dy: Array,
    dsum: Array | None,
    summed: Array,
    weight: Array | None,
    eps: float,
    offset: float,
    needed: Sequence[bool],
    dtype: Any,
) -> tuple[Array | None, Array, Array | None]:
    """`backward` for a sum with one term of another `dtype`: (dx, dx in that dtype, dweight)."""
    dx, dweight, _, partials = allocate(backend, "add_rms_norm", summed, weight, None, needed)
    dx_copy = backend.empty_like(summed, dtype=dtype)
    backend.kernels.add_rms_norm_backward(summed, weight, dy, dsum, dx, dx_copy, dweight, partials, eps, offset)
    return dx, dx_copy, dweight
