"""A linear layer's three products in FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.autograd.backend import backend_of
from fusedops.autograd.function import Function, cast_for_products, first_order
from fusedops.autograd.function import call as apply
from fusedops.fp8.call import Call, by_gemm
from fusedops.fp8.scaling import EAGER_ONLY
from fusedops.ops.operands import require_like


class _Options(NamedTuple):
    call: Call
    weights: int  # how many of the parameters
    is_first_microbatch: bool | None
    main_grads: bool
    grad_enabled: bool  # `needs_input_grad` ignores no_grad


def fp8_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    offsets: Tensor | None,
    call: Call,
    *,
    is_first_microbatch: bool | None = None,
    main_grads: bool = False,
) -> Tensor:
    """y[rows of g] = x[rows of g] @ weight[g].T + bias[g], for x of [..., inputs]. `call` is `scaling.begin(x)`.

    The GEMMs of `call`'s `Scaling` are shared evenly among `weights`: each is [batch * outputs, inputs], or
    [batch, outputs, inputs] with any strides, and may be an FP8 parameter. Each bias is [batch * outputs] or
    [batch, outputs]. `offsets` holds each GEMM's end row, and is None for a lone GEMM. Autocast is followed here, so
    pass the parameters themselves. With `main_grads`, each trainable weight's gradient goes to its `main_grad`.
    """
    run = _run_eagerly if is_dynamo_compiling() else _run
    return run(x, weights, biases or (), offsets, call, is_first_microbatch, main_grads)


def _run(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    offsets: Tensor | None,
    call: Call,
    is_first_microbatch: bool | None,
    main_grads: bool,
) -> Tensor:
    biases = cast_for_products(*biases) if biases else ()
    outputs = _check(x, weights, biases, offsets, call)
    options = _Options(call, len(weights), is_first_microbatch, main_grads, torch.is_grad_enabled())
    if x.ndim == 2:
        return apply(Fp8LinearFunction, x, offsets, options, *weights, *biases)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return apply(Fp8LinearFunction, rows, offsets, options, *weights, *biases).view(*x.shape[:-1], outputs)


_run_eagerly = torch.compiler.disable(_run, reason=EAGER_ONLY)


def _check(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Tensor | None, call: Call) -> int:
    """Before any scale moves, and while the sizes are not yet padded. Returns a GEMM's outputs."""
    if isinstance(weights, Tensor) or not weights or call.gemms % len(weights):
        raise ValueError(f"fp8_linear: weights must be a list whose length divides the {call.gemms} GEMMs")
    first, batch = weights[0], call.gemms // len(weights)
    if first.ndim not in (2, 3) or (first.shape[0] % batch if first.ndim == 2 else first.shape[0] != batch):
        raise ValueError(
            f"fp8_linear: a weight has shape {list(first.shape)} but must be "
            f"[{batch} * outputs, inputs] or [{batch}, outputs, inputs]"
        )
    if x.shape[-1:] != first.shape[-1:]:
        raise ValueError(f"fp8_linear: x has shape {list(x.shape)} but the weights have {first.shape[-1]} inputs")
    dtype = first.dtype if torch.is_autocast_enabled(x.device.type) else x.dtype
    for weight in weights:
        require_like("fp8_linear: a weight", weight, first.shape, dtype, x, "x")

    outputs = first.shape[0] // batch if first.ndim == 2 else first.shape[1]
    if biases and len(biases) != len(weights):
        raise ValueError(f"fp8_linear: there are {len(biases)} biases for {len(weights)} weights")
    for bias in biases:
        shape = (batch, outputs) if biases[0].ndim == 2 else (batch * outputs,)
        require_like("fp8_linear: a bias", bias, shape, call.dtype, x, "x")
    if offsets is not None:
        dtype = torch.int64 if getattr(offsets, "dtype", None) == torch.int64 else torch.int32
        require_like("fp8_linear: offsets", offsets, (call.gemms,), dtype, x, "x")
    elif call.gemms > 1:
        raise ValueError(f"fp8_linear: {call.gemms} GEMMs need offsets")
    return outputs


class Fp8LinearFunction(Function):
    """Keeps one byte a value of x and of the weights, and of each only if the other's gradient is needed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor | None, options: _Options, *parameters: Tensor) -> Tensor:
        call, weights, biases = options.call, parameters[: options.weights], parameters[options.weights :]
        needs_dx = options.grad_enabled and ctx.needs_input_grad[0]
        needs_dweights = options.grad_enabled and any(ctx.needs_input_grad[3 : 3 + options.weights])
        x8 = call.cast_input(x, offsets, for_weight_gradient=needs_dweights)
        w8 = call.cast_weights(weights, is_first_microbatch=options.is_first_microbatch, for_input_gradient=needs_dx)
        bias = [each.view(call.gemms // len(biases), -1) for each in biases]
        y = call.product(x8, w8, offsets, bias or None, call.dtype)
        ctx.save_for_backward(offsets, *x8.kept, *w8.kept)
        # Not saved as tensors: backward reads only their layout and attributes, which hooks would not keep.
        ctx.options, ctx.weights, ctx.bias_shape = options, weights, biases[0].shape if biases else None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        offsets, *kept = ctx.saved_tensors
        options, weights, asked = ctx.options, ctx.weights, ctx.needs_input_grad
        call, count = options.call, options.weights
        needs_dx, trainable = asked[0], asked[3 : 3 + count]
        dx, dweights, dbiases = None, [None] * count, ()
        if any(trainable):
            targets = _main_grads(weights, trainable) if options.main_grads else _empty_gradients(dy, weights, call)
        if needs_dx or any(trainable):
            dy8 = call.cast_gradient(dy, offsets, for_input_gradient=needs_dx, for_weight_gradient=any(trainable))
        if needs_dx:
            dx = call.input_gradient(dy8, kept[2:], offsets, weights[0].shape[-1], dy.dtype)
        if any(trainable):
            accumulate = options.main_grads and not options.is_first_microbatch
            out = [by_gemm(target, call.gemms // count) for target in targets]
            call.weight_gradient(dy8, kept[:2], offsets, out, accumulate=accumulate)
            dweights = [
                (_stand_in(weight) if options.main_grads else target) if needed else None
                for weight, target, needed in zip(weights, targets, trainable, strict=True)
            ]
        if any(asked[3 + count :]):
            backend = backend_of(dy)
            dbias = backend.empty(dy, (call.gemms, dy.shape[1]))
            backend.kernels.grouped_bias_gradient(backend.dense_rows(dy), offsets, None, None, dbias)
            dbiases = dbias.view(count, *ctx.bias_shape).unbind()
        return first_order(ctx, (dx, None, None, *dweights, *dbiases), (dy, dy.new_empty(0).requires_grad_()))


def _empty_gradients(dy: Tensor, weights: Sequence[Tensor], call: Call) -> list[Tensor]:
    backend, first = backend_of(dy), weights[0]
    dtype = first.dtype if first.dtype == call.dtype else torch.float32
    if first.stride(-2) == 1 and first.stride(-1) != 1:
        return [backend.empty(dy, first.mT.shape, dtype).mT for _ in weights]
    return [backend.empty(dy, first.shape, dtype) for _ in weights]


def _main_grads(weights: Sequence[Tensor], trainable: Sequence[bool]) -> list[Tensor]:
    found = [getattr(weight, "main_grad", None) if needed else None for weight, needed in zip(weights, trainable)]
    like = next(each for each in found if each is not None)
    return [torch.empty_like(like) if each is None else each for each in found]


def _stand_in(weight):
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
