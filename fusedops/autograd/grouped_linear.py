from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, first_order, gemm_operands
from fusedops.kernel_config import DEFAULT, KernelConfig
from fusedops.ops import gemm, grouped_linear


class GroupedLinearFunction(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor,
        bias: Tensor | None = None,
        main_grad: Tensor | None = None,
        config: KernelConfig = DEFAULT,
    ) -> Tensor:
        backend = backend_of(x, "grouped_linear: x")
        offsets = grouped_linear.checked(backend, "grouped_linear", config, x, weight, offsets, bias, main_grad)
        y = gemm.grouped(backend, backend.dense_rows(x), weight, offsets, bias, zero_rest=True, config=config)
        ctx.save_for_backward(*gemm_operands(ctx, x, weight), offsets)
        # main_grad is not saved as a tensor: it may change before backward, and hooks must not swap it for a copy.
        ctx.has_bias, ctx.main_grad, ctx.config = bias is not None, main_grad, config
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, offsets = ctx.saved_tensors
        asked = ctx.needs_input_grad
        needed = asked[0], asked[1], ctx.has_bias and asked[3]
        dx, dweight, dbias = grouped_linear.gradients(
            backend_of(x), dy, x, weight, offsets, ctx.main_grad, ctx.config, needed
        )
        return first_order(ctx, (dx, dweight, None, dbias) if ctx.has_bias else (dx, dweight), (dy, x, weight))
