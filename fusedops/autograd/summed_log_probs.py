"""Log-probabilities by token, for a caller that will probably only add them up.

If every token gets the same gradient, forward can do the work of a summed loss, and backward need not make the logits
again. Backward waits for the device to check that, so this is for eager callers that synchronise anyway. A frozen
head needs neither the guess nor the wait.
"""

from torch import Tensor

from fusedops.autograd.function import call
from fusedops.autograd.linear_cross_entropy import TokenLossesFunction, prepared
from fusedops.ops.loss_options import Options


class SumGuess:
    """Whether the last backward pass was that of a sum. A wrong guess costs time, and changes only rounding."""

    def __init__(self) -> None:
        self.summed = True

    def gradient_of_sum(self, dlog_probs: Tensor | None, dentropy: Tensor | None) -> Tensor | None:
        """The gradient of the summed loss, if these are the gradients of one. It decides the next guess."""
        self.summed = dlog_probs is not None and dentropy is None and bool((dlog_probs == dlog_probs[0]).all())
        return -dlog_probs[0].detach() if dlog_probs is not None and self.summed else None


def apply(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, options: Options, guess: SumGuess | None
) -> tuple[Tensor, Tensor, Tensor]:
    """(log-probabilities, entropy, predicted), for `hidden` [tokens, width]. Without a `guess`, nothing waits."""
    head, needed = prepared("token_log_probs", hidden, weight, labels, bias, None)
    guess = guess if len(hidden) else None
    return call(TokenLossesFunction, *head, options, True, True, True, None, needed, guess)
