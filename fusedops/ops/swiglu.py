"""y = silu(gate) * up."""

from collections.abc import Sequence

from fusedops.arrays import Array
from fusedops.ops import gated_activation


def forward(gate: Array, up: Array) -> Array:
    if up is None:
        raise TypeError("swiglu: up must be an array, not None")
    return gated_activation.forward(gate, up, "silu")


def backward(
    dy: Array, gate: Array, up: Array, *, needed: Sequence[bool] = (True, True)
) -> tuple[Array | None, Array | None]:
    """(dgate, dup)."""
    if up is None:
        raise TypeError("swiglu: up must be an array, not None")
    return gated_activation.backward(dy, gate, up, "silu", needed=needed)
