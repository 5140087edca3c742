from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, first_order, leave_unused_gradients_none
from fusedops.ops import cross_entropy
from fusedops.ops.loss_options import DEFAULT, Options


class CrossEntropyFunction(Function):
    """(loss, entropy or None, predicted or None). Only the loss is differentiable."""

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
        loss, entropy, predicted, normalisers, divisor = cross_entropy.forward.on(
            backend_of(logits, "cross_entropy: logits"),
            logits,
            labels,
            options,
            reduction,
            return_entropy,
            return_predicted,
            for_backward=ctx.needs_input_grad[0],
        )
        ctx.save_for_backward(logits, labels, normalisers, divisor)
        ctx.options = options
        logged = [each for each in (entropy, predicted) if each is not None]
        leave_unused_gradients_none(ctx, logged, [False] * len(logged))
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


def apply(
    logits: Tensor, labels: Tensor, options: Options, reduction: str, return_entropy: bool, return_predicted: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Autocast changes nothing here: the arithmetic and the loss are fp32 already."""
    loss, entropy, predicted = call(
        CrossEntropyFunction, logits, labels, options, reduction, return_entropy, return_predicted
    )
    # Under Dynamo, the Function does not mark it as a constant.
    return loss, None if entropy is None else entropy.detach(), predicted
