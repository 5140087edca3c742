"""y = x / sqrt(mean(x^2) + eps) * (weight + offset)."""

from collections.abc import Sequence

from fusedops.arrays import Array, backend_of, on_jax, promoted
from fusedops.ops.norm_gradients import allocate


def forward(
    x: Array, weight: Array | None, eps: float = 1e-6, *, offset: float = 0.0, weight_in_fp32: bool = False
) -> Array:
    backend = backend_of(x, "rms_norm: x")
    if backend.is_jax:
        return on_jax(forward, locals())
    y = backend.empty_like(x, dtype=None if weight_in_fp32 else promoted(backend, x, weight))
    backend.kernels.rms_norm_forward(x, weight, y, eps, offset, weight_in_fp32)
    return y


def backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    needed: Sequence[bool] = (True, True),
) -> tuple[Array | None, Array | None]:
    """(dx, dweight)."""
    backend = backend_of(x, "rms_norm: x")
    if backend.is_jax:
        return on_jax(backward, locals())
    dx, dweight, _, partials = allocate(backend, "rms_norm", x, weight, None, needed)
    backend.kernels.rms_norm_backward(x, weight, dy, dx, dweight, partials, eps, offset)
    return dx, dweight
