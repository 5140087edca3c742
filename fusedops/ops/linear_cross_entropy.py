"""The cross-entropy of hidden @ weight.T + bias, with only one chunk of tokens' logits in memory at a time."""

from collections.abc import Sequence

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import head as chunked
from fusedops.ops.checks import check, check_shape
from fusedops.ops.dense import as_matrix
from fusedops.ops.head import Gradients, Head
from fusedops.ops.loss_options import (
    DEFAULT,
    Options,
    by_token,
    check_chunk_tokens,
    check_labels,
    check_reduction,
    reduce,
)

_NAME = "linear_cross_entropy"


def checked(
    backend: Backend, op: str, head: Head, chunk_tokens: int | None, dloss: Array = None, dentropy: Array = None
) -> Head:
    """Refuses bad input in the name of `op`. In the result, `hidden` is a matrix."""
    hidden, weight, bias, labels = head
    check_labels(op, labels, hidden, "hidden")
    hidden = as_matrix(hidden)
    check(backend, op, hidden, weight, bias, by_token(labels), by_token(dloss), by_token(dentropy))
    check_chunk_tokens(op, chunk_tokens)
    return Head(hidden, weight, bias, labels)


def shaped_for(hidden: Array, gradients: Gradients) -> Gradients:
    dhidden, dweight, dbias = gradients
    return None if dhidden is None else dhidden.reshape(hidden.shape), dweight, dbias


@for_any_array(_NAME, "hidden")
def forward(
    backend: Backend,
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    options: Options = DEFAULT,
    reduction: str = "mean",
    return_entropy: bool = False,
    return_predicted: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """(loss, entropy, predicted)."""
    head = checked(backend, _NAME, Head(hidden, weight, bias, labels), chunk_tokens)
    check_reduction(_NAME, reduction)
    results = chunked.empty_results(backend, head, return_entropy, return_predicted)
    chunked.forward_only(backend, head, options, chunk_tokens, results)
    return reduce(backend, results.losses, labels, options, reduction)[0], results.entropy, results.predicted


@for_any_array(_NAME, "hidden")
def backward(
    backend: Backend,
    dloss: Array,
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    options: Options = DEFAULT,
    reduction: str = "mean",
    chunk_tokens: int | None = None,
    *,
    needed: Sequence[bool] = (True, True, True),
) -> Gradients:
    """(dhidden, dweight, dbias). `dloss` is fp32, in the shape of the loss. It makes the logits again."""
    check_reduction(_NAME, reduction)
    check_shape(f"{_NAME}: dloss", dloss, tuple(hidden.shape[:-1]) if reduction == "none" else (), "the loss")
    head = checked(backend, _NAME, Head(hidden, weight, bias, labels), chunk_tokens, dloss)
    needed = needed[0], needed[1], needed[2] and bias is not None
    if reduction == "none" or not any(needed):
        gradients = chunked.recomputed_gradients(backend, head, options, chunk_tokens, dloss, 1.0, None, needed)
    else:
        chunk, results = chunked.chunk_size(head.hidden, needed[1], chunk_tokens), chunked.empty_results(backend, head)
        early = chunked.early_gradients(backend, head, options, chunk, results, needed)
        _, divisor = reduce(backend, results.losses, labels, options, reduction)
        gain = chunked.early_gain(hidden, options)
        gradients = chunked.finished_gradients(backend, early, hidden.dtype, gain, (dloss, divisor))
    return shaped_for(hidden, gradients)
