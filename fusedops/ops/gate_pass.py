"""An expert's gate as a pass of its own, between GEMMs that cannot compute it in their epilogues."""

import math

from fusedops.arrays import Array, Backend
from fusedops.ops.gemm import Gate


def _is_plain(gate: Gate) -> bool:
    """Whether the packed activation's kernels suffice. They are quicker, with no layouts or clamps to branch on."""
    return gate.layout == "halves" and gate.limit == math.inf and gate.up_offset == 0


def forward(backend: Backend, pre: Array, offsets: Array | None, gate: Gate) -> Array:
    """Rows past the last group hold anything."""
    rows, columns = pre.shape
    hidden = backend.empty(pre, (rows, columns if gate.layout == "ungated" else columns // 2))
    if _is_plain(gate):
        backend.kernels.packed_activation_forward(pre, hidden, gate.activation)
    else:
        backend.kernels.gate_pass_forward(pre, offsets, hidden, *gate)
    return hidden


def backward(backend: Backend, dhidden: Array, pre: Array, offsets: Array | None, gate: Gate) -> Array:
    dpre = backend.empty(pre, pre.shape)
    if _is_plain(gate):
        backend.kernels.packed_activation_backward(pre, dhidden, dpre, gate.activation)
    else:
        backend.kernels.gate_pass_backward(dhidden, pre, offsets, dpre, *gate)
    return dpre
