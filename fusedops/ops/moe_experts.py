"""out[t] = the sum over token t's slots of weight * down[e] @ gate(gate_up[e] @ x[t]), where e is the slot's expert.

Each pass has two halves, up and down, which meet at the pre-activations.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops import gemm
from fusedops.ops.checks import check
from fusedops.ops.gemm import NO_UPDATE, Gate, Update
from fusedops.ops.routing import Routing, combine, gather_rows, route, weight_gradient

# (outputs, rows). From this size, a separate pass gathers a GEMM's rows: it costs little beside the GEMM, which can
# then load them by TMA. A smaller GEMM gathers them itself.
SEPARATE_GATHER_FROM = (4096, 4096)

Gradients = tuple[Array | None, ...]


class Plan(NamedTuple):
    """All that a call needs besides its arrays."""

    gate: Gate
    forward: KernelConfig
    dx: KernelConfig
    dw: KernelConfig
    scales_input: bool = False  # As in Llama 4, where the routing weights scale an expert's input, not its output.
    scales_first: bool = False  # The tokens are scaled before routing, and the GEMM gathers them. Top 1 only.
    separate_dout: bool = False  # Backward gathers its incoming gradient in a pass of its own at any size.
    autotune: bool = False


def default_plan(gate: Gate) -> Plan:
    """Dynamo cannot trace a KernelConfig that is a field's default."""
    return Plan(gate, DEFAULT, DEFAULT, DEFAULT)


def _gathers_separately(outputs: int, routing: Routing) -> bool:
    return outputs >= SEPARATE_GATHER_FROM[0] and routing.token_of_row.shape[0] >= SEPARATE_GATHER_FROM[1]


def expert_inputs(
    backend: Backend, x: Array, gate_up: Array, weights: Array | None, routing: Routing, plan: Plan
) -> tuple[Array, Array | None]:
    """A matrix, and the index by which a GEMM still has to gather its rows."""
    if plan.scales_first and weights is not None:
        return gather_rows(backend, x, None, weights[:, 0], gate_up.dtype), routing.token_of_row
    if plan.scales_input:
        return gather_rows(backend, x, routing.token_of_row, routing.scales, gate_up.dtype), None
    if _gathers_separately(gate_up.shape[1], routing):
        return gather_rows(backend, x, routing.token_of_row), None
    return x, routing.token_of_row


def up_forward(
    backend: Backend, x: Array, gate_up: Array, bias: Array | None, weights: Array | None, routing: Routing, plan: Plan
) -> tuple[Array, Array]:
    """(pre-activations, hidden), a row for each slot. `weights` are the routing weights, if they scale the input."""
    inputs, gather = expert_inputs(backend, x, gate_up, weights, routing, plan)
    return gemm.gate_forward(
        backend, inputs, gate_up, routing.offsets, plan.gate, bias=bias, gather=gather, config=plan.forward
    )


def down_forward(
    backend: Backend,
    hidden: Array,
    down: Array,
    bias: Array | None,
    addend: Array | None,
    routing: Routing,
    plan: Plan,
    out: Array,
    update: Update = NO_UPDATE,
) -> Array:
    """Fills `out`. If the routing has each row's slot, the GEMM puts its rows back in the slots' order itself."""
    scatter = routing.slot_of_row
    y = gemm.grouped(backend, hidden, down, routing.offsets, bias, scatter=scatter, update=update, config=plan.forward)
    scales = None if plan.scales_input else routing.scales
    return combine(backend, y, routing.row_of_slot, scales, out, addend=addend, scattered=scatter is not None)


def output_gradient(
    backend: Backend, dout: Array, down: Array, routing: Routing, plan: Plan
) -> tuple[Array, Array | None]:
    """As `expert_inputs`, for the incoming gradient."""
    if plan.separate_dout or _gathers_separately(down.shape[2], routing):
        return gather_rows(backend, dout, routing.token_of_row), None
    return dout, routing.token_of_row


def down_backward(
    backend: Backend,
    dout: Array,
    activations: Array,
    down: Array,
    bias: Array | None,
    weights: Array | None,
    routing: Routing,
    plan: Plan,
    needed: Sequence[bool],
) -> Gradients:
    """(dpre, ddown, dbias, dweights). `activations` is `pre` if the first or last is needed, and else `hidden`."""
    needs_dpre, needs_ddown, needs_dbias, needs_dweights = needed
    offsets, scales = routing.offsets, None if plan.scales_input else routing.scales
    dy, gather = dout, routing.token_of_row
    dpre = ddown = dweights = None
    dbias = gemm.bias_gradient(backend, dout, offsets, gather, scales) if needs_dbias else None
    if needs_dpre or needs_dweights:
        dy, gather = output_gradient(backend, dout, down, routing, plan)
        wanted = needs_ddown, needs_dweights
        dpre, hidden, dscales = gemm.gate_backward(
            backend, dy, down, offsets, activations, plan.gate, wanted, gather=gather, scales=scales, config=plan.dx
        )
        if needs_dweights:
            through_bias = () if bias is None else (dout, bias, offsets)
            dweights = weight_gradient(backend, weights, routing.row_of_slot, dscales, *through_bias)
        del dscales
        if not needs_dpre:
            dpre = None
    elif needs_ddown:
        dy, gather, hidden = gather_rows(backend, dout, gather, scales), None, activations
    if needs_ddown:
        ddown = backend.empty_like(down)
        gemm.weight_gradient(backend, dy, hidden, offsets, ddown, dy_gather=gather, config=plan.dw)
    return dpre, ddown, dbias, dweights


def up_backward(
    backend: Backend,
    dpre: Array,
    x: Array,
    gate_up: Array,
    weights: Array | None,
    routing: Routing,
    plan: Plan,
    needed: Sequence[bool],
    update: Update = NO_UPDATE,
) -> Gradients:
    """(dx, dgate_up, dbias, dweights)."""
    needs_dx, needs_dgate_up, needs_dbias, needs_dweights = needed
    dx = dgate_up = dweights = None
    if needs_dx or needs_dweights:
        dinputs = gemm.grouped(backend, dpre, gate_up.mT, routing.offsets, update=update, config=plan.dx)
        if needs_dweights:
            dweights = weight_gradient(backend, weights, routing.row_of_slot, None, x, dinputs)
        if needs_dx:
            scales = routing.scales if plan.scales_input else None
            dx = combine(backend, dinputs, routing.row_of_slot, scales, backend.empty(x, x.shape))
        del dinputs  # before the weight's gradient is allocated
    if needs_dgate_up:
        inputs, gather = expert_inputs(backend, x, gate_up, weights, routing, plan)
        dgate_up = backend.empty_like(gate_up)
        gemm.weight_gradient(backend, dpre, inputs, routing.offsets, dgate_up, x_gather=gather, config=plan.dw)
    dbias = gemm.bias_gradient(backend, dpre, routing.offsets) if needs_dbias else None
    return dx, dgate_up, dbias, dweights


@for_any_array("moe_experts", "x")
def forward(
    backend: Backend,
    x: Array,
    gate_up: Array,
    down: Array,
    top_k_index: Array,
    top_k_weights: Array,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
    layout: str = "halves",
    limit: float = math.inf,
    up_offset: float = 0.0,
) -> Array:
    gate = Gate(activation, layout, limit, up_offset)
    check(backend, "moe_experts", x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias, *gate)
    routing, plan = route(backend, top_k_index, top_k_weights, gate_up.shape[0]), default_plan(gate)
    hidden = up_forward(backend, x, gate_up, gate_up_bias, None, routing, plan)[1]
    return down_forward(backend, hidden, down, down_bias, None, routing, plan, backend.empty(x, x.shape))


@for_any_array("moe_experts", "x")
def backward(
    backend: Backend,
    dout: Array,
    x: Array,
    gate_up: Array,
    down: Array,
    top_k_index: Array,
    top_k_weights: Array,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
    layout: str = "halves",
    limit: float = math.inf,
    up_offset: float = 0.0,
    needed: Sequence[bool] = (True,) * 6,
) -> Gradients:
    """(dx, dgate_up, ddown, dtop_k_weights, dgate_up_bias, ddown_bias). It computes the pre-activations again."""
    biases, gate = (gate_up_bias, down_bias), Gate(activation, layout, limit, up_offset)
    check(backend, "moe_experts_backward", x, gate_up, down, top_k_index, top_k_weights, *biases, *gate, dout)
    routing, plan = route(backend, top_k_index, top_k_weights, gate_up.shape[0]), default_plan(gate)
    up_needed = (needed[0], needed[1], needed[4] and gate_up_bias is not None, False)
    down_needed = (any(up_needed), needed[2], needed[5] and down_bias is not None, needed[3])
    activations = up_forward(backend, x, gate_up, gate_up_bias, None, routing, plan)[not (any(up_needed) or needed[3])]
    dpre, ddown, ddown_bias, dweights = down_backward(
        backend, dout, activations, down, down_bias, top_k_weights, routing, plan, down_needed
    )
    del activations
    dx, dgate_up, dbias, _ = up_backward(backend, dpre, x, gate_up, None, routing, plan, up_needed)
    return dx, dgate_up, ddown, dweights, dbias, ddown_bias
