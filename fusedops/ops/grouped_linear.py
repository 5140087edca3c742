"""y[rows of group g] = x[rows of group g] @ weight[g].T + bias[g]."""

import math
from collections.abc import Sequence

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops import gemm
from fusedops.ops.checks import check


def checked_offsets(backend: Backend, offsets: Array, x: Array) -> Array:
    """A copy for the GEMMs to read. Offsets that decrease or leave x's rows raise, or on a GPU fail an assertion."""
    copy = backend.empty(x, offsets.shape, offsets.dtype)
    backend.kernels.check_offsets(offsets, copy, math.prod(x.shape[:-1]))
    return copy


def checked(backend: Backend, table: str, config: KernelConfig, x: Array, weight: Array, *rest: Array) -> Array:
    """The offsets to use. `rest` continues the op's table, from the offsets on."""
    check(backend, table, x, weight, *rest)
    if not isinstance(config, KernelConfig):
        raise TypeError(f"grouped_linear: config must be a KernelConfig, not {type(config).__name__}")
    return checked_offsets(backend, rest[0], x)


@for_any_array("grouped_linear", "x")
def forward(
    backend: Backend,
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    config: KernelConfig = DEFAULT,
) -> Array:
    offsets = checked(backend, "grouped_linear", config, x, weight, offsets, bias, None)
    return gemm.grouped(backend, backend.dense_rows(x), weight, offsets, bias, zero_rest=True, config=config)


@for_any_array("grouped_linear", "x")
def backward(
    backend: Backend,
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
    if backend.immutable and main_grad is not None:
        raise TypeError("grouped_linear: main_grad cannot be added to, as JAX arrays are immutable")
    offsets = checked(backend, "grouped_linear_backward", config, x, weight, offsets, None, main_grad, dy)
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
    """`backward` of operands that have been `checked`."""
    dy = backend.dense_rows(dy)
    dx = dweight = None
    if needed[0]:
        dx = gemm.grouped(backend, dy, weight.mT, offsets, zero_rest=True, config=config)
    if needed[1]:
        x = backend.dense_rows(x)
        if main_grad is None:
            dweight = gemm.weight_gradient(backend, dy, x, offsets, backend.empty_like(weight), config=config)
        elif backend.traced:  # Inductor misplaces a kernel's output that is a view into a larger input.
            main_grad += gemm.weight_gradient(backend, dy, x, offsets, backend.empty_like(main_grad), config=config)
        else:
            gemm.weight_gradient(backend, dy, x, offsets, main_grad, accumulate=True, config=config)
    return dx, dweight, gemm.bias_gradient(backend, dy, offsets) if needed[2] else None
