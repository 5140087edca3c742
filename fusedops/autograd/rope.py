from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, mark_outputs
from fusedops.ops import rope


def detach_without_grad(cos: Any, sin: Any) -> tuple[Any, Any]:
    """Learned tables are fine under `no_grad`, which a Function cannot see from inside."""
    if torch.is_grad_enabled() or not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return cos, sin
    return (cos.detach(), sin.detach()) if cos.requires_grad or sin.requires_grad else (cos, sin)


def refuse_learned_tables(op: str, cos: Tensor, sin: Tensor) -> None:
    if cos.requires_grad or sin.requires_grad:
        raise ValueError(f"{op}: {'cos' if cos.requires_grad else 'sin'} requires grad, but tables get no gradient")


class RoPEFunction(Function):
    sharding = Sharding("rope", ("q", "k"), (), ("cos", "sin"))

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        unsqueeze_dim: int = 1,
        interleaved: bool = False,
        compute_in_fp32: bool = False,
    ) -> tuple[Tensor, Tensor]:
        ctx.options = {"unsqueeze_dim": unsqueeze_dim, "interleaved": interleaved, "compute_in_fp32": compute_in_fp32}
        outputs = rope.forward.on(backend_of(q, "rope: q"), q, k, cos, sin, **ctx.options)
        refuse_learned_tables("rope", cos, sin)
        ctx.save_for_backward(cos, sin)
        ctx.dtype = q.dtype
        mark_outputs(ctx, outputs, (q.requires_grad, k.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None = None) -> Any:
        cos, sin = ctx.saved_tensors
        needed = dq is not None and ctx.needs_input_grad[0], dk is not None and ctx.needs_input_grad[1]
        gradients = rope.backward.on(backend_of(cos), dq, dk, cos, sin, **ctx.options, dtype=ctx.dtype, needed=needed)
        return first_order(ctx, gradients, (dq, dk))


class RoPEOneFunction(RoPEFunction):
    """For a q that comes without a k."""

    sharding = None  # type: ignore[assignment]

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool, compute_in_fp32: bool
    ) -> Tensor:
        ctx.options = {"unsqueeze_dim": unsqueeze_dim, "interleaved": interleaved, "compute_in_fp32": compute_in_fp32}
        y = rope.forward_one(backend_of(x), x, cos, sin, **ctx.options)
        refuse_learned_tables("rope", cos, sin)
        ctx.save_for_backward(cos, sin)
        ctx.dtype = x.dtype
        return y
