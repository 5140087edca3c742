"""The losses' kernels."""

import pytest
import torch

import fusedops
from tests.sanitize.checks import MARKS, check_on
from tests.support import divergence, loss_references
from tests.support.head import LOG_PROBS, LOSS, MODES, mode_options, sample, trained_only
from tests.support.ops import Op, each_dtype

pytestmark = MARKS

# The row kernel is compiled with and without a cap, and with and without the sums that only some options need.
VARIANTS = ({}, {"softcap": 5.0}, {"label_smoothing": 0.1}, {"softcap": 5.0, "z_loss": 0.01, "return_entropy": True})


def _logit_terms(grads, logits, labels, **options):
    """Those of a head whose bias is one token's logits."""
    nothing = logits.new_zeros(1, 1), logits.new_zeros(logits.shape[1], 1)
    rows = [LOSS.terms([grads[0][i]], *nothing, labels[i, None], row, **options) for i, row in enumerate(logits)]
    terms = {name: torch.cat([row[name] for row in rows]) for name in ("out0", "out1")}
    return terms | {"dlogits": torch.stack([row["dbias"] for row in rows])}


CROSS_ENTROPY = Op("cross_entropy", fusedops.cross_entropy, loss_references.cross_entropy, _logit_terms)


@each_dtype
def test_cross_entropy(kernel_device, dtype):
    """A row for part of a warp, a warp, and a block."""
    for classes in (7, 203, 1000, 20011):
        labels = torch.randint(classes, (11,))
        labels[::4] = -100
        inputs = {"logits": torch.randn(11, classes).to(dtype).requires_grad_(), "labels": labels}
        for options in VARIANTS:
            check_on(kernel_device, CROSS_ENTROPY, inputs, reduction="none", **options)
    logits, labels = inputs["logits"].detach().to(kernel_device), labels.to(kernel_device)
    for each in (labels, labels.int()):
        loss, predicted = fusedops.cross_entropy(logits, each, return_predicted=True)
        assert loss.cpu().isfinite()
        assert (predicted.cpu()[::4] == -1).all()


@each_dtype
@pytest.mark.parametrize(("width", "classes"), [(41, 203), (72, 4099), (4104, 72)])
def test_each_way_to_the_gradients(kernel_device, dtype, width, classes):
    inputs = sample(140, width, classes, dtype, ignored=0.3)
    for mode in MODES:
        check_on(kernel_device, LOSS, inputs, **mode_options(mode, inputs))


def test_dhidden_rounded_in_place(kernel_device, monkeypatch):
    monkeypatch.setattr(fusedops.ops.head, "_BUSY_TILES", 1)
    check_on(kernel_device, LOSS, sample(140, 72, 200, torch.bfloat16, ignored=0.3))


def test_options_and_frozen_inputs(kernel_device):
    inputs = sample(140, 72, 300, torch.bfloat16)
    for options in VARIANTS[1:]:
        check_on(kernel_device, LOSS, inputs, **options)
    check_on(kernel_device, LOG_PROBS, inputs, return_entropy=True, chunk_tokens=60)
    check_on(kernel_device, LOSS, {**inputs, "bias": None, "labels": inputs["labels"].int()})
    for names in ((), ["hidden"], ["weight"], ["bias"]):
        check_on(kernel_device, LOSS, trained_only(inputs, names))


def test_a_chunk_that_is_done_again(kernel_device):
    """A label far below the other logits overflows the exponentials that are taken relative to it."""
    inputs = sample(140, 72, 300, torch.bfloat16)
    inputs["bias"].detach()[3], inputs["labels"][7] = -100, 3
    for mode in ("kept", "formed"):
        check_on(kernel_device, LOSS, inputs, **mode_options(mode, inputs))


def test_many_tokens_and_few_that_count(kernel_device):
    for tokens, ignored in ((0, 0), (70, 1), (2300, 0.9)):
        for chunk_tokens in (None, 1000):
            inputs = sample(tokens, 16, 70, torch.bfloat16, ignored=ignored)
            check_on(kernel_device, LOSS, inputs, reduction="sum", chunk_tokens=chunk_tokens)


@each_dtype
def test_the_directions_of_a_frozen_head(kernel_device, dtype):
    for width in (41, 72):
        check_on(kernel_device, LOG_PROBS, trained_only(sample(140, width, 300, dtype), ["hidden"]), chunk_tokens=60)


@each_dtype
@pytest.mark.parametrize(("tokens", "width", "classes"), [(140, 41, 203), (140, 72, 4099), (5, 8, 40001)])
def test_divergence(kernel_device, dtype, tokens, width, classes):
    """A row for a warp, several, and a whole block."""
    inputs = divergence.sample(tokens, width, classes, dtype, masked=0.3)
    for mode, beta in zip(MODES, (0.5, 0, 1, 0.5), strict=True):
        for options in ({}, divergence.ALL_OPTIONS):
            check_on(
                kernel_device,
                divergence.DIVERGENCE,
                inputs,
                beta=beta,
                **options,
                **divergence.mode_options(mode, inputs),
            )
