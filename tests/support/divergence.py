"""`linear_divergence` as the tests see it."""

import math

import torch

import fusedops
from tests.support import head, loss_references
from tests.support.ops import Op

ALL_OPTIONS = {
    "temperature": 1.5,
    "softcap": 5.0,
    "logit_scale": 0.7,
    "teacher_softcap": 8.0,
    "teacher_logit_scale": 1.3,
}


def sample(tokens, width, classes, dtype=torch.float32, device="cpu", *, bias=True, masked=0.15, teacher_dtype=None):
    """The teacher is the wider."""
    student = head.sample(tokens, width, classes, dtype, device, bias=bias, ignored=masked)
    teacher = head.trained_only(head.sample(tokens, width + 16, classes, teacher_dtype or dtype, device, bias=bias), ())
    return {
        "hidden": student["hidden"],
        "weight": student["weight"],
        "teacher_hidden": teacher["hidden"],
        "teacher_weight": teacher["weight"],
        "mask": student["labels"] >= 0,
        "bias": student["bias"],
        "teacher_bias": teacher["bias"],
    }


def with_logits(student, teacher, dtype=torch.float32, device="cpu", tokens=1):
    """Inputs whose every token has exactly these logits. They are the biases, so `dbias` is the logits' gradient."""
    inputs = sample(tokens, 8, len(student), dtype, device, masked=0)
    for side, logits in (("", student), ("teacher_", teacher)):
        inputs[side + "hidden"].detach().zero_()
        inputs[side + "bias"].detach().copy_(torch.as_tensor(logits))
    return inputs


def mode_options(mode, inputs):
    """For each of `head.MODES`. A lone chunk is kept for any reduction, so "recomputed" is so only in fp16."""
    return head.mode_options(mode, {"labels": inputs["hidden"][..., 0]})


def fused(hidden, weight, teacher_hidden, teacher_weight, mask=None, bias=None, teacher_bias=None, **options):
    biases = {"bias": bias, "teacher_bias": teacher_bias}
    return fusedops.linear_divergence(hidden, weight, teacher_hidden, teacher_weight, mask, **biases, **options)


def _sides(
    hidden,
    weight,
    teacher_hidden,
    teacher_weight,
    mask=None,
    bias=None,
    teacher_bias=None,
    *,
    temperature=1.0,
    softcap=None,
    logit_scale=1.0,
    teacher_softcap=None,
    teacher_logit_scale=1.0,
    chunk_tokens=None,
):
    """(which tokens count, the student's z, the teacher's)."""
    counted = torch.ones_like(hidden[..., 0], dtype=torch.bool) if mask is None else mask != 0

    def z_of(hidden, weight, bias, *mapping):
        logits = head.logits_of(hidden.masked_fill(~counted[..., None], 0), weight, bias)
        return loss_references.mapped_logits(logits, *mapping) / temperature

    teacher = z_of(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap, teacher_logit_scale)
    return counted, z_of(hidden, weight, bias, softcap, logit_scale), teacher.detach()


def _kl(log_a, log_b):
    return (log_a.exp() * (log_a - log_b).masked_fill(log_a.isneginf(), 0)).sum(-1)


def divergence_of(z, teacher_z, beta):
    """By token. A class that is masked with -inf adds nothing to the KL of its own side."""
    log_p, log_q = z.log_softmax(-1), teacher_z.log_softmax(-1)
    if beta in (0, 1):
        return _kl(log_p, log_q) if beta else _kl(log_q, log_p)
    neither = log_p.isneginf() & log_q.isneginf()
    log_m = torch.logaddexp(log_p.masked_fill(neither, 0) + math.log1p(-beta), log_q + math.log(beta))
    return beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)


def _reference(*inputs, beta=0.5, reduction="mean", return_entropy=False, **options):
    counted, z, teacher_z = _sides(*inputs, **options)
    loss = divergence_of(z, teacher_z, beta).masked_fill(~counted, 0)
    if reduction != "none":
        loss = loss.sum() / counted.sum() if reduction == "mean" else loss.sum()
    return (loss, loss_references.entropy_of(z.detach()).masked_fill(~counted, 0)) if return_entropy else loss


def _terms(grads, hidden, weight, *others, beta=0.5, reduction="mean", return_entropy=False, **options):
    """See tests/support/terms.py. Each result sums probabilities times differences of their logarithms."""
    counted, z, teacher_z = _sides(hidden, weight, *others, **options)
    log_p, log_q = (each.log_softmax(-1).flatten(0, -2) for each in (z, teacher_z))
    p, q, rows = log_p.exp(), log_q.exp(), counted.reshape(-1, 1)
    log_m = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta)) if 0 < beta < 1 else None

    def sized(weights, log_a, log_b):
        """The 1 is for the sum of probabilities that each logarithm was normalised by."""
        return (weights * (log_a.abs() + log_b.abs() + 1)).nan_to_num(0, 0, 0)

    if log_m is None:
        own = sized(p if beta else q, log_p, log_q)
        losses = own.sum(-1, keepdim=True)
    else:
        own = (1 - beta) * sized(p, log_p, log_m)
        losses = (own + beta * sized(q, log_q, log_m)).sum(-1, keepdim=True)
    share = rows.double() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)
    scale = abs(options.get("logit_scale", 1.0)) / options.get("temperature", 1.0)
    dlogits = p + q if beta == 0 else own + p * own.sum(-1, keepdim=True)
    dlogits = dlogits * (share * scale * grads[0].abs().reshape(-1, 1)).masked_fill(~rows, 0)
    losses = (losses * share).reshape(counted.shape)
    return {
        "out0": losses if reduction == "none" else losses.sum(),
        "out1": (sized(p, log_p, log_p.new_zeros(())).sum(-1, keepdim=True) * rows).reshape(counted.shape),
        "dhidden": (dlogits @ weight.abs()).reshape(hidden.shape),
        "dweight": dlogits.T @ hidden.flatten(0, -2).abs().masked_fill(~rows, 0),
        "dbias": dlogits.sum(0),
    }


def _sample(tokens, width, dtype=torch.float32, device="cpu"):
    return sample(tokens, width, 203, dtype, device, masked=0)


DIVERGENCE = Op("linear_divergence", fused, _reference, _terms, _sample)
