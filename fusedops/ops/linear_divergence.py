"""The divergence between a student's head and a teacher's, with only one chunk of their logits in memory at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedops import _C
from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import head as chunked
from fusedops.ops.checks import check, check_shape, shape_of
from fusedops.ops.dense import as_matrix
from fusedops.ops.head import Flags, Gradients, Head, Kept, TokenResults
from fusedops.ops.linear_cross_entropy import shaped_for
from fusedops.ops.loss_options import (
    DEFAULT_DIVERGENCE,
    DivergenceOptions,
    Options,
    by_token,
    check_chunk_tokens,
    check_reduction,
    reduce,
)

_NAME = "linear_divergence"
CHUNK = 2048  # Both sides' logits then take the memory of a trained head's chunk.
MASKING = Options(ignore_index=_C.MASKED_LABEL)


class Teacher(NamedTuple):
    hidden: Array
    weight: Array
    bias: Array | None


class Call(NamedTuple):
    """Arguments that have been checked. Both `hidden`s are matrices, and the student's labels stand for the mask."""

    student: Head
    teacher: Teacher
    options: DivergenceOptions
    reduction: str
    chunk_tokens: int | None


def checked(
    backend: Backend,
    student: Sequence[Array | None],
    teacher: Teacher,
    mask: Array | None,
    reduction: str,
    chunk_tokens: int | None,
    dloss: Array | None = None,
) -> tuple[Head, Teacher]:
    """Refuses bad input, and returns the sides of a `Call`. `student` is (hidden, weight, bias)."""
    check_reduction(_NAME, reduction)
    check_chunk_tokens(_NAME, chunk_tokens)
    hidden, weight, bias = student
    shape, other = shape_of(f"{_NAME}: hidden", hidden), shape_of(f"{_NAME}: teacher_hidden", teacher.hidden)
    if not shape or not other or shape[:-1] != other[:-1]:
        shapes = f"hidden has shape {list(shape)} and teacher_hidden {list(other)}"
        raise ValueError(f"{_NAME}: {shapes}, but they must have a last dimension, and differ in no other")
    if mask is not None:
        check_shape(f"{_NAME}: mask", mask, shape[:-1], "hidden")
    hidden, teacher = as_matrix(hidden), Teacher(as_matrix(teacher.hidden), teacher.weight, teacher.bias)
    mask = by_token(mask)
    check(backend, _NAME, hidden, weight, bias, *teacher, mask, by_token(dloss))
    labels = backend.empty(hidden, shape[:-1], backend.int32)
    backend.kernels.mask_labels(mask, by_token(labels))
    return Head(hidden, weight, bias, labels), teacher


def _chunk_size(call: Call, needs_dweight: bool) -> int:
    hidden, chunk_tokens = call.student.hidden, call.chunk_tokens
    if chunk_tokens is None:  # A lone chunk needs no fp32 copy of dweight, which is as large as `width` more tokens.
        chunk_tokens = (
            CHUNK + hidden.shape[1] if needs_dweight and hidden.shape[0] <= CHUNK + hidden.shape[1] else CHUNK
        )
    return chunked.chunk_size(hidden, needs_dweight, chunk_tokens)


def _run(
    backend: Backend,
    call: Call,
    chunk: int,
    results: TokenResults,
    gradients: Gradients = (None, None, None),
    *,
    dlosses: Array | None = None,
    gain: float = 1.0,
    keep: bool = False,
) -> Kept:
    """Fills `results`, and the `gradients` of the sum of gain * dlosses * losses."""
    (hidden, weight, bias, labels), teacher = call.student, call.teacher
    state = chunked.empty_state(backend, hidden, weight.shape[0], chunk)
    teacher_logits = backend.empty(teacher.hidden, state.factors.shape)
    packed, parts, workspace, tf32 = chunked.scratch(backend, weight, chunk, True, gradients[0])
    teacher_packed, _, teacher_workspace, teacher_tf32 = chunked.scratch(backend, teacher.weight, chunk, True, None)
    inputs = hidden, weight, bias, by_token(labels), *teacher, by_token(dlosses), gain
    outputs = by_token(results.losses), by_token(results.entropy), *state, keep, teacher_logits, teacher_packed
    room = packed, parts, teacher_workspace if workspace is None else workspace, tf32 or teacher_tf32
    backend.kernels.head_divergence(*inputs, *outputs, *gradients, *room, *call.options)
    return state


def early_gain(like: Array, options: DivergenceOptions) -> float:
    """What gradients are multiplied by while the loss's own is unknown, so that small ones do not underflow fp16."""
    return 4096.0 / max(abs(options.logit_scale), 2.0**-20) if chunked.is_fp16(like) else 1.0


def _early_gradients(backend: Backend, call: Call, results: TokenResults, needed: Flags) -> Gradients:
    hidden, weight = call.student[:2]
    gradients = chunked.empty_gradients(backend, hidden, weight, needed, backend.float32, backend.float32)
    _run(backend, call, _chunk_size(call, needed[1]), results, gradients, gain=early_gain(hidden, call.options))
    return gradients


def forward_for(backend: Backend, call: Call, results: TokenResults, needed: Flags) -> Kept | Gradients:
    """Fills `results`, and returns what spares backward from making the logits again: nothing, if it must."""
    hidden, chunk = call.student.hidden, _chunk_size(call, needed[1])
    if any(needed) and hidden.shape[0] <= chunk and not chunked.is_fp16(hidden):
        return _run(backend, call, chunk, results, keep=True)
    if any(needed) and (call.reduction != "none" or chunked.only_hidden(needed)):
        return _early_gradients(backend, call, results, needed)
    _run(backend, call, chunk, results)
    return ()


def recomputed_gradients(backend: Backend, call: Call, dlosses: Array, needed: Flags) -> Gradients:
    """Of the sum of dlosses * losses."""
    (hidden, weight), chunk = call.student[:2], _chunk_size(call, needed[1])
    gradients = chunked.empty_late_gradients(backend, hidden, weight, chunk, needed)
    if any(needed):
        _run(backend, call, chunk, TokenResults(), gradients, dlosses=dlosses)
    return tuple([chunked.narrowed(backend, each, hidden.dtype) for each in gradients])


@for_any_array(_NAME, "hidden")
def forward(
    backend: Backend,
    hidden: Array,
    weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    teacher_bias: Array | None = None,
    options: DivergenceOptions = DEFAULT_DIVERGENCE,
    reduction: str = "mean",
    return_entropy: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[Array, Array | None]:
    """(loss, the student's entropy)."""
    teacher = Teacher(teacher_hidden, teacher_weight, teacher_bias)
    student, teacher = checked(backend, (hidden, weight, bias), teacher, mask, reduction, chunk_tokens)
    results = chunked.empty_results(backend, student, return_entropy)
    forward_for(backend, Call(student, teacher, options, reduction, chunk_tokens), results, (False, False, False))
    return reduce(backend, results.losses, student.labels, MASKING, reduction)[0], results.entropy


@for_any_array(_NAME, "hidden")
def backward(
    backend: Backend,
    dloss: Array,
    hidden: Array,
    weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    teacher_bias: Array | None = None,
    options: DivergenceOptions = DEFAULT_DIVERGENCE,
    reduction: str = "mean",
    chunk_tokens: int | None = None,
    *,
    needed: Sequence[bool] = (True, True, True),
) -> Gradients:
    """(dhidden, dweight, dbias). It makes the logits again.

    `dloss` is fp32, in the shape of the loss, and `options` come from `loss_options.make_divergence_options`.
    """
    check_reduction(_NAME, reduction)
    check_shape(f"{_NAME}: dloss", dloss, tuple(hidden.shape[:-1]) if reduction == "none" else (), "the loss")
    teacher = Teacher(teacher_hidden, teacher_weight, teacher_bias)
    student, teacher = checked(backend, (hidden, weight, bias), teacher, mask, reduction, chunk_tokens, dloss)
    call = Call(student, teacher, options, reduction, chunk_tokens)
    needed = needed[0], needed[1], needed[2] and bias is not None
    if reduction == "none" or not any(needed):
        return shaped_for(hidden, recomputed_gradients(backend, call, dloss, needed))
    results = chunked.empty_results(backend, student)
    early = _early_gradients(backend, call, results, needed)
    incoming = dloss, reduce(backend, results.losses, student.labels, MASKING, reduction)[1]
    gain = early_gain(hidden, options)
    return shaped_for(hidden, chunked.finished_gradients(backend, early, hidden.dtype, gain, incoming))
