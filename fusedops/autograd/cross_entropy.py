from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, first_order, mark_outputs
from fusedops.ops import cross_entropy
from fusedops.ops.loss_options import DEFAULT, Options


class CrossEntropyFunction(Function):
    """(loss, entropy or None, predicted or None). Only the loss is differentiable. It is fp32, so autocast is moot."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        options: Options = DEFAULT,
        reduction: str = "mean",
        return_entropy: bool = False,
        return_predicted: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        backend, settings = backend_of(logits, "cross_entropy: logits"), (reduction, return_entropy, return_predicted)
        loss, entropy, predicted, normalisers, divisor = cross_entropy.forward.on(
            backend, logits, labels, options, *settings, for_backward=ctx.needs_input_grad[0]
        )
        ctx.save_for_backward(logits, labels, normalisers, divisor)
        ctx.options = options
        mark_outputs(ctx, (loss, entropy, predicted), (True, False, False))
        return loss, entropy, predicted

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, *unused: Tensor | None) -> Any:
        logits, labels, normalisers, divisor = ctx.saved_tensors
        if dloss is None:
            return first_order(ctx, (), ())
        dlogits = cross_entropy.backward.on(
            backend_of(logits), dloss, logits, labels, normalisers, divisor, ctx.options
        )
        return first_order(ctx, (dlogits,), (dloss, logits))
