"""The experts of moe_experts.py with frozen weights, which may have four bits, and adapters on the routed tokens.

A `Layer`'s arrays have the experts as their first dimension: a is [experts, rank, inputs], b [experts, outputs, rank].
With `transposed`, the weights alone are [experts, inputs, outputs].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops.arrays import Array, Backend
from fusedops.arrays.backend import ALL
from fusedops.ops import gemm, moe_experts
from fusedops.ops.four_bit import decoded
from fusedops.ops.gemm import NO_UPDATE, Update
from fusedops.ops.lora import Layer, layout_of
from fusedops.ops.moe_experts import Plan
from fusedops.ops.routing import Routing, gather_rows, weight_gradient


class Experts(NamedTuple):
    up: Layer
    down: Layer
    transposed: bool
    plan: Plan


class Factors(NamedTuple):
    """A layer's adapters side by side, rounded, or Nones. b is scaled, and `low` is a @ x for each row."""

    a: Any = None
    b: Any = None
    low: Any = None


def _weight(backend: Backend, layer: Layer, transposed: bool) -> Array:
    weight = decoded(backend, layer.weight)
    return weight.mT if transposed else weight


def _factors(
    backend: Backend, x: Array, gather: Array | None, layer: Layer, transposed: bool, routing: Routing
) -> Factors:
    if not layer.adapters:
        return Factors()
    layout, (count, outputs, _) = layout_of([layer]), layer.adapters[0].b.shape
    shapes = (layout.columns[0].stop, x.shape[1]), (outputs, layout.columns[0].stop)
    # The Hopper kernel needs them to lie as the weight does.
    a, b = (backend.empty(x, (count, n, m)).mT if transposed else backend.empty(x, (count, m, n)) for m, n in shapes)
    window, calls = backend.window, []
    for adapter, _, rank, columns, scale in layout.parts:
        calls.append((window(adapter.a, ALL, ALL, True), window(a, columns, ALL, True), rank, 1.0, False))
        calls.append((adapter.b, window(b, ALL, columns, False), rank, scale, False))
    backend.launch_each("lora_slots", calls)
    return Factors(a, b, gemm.grouped(backend, x, a, routing.offsets, gather=gather))


def up_forward(backend: Backend, x: Array, experts: Experts, routing: Routing) -> tuple[Array, Array, Factors, Factors]:
    """(pre-activations, hidden, up's factors, down's)."""
    up, down, transposed, plan = experts
    weight = _weight(backend, up, transposed)
    inputs, gather = moe_experts.expert_inputs(backend, x, weight, None, routing, plan)
    factors = _factors(backend, inputs, gather, up, transposed, routing)
    pre, hidden = gemm.gate_forward(
        backend,
        inputs,
        weight,
        routing.offsets,
        plan.gate,
        bias=up.bias,
        gather=gather,
        update=(factors.low, factors.b),
    )
    return pre, hidden, factors, _factors(backend, hidden, None, down, transposed, routing)


def down_forward(
    backend: Backend, hidden: Array, experts: Experts, factors: Factors, addend: Any, routing: Routing, out: Array
) -> None:
    weight, update = _weight(backend, experts.down, experts.transposed), (factors.low, factors.b)
    moe_experts.down_forward(backend, hidden, weight, experts.down.bias, addend, routing, experts.plan, out, update)


def _low_gradient(backend: Backend, dy: Array, gather: Array | None, factors: Factors, routing: Routing) -> Update:
    if factors.a is None:
        return NO_UPDATE
    return gemm.grouped(backend, dy, factors.b.mT, routing.offsets, gather=gather), backend.window(
        factors.a, ALL, ALL, True
    )


def _factor_gradients(
    backend: Backend, layer: Layer, factor: int, rows: tuple[Array, Any], low: Array, routing: Routing
) -> list[Array]:
    """For each adapter, the gradient of a (`factor` 0) or b (1): the sum over rows of a long side times a short one."""
    (matrix, gather), gradients = rows, []
    terms = backend.empty(matrix, (routing.offsets.shape[0], matrix.shape[1], low.shape[1]), backend.float32)
    gemm.weight_gradient(backend, matrix, low, routing.offsets, terms, dy_gather=gather)
    for adapter, _, rank, columns, scale in layout_of([layer]).parts:
        gradients.append(gradient := backend.empty_like(adapter[factor]))
        own = backend.window(terms, ALL, columns, False), backend.window(gradient, ALL, ALL, not factor)
        backend.kernels.lora_slots(*own, rank, scale if factor else 1.0, False)
    return gradients


def backward(
    backend: Backend,
    dout: Array,
    x: Array,
    weights: Array,
    pre: Array,
    experts: Experts,
    factors: Sequence[Factors],
    routing: Routing,
    needed: Sequence[bool],
) -> tuple[Array | None, ...]:
    """(dx, dweights, then the gradients of up's a, up's b, down's a and down's b, one for each adapter).

    `needed` is for dx, dweights, up's adapters and down's. Only up's adapters and weights that scale it read x.
    """
    (up, down, transposed, plan), (needs_dx, needs_dweights, trains_up, trains_down) = experts, needed
    scales, tokens = None if plan.scales_input else routing.scales, routing.token_of_row
    needs_dscales, dweights = needs_dweights and not plan.scales_input, None
    up_gradients, down_gradients = [None] * 2 * len(up.adapters), [None] * 2 * len(down.adapters)

    weight = _weight(backend, down, transposed)
    dy, gather = moe_experts.output_gradient(backend, dout, weight, routing, plan)
    update, wanted = _low_gradient(backend, dy, gather, factors[1], routing), (trains_down, needs_dscales)
    dpre, hidden, dscales = gemm.gate_backward(
        backend, dy, weight, routing.offsets, pre, plan.gate, wanted, gather=gather, scales=scales, update=update
    )
    if needs_dscales:
        through_bias = () if down.bias is None else (dout, down.bias, routing.offsets)
        dweights = weight_gradient(backend, weights, routing.row_of_slot, dscales, *through_bias)
    if trains_down:
        low = factors[1].low if scales is None else gather_rows(backend, factors[1].low, None, scales)
        down_gradients = _factor_gradients(backend, down, 0, (hidden, None), update[0], routing)
        down_gradients += _factor_gradients(backend, down, 1, (dy, gather), low, routing)
    del weight, dy, hidden, dscales

    update = _low_gradient(backend, dpre, None, factors[0], routing)
    if trains_up:
        rows = (gather_rows(backend, x, tokens, routing.scales, pre.dtype), None) if plan.scales_input else (x, tokens)
        up_gradients = _factor_gradients(backend, up, 0, rows, update[0], routing)
        up_gradients += _factor_gradients(backend, up, 1, (dpre, None), factors[0].low, routing)
    dx, through_input = None, needs_dweights and plan.scales_input
    if needs_dx or through_input:
        weight, wanted_up = _weight(backend, up, transposed), (needs_dx, False, False, through_input)
        dx, _, _, found = moe_experts.up_backward(backend, dpre, x, weight, weights, routing, plan, wanted_up, update)
        dweights = found if through_input else dweights
    return dx, dweights, *up_gradients, *down_gradients
