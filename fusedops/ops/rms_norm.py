"""y = x / sqrt(mean(x^2) + eps) * (weight + offset)."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array, promoted
from fusedops.ops.norm_gradients import allocate


@for_any_array("rms_norm", "x")
def forward(
    backend: Backend,
    x: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
    dtype: Any = None,
) -> Array:
    """Given a `dtype`, the result is rounded to that."""
    y = backend.empty_like(x, dtype=dtype if weight_in_fp32 or dtype is not None else promoted(backend, x, weight))
    backend.kernels.rms_norm_forward(x, weight, y, eps, offset, weight_in_fp32)
    return y


@for_any_array("rms_norm", "x")
def backward(
    backend: Backend,
    dy: Array,
    x: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    needed: Sequence[bool] = (True, True),
) -> tuple[Array | None, Array | None]:
    """(dx, dweight)."""
    dx, dweight, _, partials = allocate(backend, "rms_norm", x, weight, None, needed)
    backend.kernels.rms_norm_backward(x, weight, dy, dx, dweight, partials, eps, offset)
    return dx, dweight
