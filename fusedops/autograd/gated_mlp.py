"""The gated MLP as two nodes, so that the pre-activations are freed before gate's and up's gradients are allocated."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays import Backend
from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Casts, Function, call, cast_for_gemm, first_order, mark_outputs, unwatched
from fusedops.ops import dense, gated_mlp

_Settings = tuple[Backend, str, bool]  # forward's back end, the activation, and `uses_epilogue`


class _UpFunction(Function):
    """(pre, hidden). The gradient comes back through `pre` alone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, settings: _Settings, casts: Casts
    ) -> tuple[Tensor, Tensor]:
        backend, activation, epilogue = settings
        gate_weight, up_weight = casts[:2] if casts else (gate_weight, up_weight)
        ctx.dtype = torch.float32 if casts else None
        outputs = gated_mlp.forward_up(backend, x, gate_weight, up_weight, activation, epilogue)
        needed = ctx.needs_input_grad
        weights = (gate_weight, up_weight) if needed[0] else unwatched(gate_weight, up_weight)
        ctx.save_for_backward(x if needed[1] or needed[2] else None, *weights)
        ctx.x_shape = x.shape
        mark_outputs(ctx, outputs, (True, False))
        return outputs

    @staticmethod
    def backward(ctx: Any, dpre: Tensor, dhidden: Tensor | None) -> Any:
        x, gate_weight, up_weight = ctx.saved_tensors
        gradients = gated_mlp.backward_up(
            backend_of(dpre), dpre, x, ctx.x_shape, gate_weight, up_weight, ctx.needs_input_grad, ctx.dtype
        )
        return first_order(ctx, gradients, (dpre, x, gate_weight, up_weight))


class _DownFunction(Function):
    """y, as a function of `pre`. Without `hidden`, y is only allocated and the caller fills it."""

    @staticmethod
    def forward(
        ctx: Any,
        pre: Tensor,
        down_weight: Tensor,
        hidden: Tensor | None,
        y_shape: Sequence[int],
        settings: _Settings,
        casts: Casts,
    ) -> Tensor:
        backend, ctx.activation, ctx.epilogue = settings
        down_weight, ctx.dtype = (casts[2], torch.float32) if casts else (down_weight, None)
        y = backend.empty(pre, y_shape)
        ctx.save_for_backward(pre, down_weight if ctx.needs_input_grad[0] else unwatched(down_weight)[0])
        if hidden is not None:
            dense.gemm(backend, hidden, down_weight, dense.as_matrix(y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        pre, down_weight = ctx.saved_tensors
        gradients = gated_mlp.backward_down(
            backend_of(pre), dy, pre, down_weight, ctx.activation, ctx.epilogue, ctx.needs_input_grad, ctx.dtype
        )
        return first_order(ctx, gradients, (dy, pre, down_weight))


def apply(op: str, x: Tensor, weights: Sequence[Tensor], activation: str) -> Tensor:
    x, *weights = cast_for_gemm(x, *weights)  # Not `cast_with_masters`: the op gives the same bits when compiled.
    gate_weight, up_weight, down_weight = gated_mlp.checked(backend_of(x, op + ": x"), x, weights, activation)
    return apply_checked(x, None, gate_weight, up_weight, down_weight, activation)


def apply_checked(
    x: Tensor, casts: Casts, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, activation: str
) -> Tensor:
    """With an `up_weight` of None, `gate_weight` holds both."""
    backend, read = backend_of(x), casts or (gate_weight, up_weight, down_weight)
    settings = backend, activation, gated_mlp.uses_epilogue(backend, x, *read)
    pre, hidden = call(_UpFunction, x, gate_weight, up_weight, settings, casts)
    y_shape = (*x.shape[:-1], down_weight.shape[0])
    if backend.traced:
        return call(_DownFunction, pre, down_weight, hidden.detach(), y_shape, settings, casts)
    # Checkpointing stops its second forward pass once the last tensor is saved, and a Function's tensors are saved
    # only after its forward returns. So the GEMM comes after that, where the second pass need not reach it.
    y = call(_DownFunction, pre, down_weight, None, y_shape, settings, casts)
    del pre  # Without a graph, nothing else holds it.
    dense.gemm(backend, hidden, read[2], dense.as_matrix(y.detach()))
    return y
