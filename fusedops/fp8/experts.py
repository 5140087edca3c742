"""MoE experts with all six GEMMs in FP8, as two autograd nodes that meet at the pre-activations.

The values are those of an FP8 linear layer for each expert's weight. Each operand is cast once, for both its layouts,
and backward keeps the transposed codes in place of the tokens, the hidden values and the weights.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, snapshot
from fusedops.fp8.call import Call, Kept, Operand
from fusedops.fp8.recipe import Recipe, recipe_or_default
from fusedops.fp8.scaling import Scaling
from fusedops.ops import gate_pass
from fusedops.ops.checks import check
from fusedops.ops.gemm import Gate, bias_gradient
from fusedops.ops.routing import Routing, combine, gather_rows, route, weight_gradient

_SWIGLU = Gate()


@dataclass(frozen=True)
class _Step:
    """What a node needs besides its arrays."""

    call: Call
    gate: Gate
    dtype: torch.dtype  # of the tokens that it takes or gives
    differentiated: bool  # `needs_input_grad` does not look at `no_grad`

    def needed(self, ctx: Any) -> list[bool]:
        return [flag and self.differentiated for flag in ctx.needs_input_grad]


def _gradient_layout(weight: Tensor, step: _Step) -> Tensor:
    """The shape, strides and dtype of the weight's gradient. Saving the weight would keep a temporary stack alive."""
    dtype = weight.dtype if weight.dtype == torch.float32 else step.call.dtype
    return torch.empty_like(weight, dtype=dtype, device=weight.device if step.call.traced else "meta")


def _weight_gradient(ctx: Any, dy: Operand, x: Kept, offsets: Tensor) -> Tensor:
    dweight = backend_of(offsets).empty_like(ctx.layout, device=offsets.device)
    ctx.step.call.weight_gradient(dy, x, offsets, dweight)
    return dweight


def _unsaved_sources() -> Tensor | None:
    """Stands for the tensors that were kept only as codes, so that a second derivative raises."""
    return torch.empty(0, device="cpu", requires_grad=True) if torch.is_grad_enabled() else None


class Fp8ExpertsUpFunction(Function):
    """The pre-activations, a row for each slot. `scores` are the routing weights, if they scale the input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Tensor, bias: Tensor | None, scores: Tensor | None, routing: Routing, step: _Step
    ) -> Tensor:
        needs_dx, needs_dgate_up, _, needs_dscores, *_ = step.needed(ctx)
        rows, gather = x, routing.token_of_row
        if scores is not None:
            rows, gather = gather_rows(backend_of(x), x, gather, routing.scales), None
        inputs = step.call.cast_input(rows, routing.offsets, gather=gather, for_weight_gradient=needs_dgate_up)
        weight = step.call.cast_weights(gate_up, for_input_gradient=needs_dx or needs_dscores)
        ctx.save_for_backward(x if needs_dscores else None, scores, *routing[:4], *inputs.kept, *weight.kept)
        ctx.step, ctx.layout = step, _gradient_layout(gate_up, step)
        return step.call.gemm(inputs, weight, routing.offsets, bias)

    @staticmethod
    def backward(ctx: Any, dpre: Tensor) -> Any:
        x, scores, *rest = ctx.saved_tensors
        routing, inputs, weight = Routing(*rest[:4]), rest[4:6], rest[6:]
        needs_dx, needs_dgate_up, needs_dbias, needs_dscores, *_ = ctx.needs_input_grad
        backend, step, offsets, hidden = backend_of(dpre), ctx.step, routing.offsets, ctx.layout.shape[2]
        needs_dinputs = needs_dx or needs_dscores
        dx = dgate_up = dscores = None
        if needs_dinputs or needs_dgate_up:
            dy = step.call.cast_gradient(
                dpre, offsets, for_input_gradient=needs_dinputs, for_weight_gradient=needs_dgate_up
            )
        if needs_dinputs:
            dinputs = step.call.input_gradient(dy, weight, offsets, dpre.dtype)
            if needs_dscores:
                dscores = weight_gradient(backend, scores, routing.row_of_slot, None, x, dinputs)
            if needs_dx:
                dx = backend.empty(dpre, (routing.row_of_slot.shape[0], hidden), step.dtype)
                combine(backend, dinputs, routing.row_of_slot, None if scores is None else routing.scales, dx)
            dy, dinputs = dy._replace(plain=None), None  # before the largest gradient is allocated
        if needs_dgate_up:
            dgate_up = _weight_gradient(ctx, dy, inputs, offsets)
        dbias = bias_gradient(backend, dpre, offsets) if needs_dbias else None
        return first_order(ctx, (dx, dgate_up, dbias, dscores), (dpre, _unsaved_sources()))


class Fp8ExpertsDownFunction(Function):
    """The gate, the second GEMM and each token's sum. `scores` are the routing weights, if they scale the output."""

    @staticmethod
    def forward(
        ctx: Any,
        pre: Tensor,
        down: Tensor,
        bias: Tensor | None,
        scores: Tensor | None,
        addend: Tensor | None,
        routing: Routing,
        step: _Step,
    ) -> Tensor:
        needs_dpre, needs_ddown, _, needs_dscores, *_ = step.needed(ctx)
        backend, offsets = backend_of(pre), routing.offsets
        hidden = step.call.cast_input(
            gate_pass.forward(backend, pre, offsets, step.gate), offsets, for_weight_gradient=needs_ddown
        )
        weight = step.call.cast_weights(down, for_input_gradient=needs_dpre)
        y = step.call.gemm(hidden, weight, offsets, bias)
        # The scores' gradient comes from y itself, so that the router learns from unquantised gradients.
        wide = pre if needs_dpre else None, y if needs_dscores else None
        ctx.save_for_backward(*wide, scores, *routing[:4], *hidden.kept, *weight.kept)
        ctx.step, ctx.layout = step, _gradient_layout(down, step)
        out = backend.empty(pre, (routing.row_of_slot.shape[0], down.shape[1]), step.dtype)
        return combine(backend, y, routing.row_of_slot, None if scores is None else routing.scales, out, addend=addend)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        pre, y, scores, *rest = ctx.saved_tensors
        routing, hidden, weight = Routing(*rest[:4]), rest[4:6], rest[6:]
        needs_dpre, needs_ddown, needs_dbias, needs_dscores, needs_daddend, *_ = ctx.needs_input_grad
        backend, step, offsets = backend_of(dout), ctx.step, routing.offsets
        rows, gather = backend.dense_rows(dout), routing.token_of_row
        dscores = weight_gradient(backend, scores, routing.row_of_slot, None, rows, y) if needs_dscores else None
        if scores is not None and (needs_dpre or needs_ddown or needs_dbias):
            rows, gather = gather_rows(backend, rows, gather, routing.scales, step.call.dtype), None
        dpre = ddown = None
        dbias = bias_gradient(backend, rows, offsets, gather) if needs_dbias else None
        if needs_dpre or needs_ddown:
            dy = step.call.cast_gradient(
                rows, offsets, gather=gather, for_input_gradient=needs_dpre, for_weight_gradient=needs_ddown
            )
        del rows
        if needs_dpre:
            dhidden = step.call.input_gradient(dy, weight, offsets, pre.dtype)
            dpre = gate_pass.backward(backend, dhidden, pre, offsets, step.gate)
            del dhidden
        if needs_ddown:
            ddown = _weight_gradient(ctx, dy, hidden, offsets)
        gradients = dpre, ddown, dbias, dscores, dout if needs_daddend else None
        return first_order(ctx, gradients, (dout, pre, _unsaved_sources()))


def fp8_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    scalings: tuple[Scaling, Scaling],
    recipe: Recipe,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: Gate = _SWIGLU,
    scales_input: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """As `moe_experts`, or with `scales_input` as Llama 4's `routed_experts`. The result has addend's dtype, or x's.

    `scalings` are gate_up's and down's, each a `Scaling(experts)`. No `fp8_autocast` is needed, or looked at.
    """
    op = "fp8_experts"
    backend, recipe = backend_of(x, f"{op}: x"), recipe_or_default(f"{op}: recipe", recipe)
    arrays = x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias
    check(backend, op, *arrays, *gate, addend, torch.is_autocast_enabled(x.device.type))
    # Under autocast x and the weights go straight to FP8, so only the biases are cast.
    gate_up_bias, down_bias = (bias if bias is None else cast_for_gemm(bias)[0] for bias in (gate_up_bias, down_bias))
    experts, sizes = down.shape[0], [scaling.gemms for scaling in scalings]
    if sizes != [experts, experts] or scalings[0] is scalings[1]:
        raise ValueError(f"{op}: scalings are for {sizes} GEMMs but must be two separate ones for {experts} experts")

    dtypes = x.dtype, x.dtype if addend is None else addend.dtype
    up_step, down_step = (
        _Step(scaling.begin(x, recipe), gate, dtype, torch.is_grad_enabled())  # type: ignore[arg-type]
        for scaling, dtype in zip(scalings, dtypes, strict=True)
    )
    routing = route(backend, top_k_index, top_k_weights.detach(), experts)
    scores = snapshot(top_k_weights, x, gate_up, down)  # Eager experts save only what they gather from these.
    before, after = (scores, None) if scales_input else (None, scores)
    if scales_input and scores.requires_grad:
        x = snapshot(x, scores)
    pre = call(Fp8ExpertsUpFunction, backend.dense_rows(x), gate_up, gate_up_bias, before, routing, up_step)
    return call(Fp8ExpertsDownFunction, pre, down, down_bias, after, addend, routing, down_step)
