"""y = activation(gate) * up."""

from collections.abc import Sequence

from fusedops import _C
from fusedops.arrays import Array, backend_of, on_jax

ACTIVATIONS = tuple(_C.KERNELS["gated_activation_forward"][-1][-1].split())


def forward(gate: Array, up: Array | None, activation: str) -> Array:
    backend = backend_of(gate, "gated_activation: gate")
    if backend.is_jax:
        return on_jax(forward, locals())
    y = backend.empty_like(gate)
    backend.kernels.gated_activation_forward(gate, up, y, activation)
    return y


def backward(
    dy: Array, gate: Array, up: Array | None, activation: str, *, needed: Sequence[bool] = (True, True)
) -> tuple[Array | None, Array | None]:
    """(dgate, dup). They are the halves of one array when gate and up are."""
    backend = backend_of(gate, "gated_activation: gate")
    if backend.is_jax:
        return on_jax(backward, locals())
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


def forward_packed(gate_up: Array, activation: str = "silu") -> Array:
    backend = backend_of(gate_up, "packed_gated_activation: gate_up")
    if backend.is_jax:
        return on_jax(forward_packed, locals())
    shape = gate_up.shape
    y = backend.empty(gate_up, (*shape[:-1], shape[-1] // 2 if shape else 0))
    backend.kernels.packed_activation_forward(gate_up, y, activation)
    return y


def backward_packed(dy: Array, gate_up: Array, activation: str = "silu") -> Array:
    backend = backend_of(gate_up, "packed_gated_activation: gate_up")
    if backend.is_jax:
        return on_jax(backward_packed, locals())
    dgate_up = backend.empty_like(gate_up)
    backend.kernels.packed_activation_backward(gate_up, dy, dgate_up, activation)
    return dgate_up
