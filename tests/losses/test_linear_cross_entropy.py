"""The accuracy of the fused head and loss, on each way to its gradients."""

import math

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.draws import Draw
from tests.support.head import (
    LOSS,
    MODES,
    SIZES,
    each_mode,
    grads_for,
    logits_of,
    mode_options,
    placed,
    sample,
    usual_sample,
)
from tests.support.memory import guarded_allocations
from tests.support.ops import both_cuda_kernels, check, each_dtype, each_half_dtype

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "softcap": {"softcap": 3.0},
    "scale": {"logit_scale": -0.3},
    "z_loss": {"z_loss": 0.01},
    "entropy": {"return_entropy": True},
    "all": {"label_smoothing": 0.2, "softcap": 30.0, "logit_scale": 4.0, "z_loss": 1e-4, "return_entropy": True},
}


def check_mode(mode, inputs, **options):
    options = mode_options(mode, inputs) | options
    return check(LOSS, inputs, grads_for(inputs, **options), **options).ours


@each_dtype
@each_mode
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option(kernel_device, dtype, mode, options):
    check_mode(mode, usual_sample(kernel_device, dtype), **options)


@each_dtype
@each_mode
def test_a_sum_without_a_bias_and_with_a_class_ignored(kernel_device, dtype, mode):
    inputs = usual_sample(kernel_device, dtype, bias=False, ignored=0)
    inputs["labels"][::4] = 5
    check_mode(mode, inputs, ignore_index=5, **({} if mode.startswith("recomputed") else {"reduction": "sum"}))


@each_dtype
@pytest.mark.parametrize(
    ("width", "classes"), [(16, 1), (64, 7), (1, 130), (41, 1000), (72, 1000), (520, 1003), (8, 6211), (4104, 200)]
)
def test_any_width_and_vocabulary(kernel_device, dtype, width, classes):
    inputs = sample(SIZES[kernel_device][0] // 2, width, classes, dtype, kernel_device)
    for mode in ("kept", "formed", "recomputed_in_chunks"):
        check_mode(mode, inputs)


@pytest.mark.parametrize("chunk_tokens", [None, 600])
def test_long_chunks(kernel_device, chunk_tokens):
    """By default there are two, of 4096 tokens and the rest."""
    inputs = sample(4300, 8, 19, torch.bfloat16, kernel_device, ignored=0.01)
    check_mode("kept", inputs, chunk_tokens=chunk_tokens)


@pytest.mark.cuda
@both_cuda_kernels
@each_dtype
def test_a_vocabulary_of_128256(kernel_device, dtype):
    inputs = sample(260, 64, 128256, dtype, kernel_device)
    for mode in MODES:
        check_mode(mode, inputs)
    check_mode("formed", inputs, **OPTIONS["all"])


@pytest.mark.cuda
@pytest.mark.parametrize("ignored", [0.3, 1])
def test_enough_tiles_to_round_dhidden_in_place(ignored):
    inputs = sample(4200, 4104, 1000, torch.bfloat16, "cuda", ignored=ignored)
    for options in ({"reduction": "sum"}, {"reduction": "none", "chunk_tokens": 2048}):
        check_mode("kept", inputs, **options)


@each_mode
def test_strided_inputs(kernel_device, mode):
    tokens, width, classes = SIZES[kernel_device]
    dense = sample(3 * (tokens // 3 + 1), 2 * width, classes, torch.bfloat16, kernel_device)
    hidden, weight, labels, bias = dense.values()
    shifted = {
        "hidden": hidden.unflatten(0, (3, -1))[:, :-1, :width],
        "weight": weight[:, 8 : 8 + width],
        "labels": labels.unflatten(0, (3, -1))[:, 1:],
        "bias": bias,
    }
    spread = {
        "hidden": hidden[:, ::2],
        "weight": weight[:, :width].T.contiguous().T,
        "labels": labels.int().repeat_interleave(2)[::2],
        "bias": bias.repeat_interleave(3)[::3],
    }
    misaligned = {
        "hidden": hidden[:, 1 : 1 + width],
        "weight": weight[:, 3 : 3 + width],
        "labels": labels,
        "bias": bias,
    }
    for inputs in (shifted, spread, misaligned):
        check_mode(mode, inputs)


def test_one_token_without_leading_dimensions(kernel_device):
    inputs = usual_sample(kernel_device, torch.float32, ignored=0)
    inputs |= {"hidden": inputs["hidden"][0], "labels": inputs["labels"][0]}
    for mode in ("kept", "recomputed"):
        check_mode(mode, inputs, return_entropy=True)


@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("counted", [slice(0, None, 2), slice(-9, None), slice(3, 4), slice(0)], ids=str)
def test_ignored_tokens(kernel_device, mode, dtype, counted):
    """Half of them, whole chunks and all. Whatever an ignored token holds or is sent, it changes nothing."""
    inputs = usual_sample(kernel_device, dtype, ignored=0)
    ignored = torch.ones_like(inputs["labels"], dtype=torch.bool)
    ignored[counted] = False
    inputs["labels"][ignored] = -100
    options = mode_options(mode, inputs)
    grads = grads_for(inputs, **options)
    clean = check(LOSS, inputs, grads, **options).ours
    assert not clean["dhidden"][ignored].any()

    inputs["hidden"].detach()[ignored] = math.nan
    if grads[0].ndim:
        grads[0][ignored] = math.nan
    with guarded_allocations():
        assert_same_results(run(LOSS.fused, inputs, grads, **options), clean)


@each_mode
@each_dtype
def test_no_tokens(kernel_device, mode, dtype):
    inputs = sample(0, 16, 70, dtype, kernel_device)
    results = check_mode(mode, inputs, return_entropy=True)
    assert not results["dweight"].any()
    assert not results["dbias"].any()
    assert fusedops.linear_cross_entropy(*inputs.values(), reduction="sum") == 0


@each_mode
@each_dtype
def test_predictions(kernel_device, mode, dtype):
    """Small integers make the logits exact, and ties common: the first of the largest wins."""
    inputs = usual_sample(kernel_device, dtype)
    inputs = placed(
        {name: t if name == "labels" else t.detach().sign() for name, t in inputs.items()}, dtype, kernel_device
    )
    hidden, weight, labels, bias = inputs.values()
    expected = logits_of(hidden.double(), weight.double(), bias.double()).argmax(-1).masked_fill(labels == -100, -1)
    options = mode_options(mode, inputs) | {"return_predicted": True}
    with guarded_allocations():
        loss, entropy, predicted = LOSS.fused(hidden, weight, labels, bias, return_entropy=True, **options)
        _, narrow = LOSS.fused(hidden, weight, labels.int(), bias, **options)
    assert (loss.requires_grad, entropy.requires_grad) == (True, False)
    assert_same_bits(predicted, expected)
    assert_same_bits(narrow, expected.int())


def _spread(inputs):
    inputs["hidden"].mul_(40)


def _one_token_with_a_loss_of(loss):
    def change(inputs):
        """The first column serves only to sink one token's label."""
        inputs["hidden"][:, 0] = inputs["weight"][:, 0] = 0
        inputs["hidden"][7, 0], inputs["weight"][3, 0], inputs["labels"][7] = 1, 9 - loss, 3

    return change


def _confident(inputs):
    """Eight classes take a column each, which lifts a token's label until its loss is about 1e-6."""
    hidden, weight, labels, bias = inputs.values()
    labels.remainder_(8)
    hidden.mul_(0.1)
    hidden[:, :8] = torch.nn.functional.one_hot(labels, 8)
    weight[:, :8] = (14.3 + math.log(len(weight))) * torch.eye(len(weight), 8)
    bias[:8] = 0


EXTREMES = {
    "spread_over_300": _spread,
    **{f"one_loss_of_{loss}": _one_token_with_a_loss_of(loss) for loss in (30, 45, 100)},
    "confident": _confident,
    "raised_by_1000": lambda inputs: inputs["bias"].add_(1000),
    "lowered_by_1000": lambda inputs: inputs["bias"].sub_(1000),
}


@each_half_dtype
@pytest.mark.parametrize("change", EXTREMES.values(), ids=EXTREMES)
def test_extreme_logits(kernel_device, dtype, change):
    """Exponentials that are taken relative to the label's logit overflow on some of these."""
    inputs = usual_sample(kernel_device, dtype)
    with torch.no_grad():
        change(inputs)
    for mode in MODES:
        results = check_mode(mode, inputs)
        assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("mode", ["kept", "formed"])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 100.0}, {"z_loss": 4.0}], ids=str)
def test_fp16_with_a_loss_scale_that_arrives_in_backward(kernel_device, mode, options):
    """Unlikely classes' gradients underflow unless they are scaled up, and the others must not overflow."""
    inputs = usual_sample(kernel_device, torch.float16)
    half = len(inputs["weight"]) // 2
    with torch.no_grad():
        inputs["labels"].clamp_(max=half - 1)
        inputs["bias"][half:] -= 11
        for name in ("weight", "bias"):
            inputs[name] /= options.get("logit_scale", 1)
    # As large as eager's gradients allow.
    grads = [torch.tensor(16.0 if options else 2.0**14, device=kernel_device)]
    ours, eager, exact = check(LOSS, inputs, grads, **mode_options(mode, inputs), **options)
    assert all(result.isfinite().all() for result in ours.values())
    if not options:
        unlikely = [results["dweight"][half:] for results in (ours, eager, exact)]
        assert unlikely[0].any(1).all()
        assert torch.dist(unlikely[0], unlikely[2]) < 0.05 * unlikely[2].norm()


@each_mode
def test_autocast(kernel_device, mode):
    inputs = usual_sample(kernel_device, torch.float32)
    inputs["hidden"] = inputs["hidden"].detach().bfloat16().requires_grad_()
    options = mode_options(mode, inputs) | {"context": lambda: torch.autocast(kernel_device, torch.bfloat16)}
    grads = grads_for(inputs, **options)
    assert_results_accurate(LOSS, run(LOSS.fused, inputs, grads, **options), inputs, grads, **options)


@each_mode
def test_the_same_bits_every_time(kernel_device, mode):
    inputs = usual_sample(kernel_device)
    options = mode_options(mode, inputs)
    grads = grads_for(inputs, **options)
    first = run(LOSS.fused, inputs, grads, **options)
    for _ in range(20 if kernel_device == "cuda" else 2):
        assert_same_results(run(LOSS.fused, inputs, grads, **options), first)


@pytest.mark.parametrize("seed", range(36))
def test_drawn_cases(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    large = kernel_device == "cuda"
    width = draw.choice((8, 24, 64, 136, 264, 576) if draw.fast else (9, 33, 64, 123))
    classes = draw.randint(30, 9000 if large else 600)
    leading = (*draw.choice(((), (2,), (3, 1))), draw.randint(32, 400 if large else 40))
    labels = torch.randint(classes, leading).masked_fill(torch.rand(leading) < draw.choice((0, 0.1, 0.6)), -100)
    inputs = {
        "hidden": draw.tensor((*leading, width), trainable=draw.chance(0.8)),
        "weight": draw.tensor((classes, width), trainable=draw.chance(0.8)),
        "labels": labels.to(kernel_device, draw.choice((torch.int32, torch.int64))),
        "bias": draw.tensor((classes,)) if draw.chance(0.5) else None,
    }
    options = {
        "reduction": draw.choice(("mean", "sum", "none")),
        "logit_scale": draw.choice((1, 2, 4)) / math.sqrt(width),
        "chunk_tokens": draw.choice((None, draw.randint(7, labels.numel()), 128)),
    }
    for name in ("smoothing", "softcap", "z_loss", "entropy"):
        options |= OPTIONS[name] if draw.chance(0.25) else {}
    draw.check(LOSS, inputs, **options)
