"""Log-probabilities by token, for a caller that will probably only add them up.

If every token gets the same gradient, forward can do the work of a summed loss, and backward need not make the logits
again. Backward waits for the device to check that, so this is for eager callers that synchronise anyway.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, first_order
from fusedops.autograd.linear_cross_entropy import mark_outputs, prepared
from fusedops.ops import head as chunked
from fusedops.ops.head import Head, Kept
from fusedops.ops.loss_options import Options


class SumGuess:
    """Whether the last backward pass was that of a sum. A wrong guess costs time, and changes only rounding."""

    def __init__(self) -> None:
        self.summed = True


class SummedLogProbsFunction(Function):
    """(log-probabilities, entropy, predicted). Without a `guess`, no sum is expected and nothing waits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Options,
        guess: SumGuess | None,
        needed: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        backend, head = backend_of(hidden), Head(hidden, weight, bias, labels)
        ctx.options, ctx.needed = options, needed
        ctx.guess = guess if len(hidden) else None
        early: Sequence[Tensor | None] = ()
        if ctx.guess is not None and ctx.guess.summed and any(needed):
            chunk = chunked.chunk_size(hidden, needed[1], None)
            results = chunked.empty_results(backend, head, True, True)
            ctx.kept = chunked.can_keep(hidden, chunk)
            if ctx.kept:
                early = chunked.run(backend, head, options, chunk, results, keep=True)
            else:
                ctx.gain = chunked.early_gain(hidden, options)
                early = chunked.early_gradients(backend, head, options, chunk, results, ctx.gain, needed)
        else:
            results = chunked.forward_only(backend, head, options, None, True, True)
        ctx.save_for_backward(*head, *early)
        outputs = chunked.scaled(backend, results.losses, None, -1.0), results.entropy, results.predicted
        mark_outputs(ctx, outputs, (True, True, False))
        return outputs

    @staticmethod
    def backward(ctx: Any, dlog_probs: Tensor | None, dentropy: Tensor | None, _: Tensor | None) -> Any:
        hidden, weight, bias, labels, *early = ctx.saved_tensors
        backend, head = backend_of(hidden), Head(hidden, weight, bias, labels)
        dloss = None
        if ctx.guess is not None:
            if dlog_probs is not None and dentropy is None and (dlog_probs == dlog_probs[0]).all():
                dloss = -dlog_probs[0].detach()
            ctx.guess.summed = dloss is not None
        if dloss is None or not early:
            gradients = chunked.recomputed_gradients(
                backend, head, ctx.options, None, dlog_probs, -1.0, dentropy, ctx.needed
            )
        elif ctx.kept:
            kept, incoming = Kept(*early), (dloss, None)
            dweight, dbias = chunked.kept_parameter_gradients(backend, hidden, weight, kept, incoming, ctx.needed)
            dhidden = chunked.kept_hidden_gradient(backend, weight, kept, incoming) if ctx.needed[0] else None
            gradients = dhidden, dweight, dbias
        else:
            gradients = chunked.finished_gradients(backend, early, hidden.dtype, ctx.gain, dloss, None)
        return first_order(ctx, gradients, (dlog_probs, dentropy, hidden, weight, bias))


def apply(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, options: Options, guess: SumGuess | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For `hidden` [tokens, width] and `labels` [tokens]."""
    head, needed = prepared("token_log_probs", hidden, weight, labels, bias, None)
    return call(SummedLogProbsFunction, *head, options, guess, needed)
