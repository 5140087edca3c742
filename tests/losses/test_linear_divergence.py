"""The values of the fused divergence."""

import math

import pytest
import torch

from tests.support.accuracy import assert_results_accurate, assert_same_results, run
from tests.support.divergence import ALL_OPTIONS, DIVERGENCE, mode_options, sample, with_logits
from tests.support.head import SIZES, each_mode
from tests.support.ops import assert_repeatable, check, each_dtype, random_grads

each_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])
GRADIENTS = ("dhidden", "dweight", "dbias")


def usual_sample(device, dtype=torch.bfloat16, **options):
    return sample(*SIZES[device], dtype, device, **options)


@each_dtype
@each_beta
@each_mode
def test_accuracy(kernel_device, dtype, beta, mode):
    inputs = usual_sample(kernel_device, dtype)
    for options in ({}, ALL_OPTIONS):
        check(DIVERGENCE, inputs, beta=beta, return_entropy=True, **options, **mode_options(mode, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 1e-3},
        {"beta": 0.999},
        {"temperature": 0.2, "reduction": "sum"},
        {"softcap": 3.0},
        {"teacher_softcap": 3.0},
        {"logit_scale": -2.0},
        {"teacher_logit_scale": 0.0},
    ],
    ids=str,
)
def test_one_option_and_neither_mask_nor_biases(kernel_device, options):
    for dtype in (torch.float32, torch.bfloat16):
        check(DIVERGENCE, usual_sample(kernel_device, dtype, bias=False) | {"mask": None}, **options)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_a_teacher_of_another_dtype(kernel_device, dtypes):
    check(DIVERGENCE, usual_sample(kernel_device, dtypes[0], teacher_dtype=dtypes[1]))


@each_beta
@pytest.mark.parametrize("classes", [1, 7, 64, 513, 40001])
def test_vocabularies_from_part_of_a_packet_to_several_for_each_thread(kernel_device, beta, classes):
    check(DIVERGENCE, sample(3, 8, classes, torch.bfloat16, kernel_device, masked=0), beta=beta, return_entropy=True)


@each_dtype
@each_beta
@pytest.mark.parametrize("spreads", [(0.1, 8), (8, 0.1), (30, 30)], ids=str)
def test_exact_logits_that_are_flat_or_peaked(kernel_device, dtype, beta, spreads):
    """Rounding the logits is then no part of eager's error."""
    student, teacher = (spread * torch.randn(3000) for spread in spreads)
    check(DIVERGENCE, with_logits(student + 100, teacher, dtype, kernel_device), beta=beta, return_entropy=True)


@each_dtype
@each_beta
def test_a_student_that_is_its_teacher_gets_exact_zeros(kernel_device, dtype, beta):
    hidden, weight, _, _, mask, bias, _ = usual_sample(kernel_device, dtype).values()
    loss = DIVERGENCE.fused(hidden, weight, hidden, weight, mask, bias, bias, beta=beta)
    assert loss == 0 and not any(each.any() for each in torch.autograd.grad(loss, [hidden, weight, bias]))


def test_fp32_resolves_the_jensen_shannon_of_sides_that_nearly_agree(kernel_device):
    """Eager's error is as large as this loss."""
    inputs = with_logits([0, 0], [2**-11, -(2**-11)], device=kernel_device)
    assert DIVERGENCE.fused(*inputs.values()).item() == pytest.approx(2**-25, rel=0.01)


@pytest.fixture(params=["small", "fast", "fast_in_chunks"])
def known(request, kernel_device):
    """From logits in units of ln 3, which bf16 cannot hold, to the loss. The fast form repeats and pads them."""

    def loss(student, teacher, **options):
        options |= {"temperature": 1 / math.log(3), "chunk_tokens": 100 if "chunks" in request.param else None}
        if request.param == "small":
            inputs = with_logits(student, teacher, torch.float32, kernel_device, tokens=2)
        else:
            padding = [-1e4] * (264 - len(student))
            inputs = with_logits(student + padding, teacher + padding, torch.bfloat16, kernel_device, tokens=256)
        inputs["mask"][1::2] = False
        for name in ("hidden", "teacher_hidden"):
            inputs[name].detach()[1::2] = math.nan
        results = check(DIVERGENCE, inputs, **options).ours
        assert all(results[name].isfinite().all() for name in GRADIENTS)
        return results["out0"].item()

    return loss


def test_a_class_that_underflows_on_both_sides(known):
    assert known([0, 0, -200], [1, 0, -200]) == pytest.approx(0.033822, abs=2e-6)


def test_the_two_kls_are_not_swapped(known):
    assert known([0, 0], [1, 0], beta=0) == pytest.approx(0.130812, abs=2e-6)
    assert known([0, 0], [1, 0], beta=1) == pytest.approx(0.143841, abs=2e-6)


def test_beta_is_the_teachers_part_of_the_mixture(known):
    assert known([0, 0], [1, 0], beta=0.1) == pytest.approx(0.011831, abs=2e-6)


def test_a_beta_that_fp32_would_round_to_an_end_is_no_kl():
    inputs = with_logits([0, 0], [1, 0]).values()
    assert all(abs(DIVERGENCE.fused(*inputs, beta=beta)) < 1e-7 for beta in (1e-60, 1 - 1e-12))


@each_beta
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_classes_that_both_biases_rule_out(kernel_device, beta, low):
    """They come first, so they are all that some of a GPU's threads have seen when they meet the others."""
    inputs = sample(5, 8, 2003, device=kernel_device)
    rest = inputs | {name: inputs[name][1500:] for name in ("weight", "bias", "teacher_weight", "teacher_bias")}
    inputs["bias"].detach()[:1500] = inputs["teacher_bias"][:1500] = low
    options = {"beta": beta, "return_entropy": True}
    grads = random_grads(DIVERGENCE, rest, **options)
    ours = run(DIVERGENCE.fused, inputs, grads, **options)
    assert not ours["dweight"][:1500].any() and not ours["dbias"][:1500].any()
    ours |= {name: ours[name][1500:] for name in ("dweight", "dbias")}
    assert_results_accurate(DIVERGENCE, ours, rest, grads, **options)


@pytest.mark.parametrize(("beta", "expected"), [(0, math.log(2)), (0.5, 0.215762), (1, math.inf)])
def test_a_class_that_only_the_teacher_rules_out(kernel_device, beta, expected):
    inputs = with_logits([0, 0], [0, -math.inf], device=kernel_device)
    assert DIVERGENCE.fused(*inputs.values(), beta=beta).item() == pytest.approx(expected, abs=2e-6)


@each_beta
@pytest.mark.parametrize("side", ["bias", "teacher_bias"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_logit_that_overflowed_is_not_hidden(kernel_device, beta, side, value):
    """A gradient scaler must see it."""
    inputs = sample(4, 8, 70, torch.float16, kernel_device, masked=0)
    inputs[side].detach()[33] = value
    results = run(DIVERGENCE.fused, inputs, [torch.ones((), device=kernel_device)], beta=beta)
    assert all(each.isnan().all() for each in results.values())


@each_beta
def test_fp16_keeps_small_gradients_under_a_loss_scale(kernel_device, beta):
    inputs = sample(8, 16, 20000, torch.float16, kernel_device, bias=False)
    inputs["weight"].detach().mul_(0.1), inputs["teacher_weight"].mul_(0.1)
    check(DIVERGENCE, inputs, [torch.tensor(2.0**16, device=kernel_device)], beta=beta, temperature=4.0)


def test_fp16_holds_the_large_gradients_of_a_reverse_kl(kernel_device):
    inputs = with_logits([0, 0, 0], [0, -900, 0], torch.float16, kernel_device, tokens=4)
    inputs["hidden"].detach()[:, 0], inputs["weight"].detach()[:, 0] = 3, 0
    results = check(DIVERGENCE, inputs, beta=1).ours
    assert all(results[name].isfinite().all() for name in GRADIENTS)


@each_mode
@each_dtype
def test_nan_in_masked_tokens_changes_nothing(kernel_device, mode, dtype):
    inputs = usual_sample(kernel_device, dtype, masked=0.7)
    options = {"return_entropy": True, **mode_options(mode, inputs)}
    grads, masked = random_grads(DIVERGENCE, inputs, **options), ~inputs["mask"]
    expected = run(DIVERGENCE.fused, inputs, grads, **options)
    for tensor in (inputs["hidden"].detach(), inputs["teacher_hidden"], *(each for each in grads if each.ndim)):
        tensor[masked] = math.nan
    assert_same_results(check(DIVERGENCE, inputs, grads, **options).ours, expected)
    assert not expected["dhidden"][masked].any() and not expected["out1"][masked].any()


@pytest.mark.parametrize("tokens", [0, 9])
@pytest.mark.parametrize("chunk_tokens", [None, 4])
def test_no_token_counts(kernel_device, tokens, chunk_tokens):
    inputs = sample(tokens, 16, 72, torch.bfloat16, kernel_device, masked=1)
    for reduction in ("mean", "sum", "none"):
        results = check(DIVERGENCE, inputs, reduction=reduction, chunk_tokens=chunk_tokens).ours
        loss = results.pop("out0")
        assert loss.isnan() if reduction == "mean" else not loss.any()
        assert not any(each.any() for each in results.values())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_nonzero_integer_counts(kernel_device, dtype):
    inputs = usual_sample(kernel_device)
    grads, mask = random_grads(DIVERGENCE, inputs), inputs["mask"].to(dtype) * (torch.iinfo(dtype).min // 2)
    assert_same_results(run(DIVERGENCE.fused, inputs | {"mask": mask}, grads), run(DIVERGENCE.fused, inputs, grads))


@each_mode
def test_any_strides_and_a_broadcast_gradient(kernel_device, mode):
    inputs = sample(24, 16, 72, torch.bfloat16, kernel_device)
    inputs |= {name: inputs[name].unflatten(0, (4, 6)).transpose(0, 1) for name in ("hidden", "teacher_hidden", "mask")}
    inputs |= {name: inputs[name].T.contiguous().T for name in ("weight", "teacher_weight")}
    inputs |= {name: inputs[name].repeat_interleave(2)[::2] for name in ("bias", "teacher_bias")}
    options = mode_options(mode, inputs)
    dloss = torch.tensor(0.5, device=kernel_device).expand((6, 4) if "reduction" in options else ())
    check(DIVERGENCE, inputs, [dloss], **options)


@each_mode
def test_the_same_bits_each_time(kernel_device, mode):
    inputs = usual_sample(kernel_device)
    assert_repeatable(DIVERGENCE, inputs, return_entropy=True, **mode_options(mode, inputs))
