"""y = weight[0] n(x^3) + weight[1] n(x^2) + weight[2] n(x) + bias, with n(u) = u / sqrt(mean(u^2) + eps)."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.norm_gradients import allocate


@for_any_array("poly_norm", "x")
def forward(backend: Backend, x: Array, weight: Array, bias: Array, eps: float = 1e-6, *, dtype: Any = None) -> Array:
    """`dtype` is the result's, and x's by default."""
    y = backend.empty_like(x, dtype=dtype)
    backend.kernels.poly_norm_forward(x, weight, bias, y, eps)
    return y


@for_any_array("poly_norm", "x")
def backward(
    backend: Backend,
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array,
    eps: float = 1e-6,
    *,
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias)."""
    dx, dweight, dbias, partials = allocate(backend, "poly_norm", x, weight, bias, needed)
    backend.kernels.poly_norm_backward(x, weight, dy, dx, dweight, dbias, partials, eps)
    return dx, dweight, dbias
