"""The losses in eager PyTorch. They compute in fp32, or in float64 if that is what they are given."""

import torch
import torch.nn.functional as F


def mapped_logits(logits, softcap=None, logit_scale=1.0):
    z = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    return z if softcap is None else torch.tanh(z / softcap) * softcap


def entropy_of(z):
    """Differentiable, and a class that is masked with -inf adds nothing."""
    log_p = z.log_softmax(-1)
    return -(log_p.exp() * log_p.masked_fill(z.isneginf(), 0)).sum(-1)


def cross_entropy(
    logits,
    labels,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    logit_scale=1.0,
    z_loss=0.0,
    return_entropy=False,
    return_predicted=False,
):
    ignored = labels == ignore_index
    z = mapped_logits(logits.masked_fill(ignored[..., None], 0), softcap, logit_scale)
    loss = F.cross_entropy(
        z.reshape(labels.numel(), z.shape[-1]),
        labels.flatten().long(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).reshape(labels.shape)
    if z_loss:
        loss = loss + z_loss * z.logsumexp(-1).square().masked_fill(ignored, 0)
    if reduction != "none":
        loss = loss.sum() / (~ignored).sum() if reduction == "mean" else loss.sum()

    results = [loss]
    if return_entropy:
        results.append(entropy_of(z.detach()).masked_fill(ignored, 0))
    if return_predicted:
        results.append(z.argmax(-1).to(labels.dtype).masked_fill(ignored, -1))
    return tuple(results) if len(results) > 1 else loss
