"""y = (activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T.

It has two stages. Up makes `pre`, which is gate and up side by side, and their product `hidden`. Down projects that.
Backward makes `hidden` again from `pre`. In the stages, an `up_weight` of None says that `gate_weight` holds both.
"""

import math
from collections.abc import Sequence

from fusedops.arrays import Array, Backend, backend_of, on_jax
from fusedops.ops import dense, gemm
from fusedops.ops.dense import as_matrix
from fusedops.ops.gated_activation import ACTIVATIONS
from fusedops.ops.operands import FLOATS, require_dtype, require_like, require_rank

# From this many tokens, the Hopper kernel with the activation in its epilogue beats cuBLASLt and a separate pass.
EPILOGUE_TOKENS: float = 512


def uses_epilogue(backend: Backend, x: Array, gate_weight: Array, up_weight: Array | None, down_weight: Array) -> bool:
    """The one rule. Otherwise the products are cuBLASLt's, and the activation is a pass of its own."""
    if not backend.on_gpu(x) or x.dtype == backend.float32 or math.prod(x.shape[:-1]) < EPILOGUE_TOKENS:
        return False
    first = (gate_weight,) if up_weight is None else (gate_weight, up_weight)
    return backend.suit_hopper(first) and backend.suit_hopper((down_weight,))


def check(x: Array, gate_weight: Array, up_weight: Array | None, down_weight: Array, activation: str) -> Backend:
    op = "packed_gated_mlp" if up_weight is None else "gated_mlp"
    first = "packed_gated_mlp: gate_up_weight" if up_weight is None else "gated_mlp: gate_weight"
    backend = backend_of(x, f"{op}: x")
    if not x.ndim:
        raise ValueError(f"{op}: x has shape [] but must be [..., inputs]")
    require_dtype(f"{op}: x", x, FLOATS)
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"{op}: activation is {activation!r} but must be one of: {' '.join(ACTIVATIONS)}")
    require_rank(first, gate_weight, 2, "outputs, inputs")
    require_rank(f"{op}: down_weight", down_weight, 2, "outputs, intermediate")
    dtype, inner = x.dtype, gate_weight.shape[0]
    shape = inner, x.shape[-1]
    require_like(first, gate_weight, shape, dtype, x, "x")
    if up_weight is not None:
        require_like("gated_mlp: up_weight", up_weight, shape, dtype, x, "x")
    elif inner % 2:
        raise ValueError(f"{first} has {inner} rows, which is not even")
    else:
        inner //= 2
    require_like(f"{op}: down_weight", down_weight, (down_weight.shape[0], inner), dtype, x, "x")
    return backend


def require_up_weight(up_weight: Array) -> None:
    if up_weight is None:
        raise TypeError("gated_mlp: up_weight must be an array, not None")


def _parts(pre: Array, gate_weight: Array, up_weight: Array | None) -> list[tuple[Array, Array]]:
    """Each weight, with its columns of `pre`."""
    if up_weight is None:
        return [(gate_weight, pre)]
    half = gate_weight.shape[0]
    return [(gate_weight, pre[:, :half]), (up_weight, pre[:, half:])]


def _activate(backend: Backend, pre: Array, activation: str) -> Array:
    rows, columns = pre.shape
    hidden = backend.empty(pre, (rows, columns // 2))
    backend.kernels.packed_activation_forward(pre, hidden, activation)
    return hidden


def forward_up(
    backend: Backend, x: Array, gate_weight: Array, up_weight: Array | None, activation: str, epilogue: bool
) -> tuple[Array, Array]:
    """(pre, hidden), as matrices."""
    x = backend.dense_rows(as_matrix(x))
    if epilogue:
        return gemm.gate_forward(backend, x, gate_weight, None, gemm.Gate(activation), up_weight=up_weight)
    pre = backend.empty(x, (x.shape[0], gate_weight.shape[0] * (1 if up_weight is None else 2)))
    for weight, part in _parts(pre, gate_weight, up_weight):
        dense.product(backend, x, weight, part)
    return pre, _activate(backend, pre, activation)


def forward_down(backend: Backend, hidden: Array, down_weight: Array, y: Array) -> Array:
    dense.product(backend, hidden, down_weight, as_matrix(y))
    return y


def backward_down(
    backend: Backend, dy: Array, pre: Array, down_weight: Array, activation: str, epilogue: bool, needed: Sequence[bool]
) -> tuple[Array | None, Array | None]:
    """(dpre, ddown_weight)."""
    dy = backend.dense_rows(as_matrix(dy))
    dpre = ddown = None
    if epilogue and needed[0]:
        gate = gemm.Gate(activation)
        dpre, hidden, _ = gemm.gate_backward(backend, dy, down_weight, None, pre, gate, needs_hidden=needed[1])
        return dpre, dense.weight_gradient(backend, dy, hidden, down_weight) if needed[1] else None
    if needed[1]:
        ddown = dense.weight_gradient(backend, dy, _activate(backend, pre, activation), down_weight)
    if needed[0]:
        dhidden = dense.product(backend, dy, down_weight.T, backend.empty(pre, (pre.shape[0], down_weight.shape[1])))
        dpre = backend.empty_like(pre)
        backend.kernels.packed_activation_backward(pre, dhidden, dpre, activation)
    return dpre, ddown


def backward_up(
    backend: Backend,
    dpre: Array,
    x: Array | None,
    x_shape: Sequence[int],
    gate_weight: Array,
    up_weight: Array | None,
    needed: Sequence[bool],
) -> tuple[Array | None, ...]:
    """(dx, dgate_weight, dup_weight). Only the weights' gradients need x."""
    parts = _parts(dpre, gate_weight, up_weight)
    gradients: list[Array | None] = [None, None, None]
    if needed[0]:
        gradients[0] = backend.empty(dpre, x_shape)
        dx = as_matrix(gradients[0])
        for index, (weight, dpart) in enumerate(parts):
            dense.product(backend, dpart, weight.T, dx, accumulate=index > 0)
    if needed[1] or needed[2]:
        x = backend.dense_rows(as_matrix(x))
        for index, (weight, dpart) in enumerate(parts, 1):
            if needed[index]:
                gradients[index] = dense.weight_gradient(backend, dpart, x, weight)
    return tuple(gradients)


def run(x: Array, gate_weight: Array, up_weight: Array | None, down_weight: Array, activation: str) -> Array:
    """Both stages of forward, for either form of the weights."""
    backend = check(x, gate_weight, up_weight, down_weight, activation)
    epilogue = uses_epilogue(backend, x, gate_weight, up_weight, down_weight)
    hidden = forward_up(backend, x, gate_weight, up_weight, activation, epilogue)[1]
    return forward_down(backend, hidden, down_weight, backend.empty(x, (*x.shape[:-1], down_weight.shape[0])))


def _backward(
    dy: Array,
    x: Array,
    gate_weight: Array,
    up_weight: Array | None,
    down_weight: Array,
    activation: str,
    needed: Sequence[bool],
) -> tuple[Array | None, ...]:
    backend = check(x, gate_weight, up_weight, down_weight, activation)
    name = "packed_gated_mlp: dy" if up_weight is None else "gated_mlp: dy"
    require_like(name, dy, (*x.shape[:-1], down_weight.shape[0]), x.dtype, x, "x")
    if not any(needed):
        return None, None, None, None
    epilogue = uses_epilogue(backend, x, gate_weight, up_weight, down_weight)
    pre = forward_up(backend, x, gate_weight, up_weight, activation, epilogue)[0]
    dpre, ddown = backward_down(backend, dy, pre, down_weight, activation, epilogue, (any(needed[:3]), needed[3]))
    del pre
    if dpre is None:
        return None, None, None, ddown
    return *backward_up(backend, dpre, x, x.shape, gate_weight, up_weight, needed), ddown


def forward(x: Array, gate_weight: Array, up_weight: Array, down_weight: Array, *, activation: str = "silu") -> Array:
    if backend_of(x, "gated_mlp: x").is_jax:
        return on_jax(forward, locals())
    require_up_weight(up_weight)
    return run(x, gate_weight, up_weight, down_weight, activation)


def backward(
    dy: Array,
    x: Array,
    gate_weight: Array,
    up_weight: Array,
    down_weight: Array,
    *,
    activation: str = "silu",
    needed: Sequence[bool] = (True, True, True, True),
) -> tuple[Array | None, ...]:
    """(dx, dgate_weight, dup_weight, ddown_weight). It computes gate and up again, which autograd would have saved."""
    if backend_of(x, "gated_mlp: x").is_jax:
        return on_jax(backward, locals())
    require_up_weight(up_weight)
    return _backward(dy, x, gate_weight, up_weight, down_weight, activation, needed)


def forward_packed(x: Array, gate_up_weight: Array, down_weight: Array, *, activation: str = "silu") -> Array:
    if backend_of(x, "packed_gated_mlp: x").is_jax:
        return on_jax(forward_packed, locals())
    return run(x, gate_up_weight, None, down_weight, activation)


def backward_packed(
    dy: Array,
    x: Array,
    gate_up_weight: Array,
    down_weight: Array,
    *,
    activation: str = "silu",
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dgate_up_weight, ddown_weight)."""
    if backend_of(x, "packed_gated_mlp: x").is_jax:
        return on_jax(backward_packed, locals())
    needed = needed[0], needed[1], False, needed[2]
    dx, dgate_up, _, ddown = _backward(dy, x, gate_up_weight, None, down_weight, activation, needed)
    return dx, dgate_up, ddown
