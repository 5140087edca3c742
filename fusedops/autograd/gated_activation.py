from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order
from fusedops.ops import gated_activation, swiglu


def promote_under_autocast(gate: Tensor, up: Any) -> tuple[Tensor, Any]:
    """Autocast makes mixed dtypes ordinary. Outside it they are a mistake, which the kernel reports."""
    if isinstance(up, Tensor) and up.dtype != gate.dtype and torch.is_autocast_enabled(gate.device.type):
        dtype = torch.promote_types(gate.dtype, up.dtype)
        return gate.to(dtype), up.to(dtype)
    return gate, up


class GatedActivationFunction(Function):
    sharding = Sharding("gated_activation", ("gate", "up"), elementwise=True)

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
        y = gated_activation.forward.on(backend_of(gate, "gated_activation: gate"), gate, up, activation)
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        gradients = gated_activation.backward.on(
            backend_of(gate), dy, gate, up, ctx.activation, needed=ctx.needs_input_grad
        )
        return first_order(ctx, gradients, (dy, gate, up))


class SwiGLUFunction(GatedActivationFunction):
    sharding = Sharding("swiglu", ("gate", "up"), elementwise=True)

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:  # type: ignore[override]
        y = swiglu.forward.on(backend_of(gate, "swiglu: gate"), gate, up)
        ctx.save_for_backward(gate, up)
        ctx.activation = "silu"
        return y


class PackedGatedActivationFunction(Function):
    sharding = Sharding("packed_gated_activation", ("gate_up",))

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str = "silu") -> Tensor:
        y = gated_activation.forward_packed.on(backend_of(gate_up, "gated_activation: gate_up"), gate_up, activation)
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        dgate_up = gated_activation.backward_packed.on(backend_of(gate_up), dy, gate_up, ctx.activation)
        return first_order(ctx, (dgate_up,), (dy, gate_up))
