"""Each label's log-probability under softmax(hidden @ weight.T + bias), and that distribution's entropy."""

from collections.abc import Sequence

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops import head as chunked
from fusedops.ops.checks import check_shape
from fusedops.ops.head import Gradients, Head
from fusedops.ops.linear_cross_entropy import checked, shaped_for
from fusedops.ops.loss_options import DEFAULT, Options

_NAME = "token_log_probs"


@for_any_array(_NAME, "hidden")
def forward(
    backend: Backend,
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    options: Options = DEFAULT,
    return_entropy: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[Array, Array | None]:
    """(log-probabilities, entropy)."""
    head = checked(backend, _NAME, Head(hidden, weight, bias, labels), chunk_tokens)
    results = chunked.empty_results(backend, head, return_entropy)
    chunked.forward_only(backend, head, options, chunk_tokens, results)
    return chunked.log_probs(backend, results), results.entropy


@for_any_array(_NAME, "hidden")
def backward(
    backend: Backend,
    dlog_probs: Array | None,
    dentropy: Array | None,
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    options: Options = DEFAULT,
    chunk_tokens: int | None = None,
    *,
    needed: Sequence[bool] = (True, True, True),
) -> Gradients:
    """(dhidden, dweight, dbias). The incoming gradients are fp32, in the labels' shape, or None for zeros."""
    for name, incoming in (("dlog_probs", dlog_probs), ("dentropy", dentropy)):
        if incoming is not None:
            check_shape(f"{_NAME}: {name}", incoming, tuple(hidden.shape[:-1]), "hidden")
    head = checked(backend, _NAME, Head(hidden, weight, bias, labels), chunk_tokens, dlog_probs, dentropy)
    needed = needed[0], needed[1], needed[2] and bias is not None
    gradients = chunked.recomputed_gradients(backend, head, options, chunk_tokens, dlog_probs, -1.0, dentropy, needed)
    return shaped_for(hidden, gradients)
