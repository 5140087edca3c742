"""y = activation(gate) * up."""

from collections.abc import Sequence

from fusedops import _C
from fusedops.arrays import Array, Backend, for_any_array

ACTIVATIONS = tuple(_C.KERNELS["gated_activation_forward"][-1][-1].split())


@for_any_array("gated_activation", "gate")
def forward(backend: Backend, gate: Array, up: Array | None, activation: str) -> Array:
    y = backend.empty_like(gate)
    backend.kernels.gated_activation_forward(gate, up, y, activation)
    return y


@for_any_array("gated_activation", "gate")
def backward(
    backend: Backend,
    dy: Array,
    gate: Array,
    up: Array | None,
    activation: str,
    *,
    needed: Sequence[bool] = (True, True),
) -> tuple[Array | None, Array | None]:
    """(dgate, dup). They are the halves of one array when gate and up are."""
    needs_up = up is not None and needed[1]
    if needed[0] and needs_up and backend.are_halves(gate, up):
        half = gate.shape[-1]
        packed = backend.empty(gate, (*gate.shape[:-1], 2 * half))
        dgate, dup = packed[..., :half], packed[..., half:]
    else:
        dgate = backend.empty_like(gate) if needed[0] else None
        dup = backend.empty_like(gate) if needs_up else None
    backend.kernels.gated_activation_backward(gate, up, dy, dgate, dup, activation)
    return dgate, dup


@for_any_array("packed_gated_activation", "gate_up")
def forward_packed(backend: Backend, gate_up: Array, activation: str = "silu") -> Array:
    shape = gate_up.shape
    y = backend.empty(gate_up, (*shape[:-1], shape[-1] // 2 if shape else 0))
    backend.kernels.packed_activation_forward(gate_up, y, activation)
    return y


@for_any_array("packed_gated_activation", "gate_up")
def backward_packed(backend: Backend, dy: Array, gate_up: Array, activation: str = "silu") -> Array:
    dgate_up = backend.empty_like(gate_up)
    backend.kernels.packed_activation_backward(gate_up, dy, dgate_up, activation)
    return dgate_up
