"""`linear_cross_entropy` and `token_log_probs` as the tests see them."""

import pytest
import torch
import torch.nn.functional as F

import fusedops
from tests.support import loss_references
from tests.support.memory import arguments_of
from tests.support.ops import Op

# (tokens, width, classes). On the GPU: several ragged tiles each way, and enough classes to split dhidden's sums.
SIZES = {"cpu": (45, 24, 203), "cuda": (300, 136, 4099)}

# The ways to the gradients. In fp16 nothing is kept, so "kept" forms them in forward, from one chunk.
MODES = ("kept", "formed", "recomputed", "recomputed_in_chunks")
each_mode = pytest.mark.parametrize("mode", MODES)

TRAINABLE = ("hidden", "weight", "bias")


def mode_options(mode, inputs):
    """Where there are chunks there are three, and the last is short."""
    chunks = {"chunk_tokens": max(inputs["labels"].numel() * 2 // 5, 1)}
    unreduced = {"reduction": "none"}
    return {"kept": {}, "formed": chunks, "recomputed": unreduced, "recomputed_in_chunks": unreduced | chunks}[mode]


def sample(tokens, width, classes, dtype=torch.float32, device="cpu", *, bias=True, ignored=0.15):
    """Logits with a deviation of about 2. The values are the same on every device."""
    values = {"hidden": torch.randn(tokens, width), "weight": torch.randn(classes, width) * 2 / width**0.5}
    values["labels"] = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100)
    values["bias"] = torch.randn(classes) if bias else None
    return placed(values, dtype, device)


def placed(values, dtype, device):
    """Trainable tensors of `dtype`, and the labels, on `device`."""

    def place(name, value):
        tensor = torch.as_tensor(value).detach().to(device)
        return tensor if name == "labels" else tensor.to(dtype).requires_grad_()

    names = ("hidden", "weight", "labels", "bias")
    return {name: None if values.get(name) is None else place(name, values[name]) for name in names}


def usual_sample(device, dtype=torch.bfloat16, **options):
    return sample(*SIZES[device], dtype, device, **options)


def trained_only(inputs, names):
    return {name: t if t is None or name in names else t.detach() for name, t in inputs.items()}


def logits_of(hidden, weight, bias):
    """From dense operands: for other layouts, `F.linear` may round once more before it adds the bias."""
    weight, bias = weight.contiguous(), None if bias is None else bias.contiguous()
    rows, (classes, width) = hidden.reshape(-1, hidden.shape[-1]), weight.shape
    logits = F.linear(rows, weight, bias)
    if logits.is_cuda and logits.itemsize == 2 and classes % 8 and not width % 8:
        # For such a vocabulary cuBLAS may round each part of a sum, too. With whole packets it rounds once.
        padded = F.pad(weight, (0, 0, 0, -classes % 8)), None if bias is None else F.pad(bias, (0, -classes % 8))
        logits.detach().copy_(F.linear(rows, *padded).detach()[:, :classes])
    return logits.reshape(*hidden.shape[:-1], weight.shape[0])


def _loss(hidden, weight, labels, bias=None, *, chunk_tokens=None, **options):
    return loss_references.cross_entropy(logits_of(hidden, weight, bias), labels, **options)


def _log_probs(hidden, weight, labels, bias=None, *, return_entropy=False, ignore_index=-100, **options):
    options.pop("chunk_tokens", None)
    logits = logits_of(hidden, weight, bias)
    log_probs = -loss_references.cross_entropy(logits, labels, reduction="none", ignore_index=ignore_index, **options)
    if not return_entropy:
        return log_probs
    entropy = loss_references.entropy_of(loss_references.mapped_logits(logits, **options))
    return log_probs, entropy.masked_fill(labels == ignore_index, 0)


def _terms(
    grads,
    hidden,
    weight,
    labels,
    bias=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    logit_scale=1.0,
    z_loss=0.0,
    dentropy=None,
    **unused,
):
    """See tests/support/terms.py."""
    rows, counted = hidden.reshape(-1, hidden.shape[-1]), (labels != ignore_index).reshape(-1, 1)
    z = loss_references.mapped_logits(F.linear(rows, weight, bias), softcap, logit_scale)
    lse, p = z.logsumexp(-1, keepdim=True), z.softmax(-1)
    depth = (z - lse).abs_()
    entropy = (p * depth).sum(-1, keepdim=True)
    del z
    # How much each logit weighs in its token's loss, and the magnitudes that were summed into that logit.
    weights = p * (1 + 2 * z_loss * lse.abs()) + label_smoothing / len(weight)
    weights.scatter_add_(1, labels.reshape(-1, 1).long() * counted, torch.full_like(lse, 1 - label_smoothing))
    summed = abs(logit_scale) * F.linear(rows.abs(), weight.abs(), None if bias is None else bias.abs())

    share = 1 / counted.sum().clamp(min=1).double() if reduction == "mean" else 1
    losses = (((weights * summed).sum(-1, keepdim=True) + lse.abs()) * counted * share).reshape(labels.shape)
    dlogits = weights * (0 if grads[0] is None else grads[0].abs().reshape(-1, 1) * share)
    if dentropy is not None:
        dlogits += dentropy.abs().reshape(-1, 1) * p * (depth + entropy)
    dlogits *= counted * abs(logit_scale)
    return {
        "out0": losses if reduction == "none" else losses.sum(),
        "out1": (entropy * counted).reshape(labels.shape),
        "dhidden": (dlogits @ weight.abs()).reshape(hidden.shape),
        "dweight": dlogits.T @ rows.abs(),
        "dbias": dlogits.sum(0),
    }


def _log_prob_terms(grads, *inputs, **options):
    return _terms(grads, *inputs, reduction="none", dentropy=grads[1] if len(grads) > 1 else None, **options)


LOSS = Op("linear_cross_entropy", fusedops.linear_cross_entropy, _loss, _terms)
LOG_PROBS = Op("token_log_probs", fusedops.token_log_probs, _log_probs, _log_prob_terms)


def grads_for(inputs, reduction="mean", return_entropy=False, **unused):
    """Incoming gradients for `LOSS`, without running its reference."""
    labels = inputs["labels"]
    first = torch.randn(labels.shape if reduction == "none" else ()).to(labels.device)
    return [first, None] if return_entropy else [first]


def count_gemms(launches):
    """Those that the head's kernels among `recorded_launches` run for each chunk."""
    for_logits = {"head_loss": 1, "head_divergence": 2, "head_gradients_of_kept": 0}
    heads = [(for_logits[launch[0]], arguments_of(launch)) for launch in launches if launch[0] in for_logits]
    return sum(count + (given["dhidden"] is not None) + (given["dweight"] is not None) for count, given in heads)
