"""The fused divergence as a caller meets it: autograd, work and memory, TRL, and bad input."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import fusedops
from fusedops.arrays.torch import DIRECT
from fusedops.ops import linear_divergence
from tests.support.accuracy import assert_same_bits, assert_same_results, run
from tests.support.array_cases import to_numpy
from tests.support.divergence import ALL_OPTIONS, DIVERGENCE, mode_options, sample
from tests.support.head import TRAINABLE, count_gemms, each_mode, trained_only
from tests.support.memory import arguments_of, recorded_allocations, recorded_launches
from tests.support.ops import check, each_half_dtype, random_grads
from tests.support.refusals import assert_refused


def small_sample(device="cpu", dtype=torch.bfloat16, **options):
    return sample(20, 16, 72, dtype, device, **options)


@each_mode
@each_half_dtype
def test_each_gemm_runs_once_and_only_if_needed(kernel_device, mode, dtype):
    inputs = small_sample(kernel_device, dtype)
    options = mode_options(mode, inputs)
    recomputes = mode == "recomputed_in_chunks" or (mode == "recomputed" and dtype == torch.float16)
    for names in itertools.chain.from_iterable(itertools.combinations(TRAINABLE, count) for count in range(4)):
        with recorded_launches() as launches:
            check(DIVERGENCE, trained_only(inputs, names), **options)
        logits = 4 if recomputes and {"weight", "bias"} & set(names) else 2
        assert count_gemms(launches) == logits + ("hidden" in names) + ("weight" in names)


@each_mode
def test_no_grad_costs_no_gradient_work(device, mode):
    inputs = small_sample(device)
    with torch.no_grad(), recorded_launches() as launches:
        assert not DIVERGENCE.fused(*inputs.values(), **mode_options(mode, inputs)).requires_grad
    (launch,) = (arguments_of(each) for each in launches if each[0] == "head_divergence")
    assert not launch["keep"] and all(launch[f"d{name}"] is None for name in TRAINABLE)


def test_masked_tokens_are_left_out_of_the_chunks(kernel_device):
    inputs = small_sample(kernel_device) | {"mask": torch.arange(20, device=kernel_device) % 2 == 0}
    with recorded_launches() as launches:
        DIVERGENCE.fused(*inputs.values(), chunk_tokens=8)
    assert arguments_of(launches[1])["counts"][:3].tolist() == [8, 2, 0]


@pytest.mark.parametrize(
    ("tokens", "trained", "chunk"), [(2056, TRAINABLE, 2056), (2057, TRAINABLE, 2048), (2049, ["hidden"], 2048)]
)
def test_default_chunks(tokens, trained, chunk):
    with recorded_launches() as launches:
        DIVERGENCE.fused(*trained_only(sample(tokens, 8, 3), trained).values())
    assert len(arguments_of(launches[1])["teacher_logits"]) == chunk


def test_ten_times_the_tokens_grow_only_what_is_per_token(device):
    def allocated(tokens):
        inputs = sample(tokens, 16, 300, torch.bfloat16, device)
        with recorded_allocations() as tensors:
            run(DIVERGENCE.fused, inputs, [torch.ones((), device=device)], chunk_tokens=16)
        return sum(tensor.nbytes for tensor in tensors)

    assert allocated(320) - allocated(32) <= 288 * (6 * 16 + 16)  # dhidden in fp32 and in bf16, and a few numbers


@each_mode
@each_half_dtype
def test_backward_twice_after_changing_the_loss_in_place(device, mode, dtype):
    inputs = small_sample(device, dtype)
    options = mode_options(mode, inputs)
    (grad,) = random_grads(DIVERGENCE, inputs, **options)
    expected, loss = run(DIVERGENCE.fused, inputs, [grad / 2], **options), DIVERGENCE.fused(*inputs.values(), **options)
    loss /= 2
    for _ in range(2):
        for name in TRAINABLE:
            (gradient,) = torch.autograd.grad(loss, inputs[name], grad, retain_graph=True)
            assert_same_bits(gradient, expected[f"d{name}"], name=name)
            gradient.zero_()


@each_mode
def test_only_the_students_loss_is_differentiable_and_only_once(mode):
    inputs = small_sample()
    teacher = [inputs[f"teacher_{name}"].requires_grad_() for name in TRAINABLE]
    loss, entropy = DIVERGENCE.fused(*inputs.values(), return_entropy=True, **mode_options(mode, inputs))
    leaves = [inputs["hidden"], *teacher]
    dhidden, *others = torch.autograd.grad(loss.sum(), leaves, create_graph=True, allow_unused=True)
    assert others == [None] * 3 and not entropy.requires_grad
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(dhidden.square().sum() + loss.sum(), inputs["weight"])


@each_mode
def test_a_teacher_that_ran_under_inference_mode(mode):
    inputs = small_sample()
    with torch.inference_mode():
        inputs["teacher_hidden"] = inputs["teacher_hidden"] + 1
    options = mode_options(mode, inputs)
    grads = random_grads(DIVERGENCE, inputs, **options)
    ours = torch.autograd.grad(DIVERGENCE.fused(*inputs.values(), **options), inputs["weight"], grads)
    inputs["teacher_hidden"] = inputs["teacher_hidden"].clone()
    assert_same_bits(ours[0], run(DIVERGENCE.fused, inputs, grads, **options)["dweight"])


@each_half_dtype
def test_autocast_casts_both_sides(device, dtype):
    inputs, grads = small_sample(device, torch.float32), [torch.ones((), device=device)]
    ours = run(DIVERGENCE.fused, inputs, grads, context=partial(torch.autocast, device, dtype))
    cast = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    assert_same_results(ours, {name: each.float() for name, each in run(DIVERGENCE.fused, cast, grads).items()})


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_it_serves_trls_distillation(beta):
    """Whose loss is a sum over a count, with the entropy's sum beside it, from the first rows of padded heads."""
    trainer = pytest.importorskip("trl.trainer.distillation_trainer")
    inputs = small_sample(dtype=torch.float32)
    inputs |= {name: inputs[name].unflatten(0, (4, 5)) for name in ("hidden", "teacher_hidden")}
    inputs["mask"] = inputs["mask"].view(4, 5).long()

    def ours(hidden, weight, teacher_hidden, teacher_weight, mask, bias, teacher_bias):
        arrays = hidden, weight[:70], teacher_hidden, teacher_weight[:70], mask, bias[:70], teacher_bias[:70]
        loss, entropy = DIVERGENCE.fused(*arrays, beta=beta, reduction="sum", return_entropy=True, **ALL_OPTIONS)
        return loss / 33, entropy.sum()

    def trls(hidden, weight, teacher_hidden, teacher_weight, mask, *biases):
        names = "logit_scale", "teacher_logit_scale", "softcap", "teacher_softcap", "temperature"
        arrays = hidden, teacher_hidden, weight, teacher_weight, mask
        return trainer._chunked_divergence_loss(*arrays, beta, 33, *biases, *map(ALL_OPTIONS.get, names), 70)[:2]

    torch.testing.assert_close(*(run(each, inputs, [torch.ones(()), None]) for each in (ours, trls)))


BAD_ARRAYS = [
    ("hidden", lambda t: t[0, 0]),
    ("hidden", lambda t: t.double()),
    ("hidden", lambda t: t.tolist()),
    ("weight", lambda t: t[:, 1:]),
    ("bias", lambda t: t[1:]),
    ("teacher_hidden", lambda t: t[1:]),
    ("teacher_hidden", lambda t: t[None]),
    ("teacher_hidden", lambda t: t[:, 1:]),
    ("teacher_hidden", lambda t: t.to("meta")),
    ("teacher_hidden", lambda t: None),
    ("teacher_weight", lambda t: t[1:]),
    ("teacher_weight", lambda t: t.half()),
    ("teacher_weight", lambda t: t.numpy()),
    ("teacher_bias", lambda t: t[1:]),
    ("teacher_bias", lambda t: 1.0),
    ("mask", lambda t: t[1:]),
    ("mask", lambda t: t.float()),
    ("mask", lambda t: t.tolist()),
]
BAD_OPTIONS = {
    "beta": (-0.1, 1.1, float("nan"), None),
    "temperature": (0, -1.0, float("inf"), 2.0**127),
    "reduction": ("batchmean",),
    "softcap": (0,),
    "teacher_softcap": (-1.0,),
    "teacher_logit_scale": (float("inf"),),
    "chunk_tokens": (0, 2.0),
}


def test_bad_input():
    inputs = sample(5, 8, 11)
    with recorded_launches() as launches:
        for name, spoil in BAD_ARRAYS:
            message = assert_refused(DIVERGENCE.fused, list({**inputs, name: spoil(inputs[name])}.values()), name)
            assert message.startswith("linear_divergence: ")
        for name, values in BAD_OPTIONS.items():
            for value in values:
                assert_refused(DIVERGENCE.fused, list(inputs.values()), name, **{name: value})
        narrow = [inputs["hidden"], inputs["weight"], torch.ones(5, 0), torch.ones(11, 0)]
        assert_refused(fusedops.linear_divergence, narrow, "teacher_weight")
    assert not launches
    for dloss, reduction in ((np.ones(5, "f"), "mean"), (np.ones(1, "f"), "none"), (np.ones(()), "sum")):
        arrays = [dloss, *map(to_numpy, inputs.values())]
        assert_refused(linear_divergence.backward, arrays, "dloss", reduction=reduction)


def test_the_kernel_refuses_arrays_that_break_its_contract():
    with recorded_launches() as launches:
        DIVERGENCE.fused(*small_sample().values())
    good = arguments_of(launches[1])
    spoiled = [(name, good[name].T.contiguous().T) for name in ("teacher_logits", "teacher_packed")]
    for name in ("factors", "teacher_logits"):
        spoiled.append((name, good[name].new_empty(good[name].numel() + 1)[1:].view_as(good[name])))
    for name, value in [*spoiled, ("complement", 0.7)]:
        assert_refused(DIRECT.kernels.head_divergence, list({**good, name: value}.values()), name)
