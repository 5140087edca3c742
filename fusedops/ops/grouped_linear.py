"""y[rows of group g] = x[rows of group g] @ weight[g].T + bias[g]."""

from collections.abc import Sequence

from fusedops.arrays import Array, Backend, backend_of, on_jax
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops import products
from fusedops.ops.operands import require_like, require_rank


def _check(x: Array, weight: Array, offsets: Array, config: KernelConfig) -> None:
    """What is needed to size the results. The kernels check the rest."""
    require_rank("grouped_linear: x", x, 2, "rows, inputs")
    require_rank("grouped_linear: weight", weight, 3, "groups, outputs, inputs")
    if offsets is None:
        raise TypeError("grouped_linear: offsets must be an array, not None")
    if not isinstance(config, KernelConfig):
        raise TypeError(f"grouped_linear: config must be a KernelConfig, not {type(config).__name__}")


def check_main_grad(main_grad: Array, weight: Array) -> None:
    backend = backend_of(weight, "grouped_linear: weight")
    require_like("grouped_linear: main_grad", main_grad, tuple(weight.shape), backend.float32, weight, "weight")


def forward(
    x: Array, weight: Array, offsets: Array, bias: Array | None = None, *, config: KernelConfig = DEFAULT
) -> Array:
    backend = backend_of(x, "grouped_linear: x")
    if backend.is_jax:
        return on_jax(forward, locals())
    _check(x, weight, offsets, config)
    return products.grouped(backend, backend.dense_rows(x), weight, offsets, bias, zero_rest=True, config=config)


def backward(
    dy: Array,
    x: Array,
    weight: Array,
    offsets: Array,
    *,
    main_grad: Array | None = None,
    config: KernelConfig = DEFAULT,
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias). With `main_grad`, an fp32 array, dweight is added to that and comes back as None."""
    backend = backend_of(x, "grouped_linear: x")
    if backend.is_jax:
        if main_grad is not None:
            raise TypeError("grouped_linear: main_grad cannot be added to, as JAX arrays are immutable")
        return on_jax(backward, locals())
    _check(x, weight, offsets, config)
    require_like("grouped_linear: dy", dy, (x.shape[0], weight.shape[1]), x.dtype, x, "x")
    if main_grad is not None:
        check_main_grad(main_grad, weight)
    return gradients(backend, dy, x, weight, offsets, main_grad, config, needed)


def gradients(
    backend: Backend,
    dy: Array,
    x: Array,
    weight: Array,
    offsets: Array,
    main_grad: Array | None,
    config: KernelConfig,
    needed: Sequence[bool],
) -> tuple[Array | None, Array | None, Array | None]:
    """`backward` of operands that forward has checked."""
    dy = backend.dense_rows(dy)
    dx = dweight = dbias = None
    if needed[0]:
        dx = products.grouped(backend, dy, weight.mT, offsets, zero_rest=True, config=config)
    if needed[1]:
        x = backend.dense_rows(x)
        if main_grad is None:
            dweight = products.weight_gradient(backend, dy, x, offsets, backend.empty_like(weight), config=config)
        elif backend.traced:  # Inductor misplaces a kernel's output that is a view into a larger input.
            main_grad += products.weight_gradient(backend, dy, x, offsets, backend.empty_like(main_grad), config=config)
        else:
            products.weight_gradient(backend, dy, x, offsets, main_grad, accumulate=True, config=config)
    if needed[2]:
        dbias = backend.empty(x, weight.shape[:2])
        backend.kernels.grouped_bias_gradient(dy, offsets, None, None, dbias)
    return dx, dweight, dbias
