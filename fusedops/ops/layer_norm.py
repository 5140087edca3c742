"""y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.norm_gradients import allocate


@for_any_array("layer_norm", "x")
def forward(
    backend: Backend,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float = 1e-5,
    *,
    dtype: Any = None,
    contiguous: bool = False,
) -> Array:
    """`dtype` is the result's, and x's by default. It is laid out as x is, unless it must be `contiguous`."""
    y = backend.empty(x, x.shape, dtype) if contiguous else backend.empty_like(x, dtype=dtype)
    backend.kernels.layer_norm_forward(x, weight, bias, y, eps)
    return y


@for_any_array("layer_norm", "x")
def backward(
    backend: Backend,
    dy: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float = 1e-5,
    *,
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias)."""
    dx, dweight, dbias, partials = allocate(backend, "layer_norm", x, weight, bias, needed)
    backend.kernels.layer_norm_backward(x, weight, dy, dx, dweight, dbias, partials, eps)
    return dx, dweight, dbias
