"""The public losses. On torch tensors they are differentiable; other arrays get the forward pass.

Labels have the leading shape of the logits or hidden states, and are not shifted. Losses, log-probabilities and
entropies are fp32.
"""

from typing import Any

from fusedops import ops
from fusedops.arrays import Array, is_torch
from fusedops.ops.loss_options import make_divergence_options, make_options


def _asked_for(*results: Array | None) -> Any:
    given = [each for each in results if each is not None]
    return tuple(given) if len(given) > 1 else given[0]


def cross_entropy(
    logits: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    return_entropy: bool = False,
    return_predicted: bool = False,
) -> Any:
    """The cross-entropy of z = softcap * tanh(logit_scale * logits / softcap), plus z_loss * logsumexp(z)^2.

    The classes are the last dimension. With a `return_` flag the result is a tuple: the loss, then each token's
    entropy, then its most likely class. Those two are not differentiable.
    """
    options = make_options("cross_entropy", ignore_index, reduction, label_smoothing, softcap, logit_scale, z_loss)
    arguments = logits, labels, options, reduction, return_entropy, return_predicted
    if is_torch(logits):
        import fusedops.autograd as adapter

        loss, entropy, predicted = adapter.function.call(adapter.CrossEntropyFunction, *arguments)
        return _asked_for(loss, None if entropy is None else entropy.detach(), predicted)  # Dynamo cannot mark it.
    return _asked_for(*ops.cross_entropy.forward(*arguments, for_backward=False)[:3])


def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    return_entropy: bool = False,
    return_predicted: bool = False,
    chunk_tokens: int | None = None,
) -> Any:
    """`cross_entropy` of hidden @ weight.T + bias, with the logits of at most `chunk_tokens` tokens in memory."""
    options = make_options(
        "linear_cross_entropy", ignore_index, reduction, label_smoothing, softcap, logit_scale, z_loss
    )
    arguments = hidden, weight, labels, bias, options, reduction, return_entropy, return_predicted, chunk_tokens
    if is_torch(hidden):
        import fusedops.autograd as adapter

        return _asked_for(*adapter.linear_cross_entropy.apply(*arguments))
    return _asked_for(*ops.linear_cross_entropy.forward(*arguments))


def token_log_probs(
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
) -> Any:
    """Each label's log-probability under the logits of `linear_cross_entropy`, and 0 for an ignored token.

    With `return_entropy` the result is (log-probabilities, entropy), and both are differentiable.
    """
    options = make_options("token_log_probs", ignore_index=ignore_index, softcap=softcap, logit_scale=logit_scale)
    arguments = hidden, weight, labels, bias, options, return_entropy, chunk_tokens
    if is_torch(hidden):
        import fusedops.autograd as adapter

        return _asked_for(*adapter.linear_cross_entropy.log_probs(*arguments))
    return _asked_for(*ops.token_log_probs.forward(*arguments))


def linear_divergence(
    hidden: Array,
    weight: Array,
    teacher_hidden: Array,
    teacher_weight: Array,
    mask: Array | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "mean",
    bias: Array | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_bias: Array | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    return_entropy: bool = False,
    chunk_tokens: int | None = None,
) -> Any:
    """The divergence between two heads' distributions, over the tokens where `mask` is true or nonzero.

    A `beta` of 0 is KL(teacher, student), 1 is KL(student, teacher), and between them is TRL's Jensen-Shannon. Each
    side's logits are those of `linear_cross_entropy`, over `temperature`. With `return_entropy` the result is (loss,
    the student's entropy by token). Only the loss is differentiable, and only for the student.
    """
    options = make_divergence_options(beta, temperature, softcap, logit_scale, teacher_softcap, teacher_logit_scale)
    arrays = hidden, weight, teacher_hidden, teacher_weight, mask, bias, teacher_bias
    arguments = *arrays, options, reduction, return_entropy, chunk_tokens
    if is_torch(hidden):
        import fusedops.autograd as adapter

        return _asked_for(*adapter.linear_divergence.apply(*arguments))
    return _asked_for(*ops.linear_divergence.forward(*arguments))
