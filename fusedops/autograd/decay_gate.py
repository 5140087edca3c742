"""The log of a recurrent layer's decay. See csrc/ops/decay_gate.h."""

from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, first_order


class DecayGateFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        backend = backend_of(x)
        g = backend.empty(x, x.shape, torch.float32)
        backend.kernels.decay_gate_forward(x, log_rate, bias, g)
        ctx.save_for_backward(x, log_rate, bias)
        return g

    @staticmethod
    def backward(ctx: Any, dg: Tensor) -> Any:
        inputs, backend = ctx.saved_tensors, backend_of(dg)
        needed = zip(inputs, ctx.needs_input_grad, strict=True)
        gradients = tuple([backend.empty(each, each.shape) if flag else None for each, flag in needed])
        backend.kernels.decay_gate_backward(*inputs, dg, *gradients)
        return first_order(ctx, gradients, (dg, *inputs))
