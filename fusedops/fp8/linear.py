"""A linear layer's three GEMMs in FP8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, cast_for_gemm, first_order, mark_outputs
from fusedops.autograd.function import call as apply
from fusedops.autograd.main_grad import MainGrads
from fusedops.fp8.call import Call, Kept, Operand, by_gemm
from fusedops.fp8.scaling import EAGER_ONLY
from fusedops.ops.checks import check_shape
from fusedops.ops.dense import as_matrix
from fusedops.ops.grouped_linear import checked_offsets

_SETTINGS = 3  # Fp8LinearFunction's arguments before the parameters


class _Options(NamedTuple):
    call: Call
    weights: int  # how many of the parameters
    is_first_microbatch: bool | None
    main_grads: MainGrads | None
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
    if is_dynamo_compiling() and not call.traced:
        return _eagerly(
            x, weights, biases, offsets, call, is_first_microbatch=is_first_microbatch, main_grads=main_grads
        )
    biases = cast_for_gemm(*biases) if biases else ()
    outputs = _check(x, weights, biases, offsets, call)
    if offsets is not None:
        offsets = checked_offsets(backend_of(x), offsets, x)
    fused = MainGrads(weights, is_first_microbatch) if main_grads else None
    options = _Options(call, len(weights), is_first_microbatch, fused, torch.is_grad_enabled())
    y, _ = apply(Fp8LinearFunction, as_matrix(x), offsets, options, *weights, *biases)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], outputs)


_eagerly = torch.compiler.disable(fp8_linear, reason=EAGER_ONLY)


def _check_like(name: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, x: Tensor) -> None:
    """The binding cannot check these, as it cannot read an FP8 parameter."""
    check_shape(f"fp8_linear: {name}", tensor, shape, "x")
    if tensor.dtype != dtype:
        wanted = "x has" if dtype == x.dtype else "must be"
        raise TypeError(f"fp8_linear: {name} has dtype {tensor.dtype} but {wanted} {dtype}")
    if tensor.device != x.device:
        raise ValueError(f"fp8_linear: {name} is on device {tensor.device} but x is on {x.device}")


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
        _check_like("a weight", weight, first.shape, dtype, x)

    outputs = first.shape[0] // batch if first.ndim == 2 else first.shape[1]
    if biases and len(biases) != len(weights):
        raise ValueError(f"fp8_linear: there are {len(biases)} biases for {len(weights)} weights")
    for bias in biases:
        shape = (batch, outputs) if biases[0].ndim == 2 else (batch * outputs,)
        _check_like("a bias", bias, shape, call.dtype, x)
    if offsets is not None:
        dtype = torch.int64 if getattr(offsets, "dtype", None) == torch.int64 else torch.int32
        _check_like("offsets", offsets, (call.gemms,), dtype, x)
    elif call.gemms > 1:
        raise ValueError(f"fp8_linear: {call.gemms} GEMMs need offsets")
    return outputs


class Fp8LinearFunction(Function):
    """Keeps x and the weights only as quantised, and each only if the other's gradient is needed.

    An empty second output stands for them in the graph, so that `first_order` can refuse a second derivative.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor | None, options: _Options, *parameters: Tensor) -> Any:
        call, count, asked = options.call, options.weights, ctx.needs_input_grad
        weights, biases = parameters[:count], parameters[count:]
        needs_dx = options.grad_enabled and asked[0]
        needs_dweights = options.grad_enabled and any(asked[_SETTINGS:][:count])
        x8 = call.cast_input(x, offsets, for_weight_gradient=needs_dweights)
        w8 = call.cast_weights(weights, is_first_microbatch=options.is_first_microbatch, for_input_gradient=needs_dx)
        bias = [each.view(call.gemms // count, -1) for each in biases]
        y, anchor = call.gemm(x8, w8, offsets, bias or None), x.new_empty(0)
        ctx.save_for_backward(offsets, anchor, *x8.kept, *w8.kept)
        mark_outputs(ctx, (y, anchor), (True, True))
        ctx.options, ctx.bias_shape = options, biases[0].shape if biases else None
        ctx.weight_shape, ctx.weight_is_transposed = weights[0].shape, weights[0].stride(-1) > weights[0].stride(-2)
        ctx.dweight_dtype = call.dtype if weights[0].dtype == call.dtype else torch.float32
        return y, anchor

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> Any:
        if dy is None:
            return first_order(ctx, (), ())
        offsets, anchor, *kept = ctx.saved_tensors
        call, count, backend = ctx.options.call, ctx.options.weights, backend_of(dy)
        needs_dx, needed = ctx.needs_input_grad[0], ctx.needs_input_grad[_SETTINGS:]
        needs_dweights = any(needed[:count])
        rows, dx = backend.dense_rows(dy), None
        gradients: list[Tensor | None] = [None] * len(needed)
        if needs_dx or needs_dweights:
            dy8 = call.cast_gradient(rows, offsets, for_input_gradient=needs_dx, for_weight_gradient=needs_dweights)
            if needs_dx:
                dx = call.input_gradient(dy8, kept[2:], offsets, dy.dtype)
            if needs_dweights:
                gradients[:count] = _weight_gradients(ctx, rows, dy8, kept[:2], offsets, needed[:count])
        if any(needed[count:]):
            dbias = backend.empty(rows, (call.gemms, rows.shape[1]))
            backend.kernels.grouped_bias_gradient(rows, offsets, None, None, dbias)
            gradients[count:] = dbias.view(count, *ctx.bias_shape).unbind()
        return first_order(ctx, (dx, None, None, *gradients), (dy, anchor))


def _weight_gradients(
    ctx: Any, dy: Tensor, dy8: Operand, x: Kept, offsets: Tensor | None, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    call, main_grads = ctx.options.call, ctx.options.main_grads
    backend, outputs, inputs = backend_of(dy), dy.shape[1], ctx.weight_shape[-1]

    def apart(dtype: torch.dtype = torch.float32) -> Sequence[Tensor]:
        # In the weights' layout, or autograd would copy them. A transposed [batch * outputs, inputs] cannot be matched.
        if ctx.weight_is_transposed and ctx.weight_shape[-2] == outputs:
            joined = backend.empty(dy, (call.gemms, inputs, outputs), dtype).mT
        else:
            joined = backend.empty(dy, (call.gemms, outputs, inputs), dtype)
        call.weight_gradient(dy8, x, offsets, joined)
        return joined.view(len(needed), *ctx.weight_shape).unbind()

    def into(targets: list[Tensor], accumulate: bool) -> None:
        targets = [by_gemm(target, call.gemms // len(needed)) for target in targets]
        call.weight_gradient(dy8, x, offsets, targets, accumulate=accumulate)

    return apart(ctx.dweight_dtype) if main_grads is None else main_grads.fill(needed, into, apart)
