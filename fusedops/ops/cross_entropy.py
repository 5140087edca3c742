"""Each token's cross-entropy from its logits, whose last dimension is the classes."""

from typing import NamedTuple

from fusedops.arrays import Array, Backend, for_any_array
from fusedops.ops.checks import shape_of
from fusedops.ops.loss_options import DEFAULT, Options, by_token, check_labels, check_reduction, reduce, token_results


class Results(NamedTuple):
    loss: Array
    entropy: Array | None
    predicted: Array | None
    normalisers: Array | None  # these two are for `backward`
    divisor: Array | None


@for_any_array("cross_entropy", "logits")
def forward(
    backend: Backend,
    logits: Array,
    labels: Array,
    options: Options = DEFAULT,
    reduction: str = "mean",
    return_entropy: bool = False,
    return_predicted: bool = False,
    *,
    for_backward: bool = True,
) -> Results:
    check_labels("cross_entropy", labels, logits, "logits")
    check_reduction("cross_entropy", reduction)
    losses, entropy, predicted = token_results(backend, logits, labels, return_entropy, return_predicted)
    labels = by_token(labels)
    normalisers = backend.empty(logits, (labels.shape[0], 2), backend.float32) if for_backward else None
    backend.kernels.cross_entropy_forward(
        logits, labels, by_token(losses), normalisers, by_token(entropy), by_token(predicted), *options
    )
    loss, divisor = reduce(backend, losses, labels, options, reduction)
    return Results(loss, entropy, predicted, normalisers, divisor)


@for_any_array("cross_entropy", "logits")
def backward(
    backend: Backend,
    dloss: Array,
    logits: Array,
    labels: Array,
    normalisers: Array,
    divisor: Array | None,
    options: Options = DEFAULT,
) -> Array:
    """dlogits. `dloss` is fp32, in the shape of the loss; `normalisers` and `divisor` are those of `forward`."""
    check_labels("cross_entropy", labels, logits, "logits")
    if shape_of("cross_entropy: dloss", dloss) not in ((), tuple(labels.shape)):
        raise ValueError(f"cross_entropy: dloss has shape {list(dloss.shape)} but must be [] or {list(labels.shape)}")
    dlosses = by_token(dloss) if dloss.ndim else dloss
    dlogits = backend.empty_like(logits)
    backend.kernels.cross_entropy_backward(logits, by_token(labels), normalisers, dlosses, divisor, dlogits, *options)
    return dlogits
