"""`cross_entropy` as the tests see it."""

import torch

import fusedops
from tests.support import loss_references
from tests.support.ops import Op

ALL_OPTIONS = {"label_smoothing": 0.1, "softcap": 20.0, "logit_scale": 0.7, "z_loss": 1e-2}


def _terms(
    grads, logits, labels, *, ignore_index=-100, reduction="mean", softcap=None, logit_scale=1.0, z_loss=0.0, **options
):
    """The loss sums logsumexp(z) and a weighted -z; its gradient sums p and the negated weights."""
    counted = (labels != ignore_index)[..., None]
    z = loss_references.mapped_logits(logits.masked_fill(~counted, 0), softcap, logit_scale)
    smoothing, lse = options.get("label_smoothing", 0.0), z.logsumexp(-1, keepdim=True).abs()
    weights = torch.full_like(z, smoothing / z.shape[-1])
    weights.scatter_add_(-1, labels[..., None].long() * counted, torch.full_like(lse, 1 - smoothing))
    share = counted.double() / (counted.sum() if reduction == "mean" else 1)
    p, size = z.softmax(-1), z.abs().nan_to_num(posinf=0)
    loss = (share * (lse + z_loss * lse**2 + (weights * size).sum(-1, keepdim=True))).squeeze(-1)
    return {
        "out0": loss if reduction == "none" else loss.sum(),
        "out1": lse.squeeze(-1) + (p * size).sum(-1),
        "dlogits": (logit_scale * grads[0][..., None] * share).abs() * (p * (1 + 2 * z_loss * lse) + weights),
    }


def _sample(tokens, classes, dtype=torch.float32, device="cpu"):
    """Logits of a spread of 3. The labels include the first class and the last, and every fifth is ignored."""
    logits, labels = 3 * torch.randn(tokens, classes), torch.randint(classes, (tokens,))
    labels[:1], labels[1:2], labels[2::5] = 0, classes - 1, -100
    return {"logits": logits.to(device, dtype).requires_grad_(), "labels": labels.to(device)}


CROSS_ENTROPY = Op("cross_entropy", fusedops.cross_entropy, loss_references.cross_entropy, _terms, _sample)
