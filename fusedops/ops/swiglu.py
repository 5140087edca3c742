"""y = silu(gate) * up."""

from collections.abc import Sequence

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import gated_activation


@for_any_array("swiglu", "gate")
def forward(backend: Backend, gate: Array, up: Array) -> Array:
    if up is None:
        raise TypeError("swiglu: up must be an array, not None")
    return gated_activation.forward.on(backend, gate, up, "silu")


@for_any_array("swiglu", "gate")
def backward(
    backend: Backend, dy: Array, gate: Array, up: Array, *, needed: Sequence[bool] = (True, True)
) -> tuple[Array | None, Array | None]:
    """(dgate, dup)."""
    if up is None:
        raise TypeError("swiglu: up must be an array, not None")
    return gated_activation.backward.on(backend, dy, gate, up, "silu", needed=needed)
