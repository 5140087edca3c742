"""y = x @ weight.T + bias, by cuBLASLt on the GPU. The MLPs' plain projections are made of it."""

import math
from collections.abc import Sequence

from fusedops.arrays import Array, Backend, backend_of

# In fp32 elements. The most, 32 MiB, is what cuBLASLt asks for on Hopper.
_LEAST_WORKSPACE, _MOST_WORKSPACE = 2**18, 2**23
_SPLITS = 16  # A small product is split along its inputs, and each part needs an fp32 copy of the result.


def workspace(backend: Backend, like: Array, results: int) -> Array | None:
    """cuBLASLt's working memory for a product with so many elements in its result. The CPU needs none."""
    if not backend.on_gpu(like):
        return None
    return backend.empty(like, (min(_LEAST_WORKSPACE + _SPLITS * results, _MOST_WORKSPACE),), backend.float32)


def product(
    backend: Backend, x: Array, weight: Array, y: Array, bias: Array | None = None, *, accumulate: bool = False
) -> Array:
    """Writes x @ weight.T + bias to y, or adds it. All three are matrices; y has the operands' dtype or is fp32."""
    rows, outputs = y.shape
    room = workspace(backend, x, rows * outputs)
    backend.kernels.dense_gemm(x, weight, bias, y, room, accumulate, backend.allows_tf32())
    return y


def as_matrix(array: Array) -> Array:
    """With the leading dimensions as rows. It is a view where the array is contiguous."""
    shape = array.shape
    return array if len(shape) == 2 else array.reshape(math.prod(shape[:-1]), shape[-1])


def weight_gradient(backend: Backend, dy: Array, x: Array, weight: Array) -> Array:
    """dy.T @ x, for two matrices, laid out as `weight` is."""
    return product(backend, dy.T, x.T, backend.empty_like(weight))


def forward(x: Array, weight: Array, bias: Array | None = None) -> Array:
    backend = backend_of(x, "linear: x")
    y = backend.empty(x, (*x.shape[:-1], weight.shape[0]))
    product(backend, backend.dense_rows(as_matrix(x)), weight, as_matrix(y), bias)
    return y


def backward(
    dy: Array, x: Array, weight: Array, *, needed: Sequence[bool] = (True, True, True)
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias)."""
    backend = backend_of(x, "linear: x")
    dy = backend.dense_rows(as_matrix(dy))
    dx = dweight = dbias = None
    if needed[0]:
        dx = backend.empty(x, x.shape)
        product(backend, dy, weight.T, as_matrix(dx))
    if needed[1]:
        dweight = weight_gradient(backend, dy, backend.dense_rows(as_matrix(x)), weight)
    if needed[2]:
        dbias = _bias_gradient(backend, dy)
    return dx, dweight, dbias


def backward_shared(
    dys: Sequence[Array | None],
    x: Array | None,
    x_shape: Sequence[int],
    weights: Sequence[Array],
    needed: Sequence[bool],
) -> tuple[Array | None, ...]:
    """For several products of one x: dx, then each one's dweight and dbias. Only the weights' gradients need x."""
    backend = backend_of(weights[0], "linear: weight")
    rows = None if x is None else backend.dense_rows(as_matrix(x))
    dx = None
    gradients: list[Array | None] = []
    for index, (dy, weight) in enumerate(zip(dys, weights, strict=True)):
        if dy is None:
            gradients += [None, None]
            continue
        dy = backend.dense_rows(as_matrix(dy))
        if needed[0]:
            accumulate = dx is not None
            dx = dx if accumulate else backend.empty(dy, x_shape)
            product(backend, dy, weight.T, as_matrix(dx), accumulate=accumulate)
        gradients.append(weight_gradient(backend, dy, rows, weight) if needed[1 + 2 * index] else None)
        gradients.append(_bias_gradient(backend, dy) if needed[2 + 2 * index] else None)
    return dx, *gradients


def _bias_gradient(backend: Backend, dy: Array) -> Array:
    dbias = backend.empty(dy, (dy.shape[1],))
    backend.kernels.grouped_bias_gradient(dy, None, None, None, dbias)
    return dbias
