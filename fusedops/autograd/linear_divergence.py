"""A student's head, a teacher's, and their divergence."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.autograd.function import Function, call, cast_for_gemm, first_order, gemm_operands, mark_outputs, snapshot
from fusedops.autograd.linear_cross_entropy import needed_gradients
from fusedops.ops import head as chunked
from fusedops.ops import linear_divergence as op
from fusedops.ops.head import Gradients, Head, Kept
from fusedops.ops.linear_divergence import MASKING, Call, Teacher
from fusedops.ops.loss_options import DivergenceOptions, by_token, reduce


class LinearDivergenceFunction(Function):
    """(loss, entropy, anchor), from the fields of a `Call`. The anchor is as in `LinearCrossEntropyFunction`.

    Backward starts from a lone chunk that forward kept, or from the gradients that it computed. Only results by token,
    from several chunks of a trained head, leave it to make the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        options: DivergenceOptions,
        reduction: str,
        chunk_tokens: int | None,
        return_entropy: bool,
        needed: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        student, teacher = Head(hidden, weight, bias, labels), Teacher(teacher_hidden, teacher_weight, teacher_bias)
        backend = backend_of(hidden)
        results = chunked.empty_results(backend, student, return_entropy)
        early = op.forward_for(backend, Call(student, teacher, options, reduction, chunk_tokens), results, needed)
        ctx.options, ctx.reduction, ctx.chunk_tokens, ctx.needed = options, reduction, chunk_tokens, needed
        ctx.kept, ctx.recomputes = isinstance(early, Kept), len(early) == 0
        loss, divisor = reduce(backend, results.losses, labels, MASKING, reduction)
        anchor = backend.empty(hidden, (0,))
        operands = gemm_operands(ctx, hidden, weight) if ctx.kept else ()
        saved = (hidden, weight, bias, *teacher) if ctx.recomputes else (*operands, *early)
        ctx.save_for_backward(anchor, divisor, labels, *saved)
        outputs = loss, results.entropy, anchor
        mark_outputs(ctx, outputs, (True, False, True))
        return outputs

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, *unused: Tensor | None) -> Any:
        if dloss is None:
            return first_order(ctx, (), ())
        anchor, divisor, labels, *saved = ctx.saved_tensors
        backend, dtype, gain = backend_of(dloss), anchor.dtype, op.early_gain(anchor, ctx.options)
        gradients: Gradients
        if ctx.kept:
            hidden, weight, *state = saved
            incoming = by_token(dloss), divisor
            gradients = chunked.kept_gradients(backend, hidden, weight, Kept(*state), incoming, ctx.needed)
        elif ctx.recomputes:
            hidden, weight, bias, *teacher = saved
            sides = Head(hidden, weight, bias, labels), Teacher(*teacher)
            again = Call(*sides, ctx.options, ctx.reduction, ctx.chunk_tokens)
            gradients = op.recomputed_gradients(backend, again, dloss, ctx.needed)
        elif ctx.reduction == "none":
            masked = MASKING.ignore_index
            gradients = (chunked.scaled_directions(backend, saved[0], dtype, 1 / gain, dloss, labels, masked),)
        else:
            gradients = chunked.finished_gradients(backend, saved, dtype, gain, (dloss, divisor))
        return first_order(ctx, gradients, (dloss, anchor))


def apply(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    teacher_bias: Tensor | None,
    options: DivergenceOptions,
    reduction: str,
    return_entropy: bool,
    chunk_tokens: int | None,
) -> tuple[Tensor, Tensor | None]:
    """(loss, entropy)."""
    given = teacher_hidden, teacher_weight, teacher_bias
    constants = [each.detach() if isinstance(each, Tensor) else each for each in given]
    cast = cast_for_gemm(hidden, weight, bias, *constants)
    backend = backend_of(cast[0], "linear_divergence: hidden")
    student, teacher = op.checked(backend, cast[:3], Teacher(*cast[3:]), mask, reduction, chunk_tokens)
    if reduction == "none":  # Backward may read it, and a teacher often runs under `inference_mode` or reuses a buffer.
        teacher = Teacher(snapshot(teacher.hidden, *student[:3]), teacher.weight, teacher.bias)
    rest = options, reduction, chunk_tokens, return_entropy, needed_gradients(student)
    loss, entropy, _ = call(LinearDivergenceFunction, *student, *teacher, *rest)
    return loss, None if entropy is None else entropy.detach()  # Dynamo cannot mark it as a constant.
