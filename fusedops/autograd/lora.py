from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import DIRECT
from fusedops.autograd.function import Function, first_order
from fusedops.ops.dense import as_matrix
from fusedops.ops.lora import SLOTS, adapted_gemm, slots_of, summed, terms_of


class _LoRAFunction(Function):
    """Takes `a`, or else `low`: x @ a.T, which a caller with dropout computes itself. See ops/lora.py for the slots.

    Forward only allocates y. The caller fills it, from the GEMM operands that forward appends to `operands`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        low: Any,
        b: Tensor,
        weight: Tensor,
        scale: float,
        count: int,
        operands: list[Tensor],
    ) -> Tensor:
        rows, rank, asked = DIRECT.dense_rows(as_matrix(x)), b.shape[1], ctx.needs_input_grad
        a_slots = None if a is None else slots_of(DIRECT, a.T, x, rank, count, swapped=True)
        b_slots = slots_of(DIRECT, b, x, rank, count, swapped=True)
        low_slots = slots_of(DIRECT, low if a is None else terms_of(DIRECT, rows, a_slots), x, rank, count, scale)
        operands += rows, low_slots, b_slots
        weight = weight if asked[0] else weight.data
        ctx.save_for_backward(x if asked[1] else None, a_slots, low_slots, b_slots, weight, low)
        # Backward reads the adapters from their slots, so they are not saved, and may be updated before it.
        ctx.scale, ctx.count, ctx.adapters = scale, count, (a, b)
        return DIRECT.empty(x, (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, a_slots, low_slots, b_slots, weight, low), (a, b) = ctx.saved_tensors, ctx.adapters
        rows, rank, asked = DIRECT.dense_rows(as_matrix(dy)), b.shape[1], ctx.needs_input_grad
        dx = da = dlow = db = dlow_slots = None
        if asked[2]:
            dlow = summed(DIRECT, terms_of(DIRECT, rows, b_slots), rank, low.dtype, ctx.scale)
        elif a is not None and (asked[0] or asked[1]):
            dlow_slots = slots_of(DIRECT, terms_of(DIRECT, rows, b_slots), dy, rank, ctx.count, ctx.scale)
        if asked[3]:
            db = summed(DIRECT, terms_of(DIRECT, rows.T, low_slots), rank, b.dtype)
        if asked[0]:
            dx = DIRECT.empty(dy, (*dy.shape[:-1], weight.shape[1]))
            adapted_gemm(DIRECT, rows, weight.T, None, dlow_slots, a_slots, as_matrix(dx))
        if asked[1]:
            terms = terms_of(DIRECT, DIRECT.dense_rows(as_matrix(x)).T, dlow_slots)
            da = summed(DIRECT, terms, rank, a.dtype, transposed=True)
        return first_order(ctx, (dx, da, dlow, db), (dy, x, a, low, b))


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, low: Tensor | None, b: Tensor, scale: float
) -> Tensor:
    """For plain tensors and no tracer. `weight` and `bias` are frozen, and have x's dtype.

    fp32 adapters of a bf16 layer keep their precision, unless autocast is on. Any others are rounded to x's dtype.
    """
    in_parts = x.dtype is torch.bfloat16 and b.dtype is torch.float32 and not torch.is_autocast_enabled(x.device.type)
    operands: list[Tensor] = []
    low = None if low is None else as_matrix(low)
    y = _LoRAFunction.apply_in_c(x, a, low, b, weight, scale, SLOTS if in_parts else 1, operands)
    # After the tensors are saved, as in gated_mlp.py: a checkpoint's second pass may stop before these GEMMs.
    rows, low_slots, b_slots = operands
    adapted_gemm(DIRECT, rows, weight, bias, low_slots, b_slots, as_matrix(y.detach()))
    return y
