"""A depthwise causal convolution over [sequences, positions, channels]. See csrc/ops/causal_conv1d.h."""

from collections.abc import Sequence
from typing import Any

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.checks import check
from fusedops.ops.norm_gradients import gradient_for

# Backward cuts the tokens into runs. So many runs x channels fill an H100, and more only add partial sums.
_MOST_COLUMNS = 1 << 18
_SHORTEST_RUN = 32


def checked(
    backend: Backend, x: Array, weight: Array, bias: Array | None, cu_seqlens: Array | None, activation: str | None
) -> tuple[Any, ...]:
    """The inputs as the kernels take them."""
    if activation not in (None, "silu"):
        raise ValueError(f"causal_conv1d: activation is {activation!r} but must be None or 'silu'")
    inputs = x, weight, bias, cu_seqlens, activation or "identity"
    check(backend, "causal_conv1d", *inputs)
    return inputs


@for_any_array("causal_conv1d", "x")
def forward(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
) -> Array:
    inputs = checked(backend, x, weight, bias, cu_seqlens, activation)
    y = backend.empty(x, x.shape)
    backend.kernels.causal_conv1d_forward(*inputs, y)
    return y


@for_any_array("causal_conv1d", "x")
def backward(
    backend: Backend,
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
    needed: Sequence[bool] = (True, True, True),
) -> tuple[Array | None, Array | None, Array | None]:
    """(dx, dweight, dbias)."""
    inputs = checked(backend, x, weight, bias, cu_seqlens, activation)
    dx = backend.empty(x, x.shape) if needed[0] else None
    dweight = gradient_for(backend, x, weight, "causal_conv1d: weight") if needed[1] else None
    dbias = gradient_for(backend, x, bias, "causal_conv1d: bias") if needed[2] and bias is not None else None
    partials = None
    if dweight is not None or dbias is not None:
        sequences, positions, channels = x.shape
        runs = 1 + min(sequences * positions // _SHORTEST_RUN, (_MOST_COLUMNS - 1) // max(channels, 1))
        partials = backend.empty(x, (runs, weight.shape[1] + 1, channels), backend.float32)
    backend.kernels.causal_conv1d_backward(*inputs, dy, dx, dweight, dbias, partials)
    return dx, dweight, dbias
