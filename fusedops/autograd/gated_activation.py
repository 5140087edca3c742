from typing import Any

import torch
from torch import Tensor

from fusedops.autograd.function import Function, first_order
from fusedops.ops import gated_activation, swiglu


def promote_under_autocast(gate: Tensor, up: Any) -> tuple[Tensor, Any]:
    """Autocast makes mixed dtypes ordinary. Outside it they are a mistake, which the kernel reports."""
    if isinstance(up, Tensor) and up.dtype != gate.dtype and torch.is_autocast_enabled(gate.device.type):
        dtype = torch.promote_types(gate.dtype, up.dtype)
        return gate.to(dtype), up.to(dtype)
    return gate, up


class GatedActivationFunction(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
        y = gated_activation.forward(gate, up, activation)
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        gradients = gated_activation.backward(dy, gate, up, ctx.activation, needed=ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, gate, up))


class SwiGLUFunction(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = swiglu.forward(gate, up)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        gradients = gated_activation.backward(dy, gate, up, "silu", needed=ctx.needs_input_grad)
        return first_order(ctx, gradients, (dy, gate, up))


class PackedGatedActivationFunction(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str = "silu") -> Tensor:
        y = gated_activation.forward_packed(gate_up, activation)
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        return first_order(ctx, (gated_activation.backward_packed(dy, gate_up, ctx.activation),), (dy, gate_up))
