"""y[rows of group g] = x[rows of group g] @ weight[g].T + bias[g]."""

import math
from collections.abc import Sequence

from fusedops._C import MAX_GROUPS
from fusedops.arrays import Array, Backend, backend_of, for_any_array
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops import gemm
from fusedops.ops.operands import INTEGERS, require_dtype, require_like, require_rank


def checked_offsets(backend: Backend, op: str, offsets: Array, x: Array) -> Array:
    """A copy for the GEMMs to read. Offsets that decrease or leave x's rows raise, or on a GPU fail an assertion."""
    require_rank(f"{op}: offsets", offsets, 1, "groups")
    require_dtype(f"{op}: offsets", offsets, INTEGERS)
    require_like(f"{op}: offsets", offsets, offsets.shape, None, x, "x")
    if not backend.traced and offsets.shape[0] > MAX_GROUPS:
        raise ValueError(f"{op}: offsets has {offsets.shape[0]} groups but may have at most {MAX_GROUPS}")
    copy = backend.empty(x, offsets.shape, offsets.dtype)
    backend.kernels.check_offsets(offsets, copy, math.prod(x.shape[:-1]))
    return copy


def checked(backend: Backend, x: Array, weight: Array, offsets: Array, config: KernelConfig) -> Array:
    """Checks what is needed to size the results, and returns the offsets to use. The kernels check the rest."""
    require_rank("grouped_linear: x", x, 2, "rows, inputs")
    require_rank("grouped_linear: weight", weight, 3, "groups, outputs, inputs")
    if not isinstance(config, KernelConfig):
        raise TypeError(f"grouped_linear: config must be a KernelConfig, not {type(config).__name__}")
    return checked_offsets(backend, "grouped_linear", offsets, x)


def check_main_grad(main_grad: Array, weight: Array) -> None:
    backend = backend_of(weight, "grouped_linear: weight")
    require_like("grouped_linear: main_grad", main_grad, tuple(weight.shape), backend.float32, weight, "weight")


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
    return product(backend, x, weight, checked(backend, x, weight, offsets, config), bias, config)


def product(
    backend: Backend, x: Array, weight: Array, offsets: Array, bias: Array | None, config: KernelConfig
) -> Array:
    """`forward` of operands that have been `checked`."""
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
    offsets = checked(backend, x, weight, offsets, config)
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
    """`backward` of operands that have been `checked`."""
    dy = backend.dense_rows(dy)
    dx = dweight = dbias = None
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
    if needed[2]:
        dbias = backend.empty(x, weight.shape[:2])
        backend.kernels.grouped_bias_gradient(dy, offsets, None, None, dbias)
    return dx, dweight, dbias
