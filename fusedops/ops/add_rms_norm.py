"""summed = x + residual, and y = rms_norm(summed)."""

from collections.abc import Sequence

from fusedops.arrays import Array, backend_of, on_jax, promoted
from fusedops.ops.norm_gradients import allocate


def forward(
    x: Array,
    residual: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    weight_in_fp32: bool = False,
) -> tuple[Array, Array]:
    """(y, summed)."""
    backend = backend_of(x, "add_rms_norm: x")
    if backend.is_jax:
        return on_jax(forward, locals())
    summed = backend.empty_like(x, dtype=promoted(backend, x, residual))
    y = backend.empty_like(summed, dtype=None if weight_in_fp32 else promoted(backend, summed, weight))
    backend.kernels.add_rms_norm_forward(x, residual, weight, y, summed, eps, offset, weight_in_fp32)
    return y, summed


def backward(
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
    backend = backend_of(summed, "add_rms_norm: summed")
    if backend.is_jax:
        return on_jax(backward, locals())
    dx, dweight, _, partials = allocate(backend, "add_rms_norm", summed, weight, None, needed)
    backend.kernels.add_rms_norm_backward(summed, weight, dy, dsum, dx, dweight, partials, eps, offset)
    return dx, dweight
