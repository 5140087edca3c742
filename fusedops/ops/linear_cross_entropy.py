"""The cross-entropy of hidden @ weight.T + bias, with only one chunk of tokens' logits in memory at a time."""

import math
from collections.abc import Sequence
from numbers import Integral

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import head as chunked
from fusedops.ops.dense import as_matrix
from fusedops.ops.head import Gradients, Head
from fusedops.ops.loss_options import DEFAULT, Options, check_labels, check_reduction, reduce
from fusedops.ops.operands import FLOATS, require_dtype, require_like, require_rank

_NAME = "linear_cross_entropy"


def checked(
    backend: Backend, op: str, hidden: Array, weight: Array, labels: Array, bias: Array | None, chunk_tokens: int | None
) -> Head:
    """Refuses bad input in the name of `op`."""
    check_labels(op, labels, hidden, "hidden")
    require_rank(f"{op}: weight", weight, 2, "classes, width")
    require_dtype(f"{op}: hidden", hidden, FLOATS)
    classes, width = weight.shape
    if width != hidden.shape[-1]:
        raise ValueError(f"{op}: weight has {width} columns but hidden has {hidden.shape[-1]}")
    if classes == 0 or width == 0:
        raise ValueError(f"{op}: weight has shape {list(weight.shape)} but must not be empty")
    tokens = math.prod(labels.shape)
    if not backend.traced and max(tokens, classes, width) >= 2**31:  # A trace leaves symbolic sizes to the kernel.
        raise ValueError(f"{op}: {tokens} tokens, {classes} classes and {width} columns must each be under 2^31")
    require_like(f"{op}: weight", weight, weight.shape, hidden.dtype, hidden, "hidden")
    require_like(f"{op}: labels", labels, labels.shape, None, hidden, "hidden")
    if bias is not None:
        require_like(f"{op}: bias", bias, (classes,), hidden.dtype, hidden, "hidden")
    if chunk_tokens is not None:
        if not isinstance(chunk_tokens, (int, Integral)) or isinstance(chunk_tokens, bool):
            raise TypeError(f"{op}: chunk_tokens must be an integer or None, not {type(chunk_tokens).__name__}")
        if chunk_tokens < 1:
            raise ValueError(f"{op}: chunk_tokens is {chunk_tokens} but must be at least 1")
    return Head(as_matrix(hidden), weight, bias, labels)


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
    head = checked(backend, _NAME, hidden, weight, labels, bias, chunk_tokens)
    check_reduction(_NAME, reduction)
    results = chunked.forward_only(backend, head, options, chunk_tokens, return_entropy, return_predicted)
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
    head = checked(backend, _NAME, hidden, weight, labels, bias, chunk_tokens)
    check_reduction(_NAME, reduction)
    require_like(
        f"{_NAME}: dloss", dloss, labels.shape if reduction == "none" else (), backend.float32, hidden, "hidden"
    )
    needed = needed[0], needed[1], needed[2] and bias is not None
    if reduction == "none" or not any(needed):
        gradients = chunked.recomputed_gradients(backend, head, options, chunk_tokens, dloss, 1.0, None, needed)
    else:
        chunk, gain = chunked.chunk_size(head.hidden, needed[1], chunk_tokens), chunked.early_gain(hidden, options)
        results = chunked.empty_results(backend, head)
        early = chunked.early_gradients(backend, head, options, chunk, results, gain, needed)
        _, divisor = reduce(backend, results.losses, labels, options, reduction)
        gradients = chunked.finished_gradients(backend, early, hidden.dtype, gain, dloss, divisor)
    return shaped_for(hidden, gradients)
