"""y = (activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T.

It has two stages. Up makes `pre`, which is gate and up side by side, and their product `hidden`. Down projects that.
Backward makes `hidden` again from `pre`. In the stages, an `up_weight` of None says that `gate_weight` holds both.
"""

import math
from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import dense, gemm
from fusedops.ops.checks import check
from fusedops.ops.dense import as_matrix
from fusedops.ops.gated_activation import forward_packed as packed_activation

# From this many tokens, the Hopper kernel with the activation in its epilogue beats cuBLASLt and a separate pass.
EPILOGUE_TOKENS: float = 512


def uses_epilogue(
    backend: Backend, x: Array, weight: Array, up_weight: Array | None = None, down_weight: Array | None = None
) -> bool:
    """Whether the Hopper GEMM applies the activation. Otherwise cuBLASLt multiplies, and a separate pass does."""
    if not backend.on_gpu(x) or x.dtype == backend.float32 or math.prod(x.shape[:-1]) < EPILOGUE_TOKENS:
        return False
    first = (weight,) if up_weight is None else (weight, up_weight)
    return backend.suit_hopper(first) and (down_weight is None or backend.suit_hopper((down_weight,)))


def checked(backend: Backend, x: Array, weights: Sequence[Array], activation: str, *dy: Array) -> Sequence[Array]:
    """Takes (gate, up, down) or (gate_up, down), and returns the three weights that the stages take."""
    op = "gated_mlp" if len(weights) == 3 else "packed_gated_mlp"
    check(backend, op + "_backward" if dy else op, x, *weights, activation, *dy)
    return weights if len(weights) == 3 else (weights[0], None, weights[1])


def _parts(pre: Array, gate_weight: Array, up_weight: Array | None) -> list[tuple[Array, Array]]:
    """Each weight, with its columns of `pre`."""
    if up_weight is None:
        return [(gate_weight, pre)]
    half = gate_weight.shape[0]
    return [(gate_weight, pre[:, :half]), (up_weight, pre[:, half:])]


def forward_up(
    backend: Backend, x: Array, gate_weight: Array, up_weight: Array | None, activation: str, epilogue: bool
) -> tuple[Array, Array]:
    """(pre, hidden), as matrices."""
    x = backend.dense_rows(as_matrix(x))
    if epilogue:
        return gemm.gate_forward(backend, x, gate_weight, None, gemm.Gate(activation), up_weight=up_weight)
    pre = backend.empty(x, (x.shape[0], gate_weight.shape[0] * (1 if up_weight is None else 2)))
    room, tf32 = dense.scratch(backend, x, math.prod(pre.shape))
    for weight, part in _parts(pre, gate_weight, up_weight):
        backend.kernels.dense_gemm(x, weight, None, part, room, False, tf32)
    return pre, packed_activation.on(backend, pre, activation)


def backward_down(
    backend: Backend,
    dy: Array,
    pre: Array,
    down_weight: Array,
    activation: str,
    epilogue: bool,
    needed: Sequence[bool],
    dtype: Any = None,
) -> tuple[Array | None, Array | None]:
    """(dpre, ddown_weight). `dtype` is as for `dense.backward`."""
    dy = backend.dense_rows(as_matrix(dy))
    dpre = hidden = None
    if epilogue and needed[0]:
        gate = gemm.Gate(activation)
        dpre, hidden, _ = gemm.gate_backward(backend, dy, down_weight, None, pre, gate, (needed[1], False))
    elif needed[1]:
        hidden = packed_activation.on(backend, pre, activation)
    shape = pre.shape[0], down_weight.shape[1]
    room, tf32 = dense.scratch(backend, dy, max(math.prod(shape), math.prod(down_weight.shape)))
    if (ddown := backend.empty_like(down_weight, dtype=dtype) if needed[1] else None) is not None:
        backend.kernels.dense_gradients(dy, hidden, down_weight, None, ddown, room, False, tf32)
    if needed[0] and dpre is None:
        del hidden  # Its gradient can take its memory.
        dhidden, dpre = backend.empty(pre, shape), backend.empty_like(pre)
        backend.kernels.dense_gradients(dy, None, down_weight, dhidden, None, room, False, tf32)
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
    dtype: Any = None,
) -> tuple[Array | None, ...]:
    """(dx, dgate_weight, dup_weight). Only the weights' gradients need x. `dtype` is as for `dense.backward`."""
    dx = backend.empty(dpre, x_shape) if needed[0] else None
    x, rows = None if x is None else backend.dense_rows(as_matrix(x)), None if dx is None else as_matrix(dx)
    room, tf32 = dense.scratch(backend, dpre, max(math.prod(x_shape), math.prod(gate_weight.shape)))
    dweights: list[Array | None] = [None, None]
    for index, (weight, dpart) in enumerate(_parts(dpre, gate_weight, up_weight)):
        dweights[index] = backend.empty_like(weight, dtype=dtype) if needed[1 + index] else None
        backend.kernels.dense_gradients(dpart, x, weight, rows, dweights[index], room, index > 0, tf32)
    return dx, *dweights


def _forward(backend: Backend, x: Array, weights: Sequence[Array], activation: str) -> Array:
    gate_weight, up_weight, down_weight = checked(backend, x, weights, activation)
    epilogue = uses_epilogue(backend, x, gate_weight, up_weight, down_weight)
    hidden = forward_up(backend, x, gate_weight, up_weight, activation, epilogue)[1]
    y = backend.empty(x, (*x.shape[:-1], down_weight.shape[0]))
    dense.gemm(backend, hidden, down_weight, as_matrix(y))
    return y


def _backward(
    backend: Backend, dy: Array, x: Array, weights: Sequence[Array], activation: str, needed: Sequence[bool]
) -> tuple[Array | None, ...]:
    gate_weight, up_weight, down_weight = checked(backend, x, weights, activation, dy)
    if not any(needed):
        return None, None, None, None
    epilogue = uses_epilogue(backend, x, gate_weight, up_weight, down_weight)
    pre = forward_up(backend, x, gate_weight, up_weight, activation, epilogue)[0]
    dpre, ddown = backward_down(backend, dy, pre, down_weight, activation, epilogue, (any(needed[:3]), needed[3]))
    del pre
    if dpre is None:
        return None, None, None, ddown
    return *backward_up(backend, dpre, x, x.shape, gate_weight, up_weight, needed), ddown


@for_any_array("gated_mlp", "x")
def forward(
    backend: Backend, x: Array, gate_weight: Array, up_weight: Array, down_weight: Array, *, activation: str = "silu"
) -> Array:
    return _forward(backend, x, (gate_weight, up_weight, down_weight), activation)


@for_any_array("gated_mlp", "x")
def backward(
    backend: Backend,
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
    return _backward(backend, dy, x, (gate_weight, up_weight, down_weight), activation, needed)


@for_any_array("packed_gated_mlp", "x")
def forward_packed(
    backend: Backend, x: Array, gate_up_weight: Array, down_weight: Array, *, activation: str = "silu"
) -> Array:
    return _forward(backend, x, (gate_up_weight, down_weight), activation)


@for_any_array("packed_gated_mlp", "x")
def backward_packed(
    backend: Backend,
    dy: Array,
    x: Array,
    gate_up_weight: Array,
    down_weight: Array,
    *,
    activation: str = "silu",
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dgate_up_weight, ddown_weight)."""
    needed = needed[0], needed[1], False, needed[2]
    dx, dgate_up, _, ddown = _backward(backend, dy, x, (gate_up_weight, down_weight), activation, needed)
    return dx, dgate_up, ddown
