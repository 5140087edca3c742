"""The head and its loss. Both Functions take `hidden` as a matrix, and arrays that have been checked.

They are told which gradients are `needed`: `ctx.needs_input_grad` is true under `no_grad` too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, gemm_operands, mark_outputs, snapshot
from fusedops.ops import head as chunked
from fusedops.ops import linear_cross_entropy as op
from fusedops.ops.head import Gradients, Head, Kept
from fusedops.ops.loss_options import Options, reduce


class LinearCrossEntropyFunction(Function):
    """(loss, entropy, predicted, anchor) for a mean or a sum, in three GEMMs.

    If the tokens fit in one chunk, that is saved for backward. Otherwise forward computes the gradients, and saves
    those. The inputs may then go unsaved, so the empty `anchor` stands for them: it makes a second derivative raise.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Options,
        reduction: str,
        return_entropy: bool,
        return_predicted: bool,
        chunk_tokens: int | None,
        needed: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        backend, head = backend_of(hidden), Head(hidden, weight, bias, labels)
        results = chunked.empty_results(backend, head, return_entropy, return_predicted)
        early = chunked.forward_of_sum(backend, head, options, chunk_tokens, results, needed)
        ctx.options, ctx.needed, ctx.kept = options, needed, isinstance(early, Kept)
        anchor = backend.empty(hidden, (0,))
        loss, divisor = reduce(backend, results.losses, labels, options, reduction)
        ctx.save_for_backward(divisor, anchor, *(gemm_operands(ctx, hidden, weight) if ctx.kept else ()), *early)
        outputs = loss, results.entropy, results.predicted, anchor
        mark_outputs(ctx, outputs, (True, False, False, True))
        return outputs

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, *unused: Tensor | None) -> Any:
        if dloss is None:
            return first_order(ctx, (), ())
        backend = backend_of(dloss)
        if ctx.kept:
            divisor, anchor, hidden, weight, *state = ctx.saved_tensors
            kept, incoming = Kept(*state), (dloss, divisor)
            dweight = dbias = None
            if any(ctx.needed[1:]):
                dweight, dbias = chunked.kept_parameter_gradients(backend, hidden, weight, kept, incoming, ctx.needed)
            if not backend.traced and not torch.is_grad_enabled():
                ctx.maybe_clear_saved_tensors()  # unless the graph is retained
                hidden = None
            dhidden = chunked.kept_hidden_gradient(backend, weight, kept, incoming) if ctx.needed[0] else None
            return first_order(ctx, (dhidden, dweight, dbias), (dloss, anchor))
        divisor, anchor, *early = ctx.saved_tensors
        gain = chunked.early_gain(anchor, ctx.options)
        gradients = chunked.finished_gradients(backend, early, anchor.dtype, gain, (dloss, divisor))
        return first_order(ctx, gradients, (dloss, anchor))


class TokenLossesFunction(Function):
    """(losses, entropy, predicted), by token. `as_log_probs` negates the losses and gives the entropy a gradient.

    Each token's incoming gradient is needed before anything is summed over tokens, so backward makes the logits again.
    A `guess` can avoid that: see summed_log_probs.py. A frozen head has no such sum: forward computes each token's
    direction, and backward scales it, unless the entropy has a gradient too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: Options,
        as_log_probs: bool,
        return_entropy: bool,
        return_predicted: bool,
        chunk_tokens: int | None,
        needed: Sequence[bool],
        guess: Any,
    ) -> tuple[Tensor | None, ...]:
        backend, head = backend_of(hidden), Head(hidden, weight, bias, labels)
        results = chunked.empty_results(backend, head, return_entropy, return_predicted)
        early: Sequence[Tensor | None] = ()
        # A tracer gives an unused entropy a gradient of zeros, so its directions would never serve.
        ctx.directed = chunked.only_hidden(needed) and not (backend.traced and as_log_probs and return_entropy)
        if ctx.directed:
            chunk = chunked.chunk_size(hidden, False, chunk_tokens)
            early = chunked.early_gradients(backend, head, options, chunk, results, needed)[:1]
        elif guess is not None and guess.summed and any(needed):
            early = chunked.forward_of_sum(backend, head, options, chunk_tokens, results, needed)
        else:
            chunked.forward_only(backend, head, options, chunk_tokens, results)
        ctx.save_for_backward(*head, *early)
        ctx.options, ctx.as_log_probs, ctx.chunk_tokens, ctx.needed = options, as_log_probs, chunk_tokens, needed
        ctx.guess, ctx.kept = guess, isinstance(early, Kept)
        values = chunked.log_probs(backend, results) if as_log_probs else results.losses
        mark_outputs(ctx, results, (True, as_log_probs, False))
        return values, results.entropy, results.predicted

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None, dentropy: Tensor | None, _: Tensor | None) -> Any:
        if dlosses is None and dentropy is None:
            return first_order(ctx, (), ())
        hidden, weight, bias, labels, *early = ctx.saved_tensors
        backend, head = backend_of(hidden), Head(hidden, weight, bias, labels)
        gain, dentropy = (-1.0, dentropy) if ctx.as_log_probs else (1.0, None)
        dloss = None if ctx.guess is None or ctx.directed else ctx.guess.gradient_of_sum(dlosses, dentropy)
        early_gain = chunked.early_gain(hidden, ctx.options)
        gradients: Gradients
        if ctx.directed and dentropy is None:
            gain, ignored = gain / early_gain, ctx.options.ignore_index
            gradients = (chunked.scaled_directions(backend, early[0], hidden.dtype, gain, dlosses, labels, ignored),)
        elif dloss is None or not early:
            gradients = chunked.recomputed_gradients(
                backend, head, ctx.options, ctx.chunk_tokens, dlosses, gain, dentropy, ctx.needed
            )
        elif ctx.kept:
            gradients = chunked.kept_gradients(backend, hidden, weight, Kept(*early), (dloss, None), ctx.needed)
        else:
            gradients = chunked.finished_gradients(backend, early, hidden.dtype, early_gain, (dloss, None))
        return first_order(ctx, gradients, (dlosses, dentropy, hidden, weight, bias))


def prepared(
    name: str, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, chunk_tokens: int | None
) -> tuple[Head, tuple[bool, ...]]:
    hidden, weight, bias = cast_for_gemm(hidden, weight, bias)
    head = op.checked(backend_of(hidden, name + ": hidden"), name, Head(hidden, weight, bias, labels), chunk_tokens)
    return head, needed_gradients(head)


def needed_gradients(head: Head) -> tuple[bool, ...]:
    if torch.jit.is_tracing():  # Later calls may need any gradient.
        return True, True, head.bias is not None
    return tuple([torch.is_grad_enabled() and each is not None and each.requires_grad for each in head[:3]])


def _for_recomputing(head: Head, needed: Sequence[bool]) -> Head:
    """With copies of the inputs that an eager head would not save, since the caller may write to those."""
    hidden, weight, bias, labels = head
    hidden = hidden if needed[1] else snapshot(hidden, weight, bias)
    weight = weight if needed[0] else snapshot(weight, bias)
    return Head(hidden, weight, snapshot(bias, hidden, weight), labels)


def apply(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    options: Options,
    reduction: str,
    return_entropy: bool,
    return_predicted: bool,
    chunk_tokens: int | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(loss, entropy, predicted)."""
    head, needed = prepared("linear_cross_entropy", hidden, weight, labels, bias, chunk_tokens)
    rest = return_entropy, return_predicted, chunk_tokens, needed
    if reduction == "none":
        head = _for_recomputing(head, needed)
        loss, entropy, predicted = call(TokenLossesFunction, *head, options, False, *rest, None)
    else:
        loss, entropy, predicted, _ = call(LinearCrossEntropyFunction, *head, options, reduction, *rest)
    return loss, None if entropy is None else entropy.detach(), predicted  # Dynamo cannot mark it as a constant.


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    options: Options,
    return_entropy: bool,
    chunk_tokens: int | None,
) -> tuple[Tensor, Tensor | None]:
    """(log-probabilities, entropy)."""
    head, needed = prepared("token_log_probs", hidden, weight, labels, bias, chunk_tokens)
    head = _for_recomputing(head, needed)
    return call(TokenLossesFunction, *head, options, True, return_entropy, False, chunk_tokens, needed, None)[:2]
