"""An attention block's projections, its norms of q and k, and their rotation, as one autograd node.

The kernels are those of the separate ops. What it saves is host time: their nodes, and six views' nodes between them.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.autograd.function import Casts, Function, first_order
from fusedops.ops import dense, norm_rope, rope


class QKVRoPEFunction(Function):
    """(q, k, v), each [batch, heads, tokens, width], in x's dtype, for plain tensors and no tracer.

    `parameters` are the weight and bias of each projection. Without `q_weight` there are no norms.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        width: int,
        options: dict[str, Any],
        casts: Casts,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        parameters, ctx.dtype = casts or parameters, torch.float32 if casts else None
        q, k, v = projected = dense.forward(DIRECT, x, parameters)
        for each in projected:  # In place, since a result that is a view could not be written to.
            batch, tokens, columns = each.shape
            each.as_strided_((batch, columns // width, tokens, width), (tokens * columns, width, columns, 1))
        normed = () if q_weight is None else (q, k, q_weight, k_weight)
        ctx.save_for_backward(x, *parameters[::2], *normed, cos, sin)
        ctx.options, ctx.materialize_grads = options, False
        if normed:
            return *norm_rope.forward.on(DIRECT, *normed, cos, sin, **options, dtype=x.dtype), v
        return *rope.forward.on(DIRECT, q, k, cos, sin, **options), v

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None, dv: Tensor | None) -> Any:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        backend, sources, dnorms = backend_of(saved[0]), (dq, dk, dv, *saved), [None, None]
        if len(saved) == 6:
            dq, dk = rope.backward.on(
                backend, dq, dk, *saved[4:], **ctx.options, needed=(dq is not None, dk is not None)
            )
        else:
            wanted = True, True, needed[1], needed[2]
            dq, dk, *dnorms = norm_rope.backward.on(backend, dq, dk, *saved[4:], **ctx.options, needed=wanted)
        dys = [None if each is None else each.transpose(1, 2).flatten(2) for each in (dq, dk, dv)]
        dx, *dparameters = dense.backward(backend, dys, saved[0], saved[1:4], (needed[0], *needed[8:]), ctx.dtype)
        return first_order(ctx, (dx, *dnorms, None, None, None, None, None, *dparameters), sources)
