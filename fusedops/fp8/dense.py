"""A patched model's dense layers with per-tensor scales: projections of one input, and the gated MLP, as one node each.

Against a `fp8_linear` for each layer, a shared input is cast and kept once, its gradients are summed by their GEMMs,
the gate writes codes, and backward casts a weight again in place of keeping its codes. The caller checks the operands:
plain tensors that fit, with contiguous weights, and calls of one recipe.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, cast_for_gemm, first_order, mark_outputs
from fusedops.autograd.function import call as apply
from fusedops.fp8.call import Kept, Operand
from fusedops.fp8.tensor_call import TensorCall
from fusedops.ops.dense import as_matrix

# It frees a byte for each weight between forward and backward, and reads two more.
CASTS_WEIGHTS_AGAIN = True


class _Options(NamedTuple):
    calls: tuple[TensorCall, ...]
    grad_enabled: bool  # `needs_input_grad` ignores no_grad
    activation: str = ""


def _multiply(call: TensorCall, x: Operand, weight: Tensor, bias: Tensor | None, needs_dx: bool) -> tuple[Tensor, Kept]:
    """y, and what dx needs: the weight's codes and inverse scales, or the weight itself and None."""
    # A checkpoint keeps codes only briefly. Under autocast the stock layer saves a copy, so its weight may be changed.
    if CASTS_WEIGHTS_AGAIN and needs_dx and not (call.traced or call.repeatable) and weight.dtype == call.dtype:
        return call.gemm(x, call.cast_one_layout(weight, False), None, bias), (weight, None)
    codes = call.cast_weights(weight, for_input_gradient=needs_dx)
    return call.gemm(x, codes, None, bias), codes.kept


def _input_gradient(
    call: TensorCall, dy: Operand, weight: Kept, dtype: torch.dtype, dx: Tensor | None = None
) -> Tensor:
    """Added to `dx`, if there is one."""
    if weight[1] is None:
        weight = call.cast_one_layout(weight[0], True).kept
    if dx is None:
        return call.input_gradient(dy, weight, None, dtype)
    call.add_input_gradient(dy, weight, dx)
    return dx


def _weight_gradient(call: TensorCall, dy: Operand, x: Kept, dtype: torch.dtype) -> Tensor:
    assert dy.transposed is not None
    dweight = backend_of(x[0]).empty(x[0], (dy.transposed.shape[0], x[0].shape[0]), dtype)
    call.weight_gradient(dy, x, None, dweight)
    return dweight


class _ProjectionsFunction(Function):
    """`parameters` are weight, bias, weight, ... The last output is an anchor, as in `Fp8LinearFunction`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: _Options, *parameters: Any) -> Any:
        calls, needed = options.calls, [flag and options.grad_enabled for flag in ctx.needs_input_grad]
        x8 = calls[0].cast_shared_input(x, calls[1:], any(needed[2::2]))
        outputs, kept, differentiable = [], [*x8.kept], []
        for index, call in enumerate(calls):
            y, of_weight = _multiply(call, x8, parameters[2 * index], parameters[2 * index + 1], needed[0])
            outputs.append(y)
            kept += of_weight
            differentiable.append(needed[0] or needed[2 + 2 * index] or needed[3 + 2 * index])
        outputs.append(x.new_empty(0))
        ctx.save_for_backward(outputs[-1], *kept)
        mark_outputs(ctx, outputs, (*differentiable, True))
        ctx.calls, ctx.x_dtype, ctx.weight_dtypes = calls, x.dtype, [weight.dtype for weight in parameters[::2]]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        anchor, *kept = ctx.saved_tensors
        needed, dx = ctx.needs_input_grad, None
        gradients: list[Tensor | None] = [None] * len(needed)
        for index, call in enumerate(ctx.calls):
            if (dy := dys[index]) is None:
                continue
            backend, at = backend_of(dy), 2 + 2 * index  # the weight's place, among the arguments and in `kept`
            dy = backend.dense_rows(dy)
            if needed[0] or needed[at]:
                dy8 = call.cast_gradient(dy, None, for_input_gradient=needed[0], for_weight_gradient=needed[at])
            if needed[0]:
                gradients[0] = dx = _input_gradient(call, dy8, kept[at : at + 2], ctx.x_dtype, dx)
            if needed[at]:
                gradients[at] = _weight_gradient(call, dy8, kept[:2], ctx.weight_dtypes[index])
            if needed[at + 1]:
                gradients[at + 1] = dbias = backend.empty(dy, dy.shape[1:])
                backend.kernels.grouped_bias_gradient(dy, None, None, None, dbias)
        return first_order(ctx, tuple(gradients), (*dys, anchor))


class _MLPFunction(Function):
    """`weights` are gate's, up's and down's, of which all are trained or none. The second output is an anchor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: _Options, *weights: Tensor) -> Any:
        gate_call, up_call, down_call = options.calls
        needs_dx, _, trained, *_ = [flag and options.grad_enabled for flag in ctx.needs_input_grad]
        x8 = gate_call.cast_shared_input(x, (up_call,), trained)
        gate, of_gate = _multiply(gate_call, x8, weights[0], None, needs_dx)
        up, of_up = _multiply(up_call, x8, weights[1], None, needs_dx)
        hidden = down_call.cast_gated_input(gate, up, options.activation, trained)
        y, of_down = _multiply(down_call, hidden, weights[2], None, needs_dx or trained)
        anchor = x.new_empty(0)
        ctx.save_for_backward(anchor, gate, up, *x8.kept, *hidden.kept, *of_gate, *of_up, *of_down)
        mark_outputs(ctx, (y, anchor), (True, True))
        ctx.options, ctx.x_dtype, ctx.weight_dtypes = options, x.dtype, [weight.dtype for weight in weights]
        return y, anchor

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> Any:
        if dy is None:
            return first_order(ctx, (), ())
        anchor, gate, up, *kept = ctx.saved_tensors
        x, hidden, *weights = [kept[at : at + 2] for at in range(0, len(kept), 2)]
        calls, needs_dx, trained = ctx.options.calls, ctx.needs_input_grad[0], ctx.needs_input_grad[2]
        dx = None
        dweights: list[Tensor | None] = [None] * 3
        dy8 = calls[2].cast_gradient(dy, None, for_input_gradient=True, for_weight_gradient=trained)
        dhidden = _input_gradient(calls[2], dy8, weights[2], gate.dtype)
        if trained:
            dweights[2] = _weight_gradient(calls[2], dy8, hidden, ctx.weight_dtypes[2])
        del dy8
        casts = calls[0].cast_gated_gradients(calls[1], dhidden, gate, up, ctx.options.activation, needs_dx, trained)
        del dhidden
        for index in range(2):
            dy8 = casts.pop(0)  # Gate's codes are freed before up's weight gradient is allocated.
            if needs_dx:
                dx = _input_gradient(calls[index], dy8, weights[index], ctx.x_dtype, dx)
            if trained:
                dweights[index] = _weight_gradient(calls[index], dy8, x, ctx.weight_dtypes[index])
        return first_order(ctx, (dx, None, *dweights), (dy, anchor))


def _shaped_as(x: Tensor, y: Tensor) -> Tensor:
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def project(x: Tensor, calls: Sequence[TensorCall], parameters: Sequence[Any]) -> list[Tensor]:
    """x @ weight.T + bias for each call. `parameters` are weight, bias, weight, ..., and a bias may be None."""
    given = [each if at % 2 == 0 or each is None else cast_for_gemm(each)[0] for at, each in enumerate(parameters)]
    outputs = apply(_ProjectionsFunction, as_matrix(x), _Options(tuple(calls), torch.is_grad_enabled()), *given)
    return [_shaped_as(x, y) for y in outputs[:-1]]


def gated_mlp(x: Tensor, calls: Sequence[TensorCall], weights: Sequence[Tensor], activation: str) -> Tensor:
    """down(activation(gate(x)) * up(x)), with the calls and weights in the order gate, up, down."""
    options = _Options(tuple(calls), torch.is_grad_enabled(), activation)
    return _shaped_as(x, apply(_MLPFunction, as_matrix(x), options, *weights)[0])
