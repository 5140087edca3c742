"""y = weight[0] n(x^3) + weight[1] n(x^2) + weight[2] n(x) + bias, with n(u) = u / sqrt(mean(u^2) + eps)."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, backend_of, on_jax
from fusedops.ops.norm_gradients import allocate


def forward(x: Array, weight: Array, bias: Array, eps: float = 1e-6, *, dtype: Any = None) -> Array:
    """`dtype` is the result's, and x's by default."""
    backend = backend_of(x, "poly_norm: x")
    if backend.is_jax:
        return on_jax(forward, locals())
    y = backend.empty_like(x, dtype=dtype)
    backend.kernels.poly_norm_forward(x, weight, bias, y, eps)
    return y


def backward(
    dy: Array, x: Array, weight: Array, bias: Array, eps: float = 1e-6, *, needed: Sequence[bool] = (True, True, True)
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias)."""
    backend = backend_of(x, "poly_norm: x")
    if backend.is_jax:
        return on_jax(backward, locals())
    dx, dweight, dbias, partials = allocate(backend, "poly_norm", x, weight, bias, needed)
    backend.kernels.poly_norm_backward(x, weight, dy, dx, dweight, dbias, partials, eps)
    return dx, dweight, dbias
