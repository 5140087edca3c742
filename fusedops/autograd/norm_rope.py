from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, Sharding, first_order, mark_outputs
from fusedops.autograd.rope import refuse_learned_tables
from fusedops.ops import norm_rope


class NormRoPEFunction(Function):
    sharding = Sharding("norm_rope", ("q", "k"), ("q_weight", "k_weight"), ("cos", "sin"), heads_option=3)

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        eps: float = 1e-6,
        offset: float = 0.0,
        weight_in_fp32: bool = False,
        unsqueeze_dim: int = 1,
        interleaved: bool = False,
        compute_in_fp32: bool = False,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {
            "eps": eps,
            "offset": offset,
            "weight_in_fp32": weight_in_fp32,
            "unsqueeze_dim": unsqueeze_dim,
            "interleaved": interleaved,
            "compute_in_fp32": compute_in_fp32,
        }
        outputs = norm_rope.forward.on(
            backend_of(q, "norm_rope: q"), q, k, q_weight, k_weight, cos, sin, **options, dtype=dtype
        )
        refuse_learned_tables("norm_rope", cos, sin)
        ctx.save_for_backward(q, k, q_weight, k_weight, cos, sin)
        ctx.options = options
        mark_outputs(ctx, outputs, (_is_trained(q, q_weight), _is_trained(k, k_weight)))
        return outputs

    @staticmethod
    def backward(ctx: Any, dq_out: Tensor | None, dk_out: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        gradients = norm_rope.backward.on(
            backend_of(saved[0]), dq_out, dk_out, *saved, **ctx.options, needed=ctx.needs_input_grad
        )
        return first_order(ctx, gradients, (dq_out, dk_out, *saved))


def _is_trained(x: Tensor, weight: Tensor | None) -> bool:
    return x.requires_grad or (weight is not None and weight.requires_grad)
