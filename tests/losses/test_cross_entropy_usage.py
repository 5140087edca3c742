"""`cross_entropy` with autograd, compilers, streams, other arrays and bad input."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C, ops
from fusedops.autograd import CrossEntropyFunction
from fusedops.ops.loss_options import make_options
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.array_cases import from_numpy, to_numpy
from tests.support.losses import ALL_OPTIONS, CROSS_ENTROPY
from tests.support.memory import recorded_allocations, recorded_launches
from tests.support.ops import check_on_a_gpu_that_is_not_current, each_dtype, random_grads
from tests.support.refusals import assert_refused

LOGGED = {"return_entropy": True, "return_predicted": True}

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
sample = CROSS_ENTROPY.sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_autocast(device, dtype):
    inputs = sample(67, 256, dtype, device)
    grads, context = random_grads(CROSS_ENTROPY, inputs), partial(torch.autocast, device, torch.bfloat16)
    ours = run(fusedops.cross_entropy, inputs, grads, context=context)
    assert_results_accurate(CROSS_ENTROPY, ours, inputs, grads, context=context)


def test_frozen_logits_keep_nothing_for_backward(device):
    logits, labels = sample(7, 10, device=device).values()
    with recorded_allocations() as allocated:
        losses = fusedops.cross_entropy(logits.detach(), labels, reduction="none")
    assert len(allocated) == 1 and not losses.requires_grad
    with torch.no_grad():
        assert_same_bits(fusedops.cross_entropy(logits, labels, reduction="none"), losses)


def test_only_the_loss_is_differentiable(device):
    logits, labels = sample(7, 10, device=device).values()
    outputs = CrossEntropyFunction.apply(logits, labels.int(), make_options("test"), "mean", True, True)
    assert [each.requires_grad for each in outputs] == [True, False, False]
    assert [each.dtype for each in outputs] == [torch.float32, torch.float32, torch.int32]


@each_reduction
def test_the_loss_can_be_changed_in_place_and_backward_can_run_twice(device, reduction):
    logits, labels = sample(6, 10, device=device).values()
    loss, expected = (
        fusedops.cross_entropy(logits.view(2, 3, 10), labels.view(2, 3), reduction=reduction) for _ in "ab"
    )
    loss /= 4
    for _ in range(2):
        ours, wanted = (torch.autograd.grad(each.sum(), logits, retain_graph=True)[0] for each in (loss, expected / 4))
        assert_same_bits(ours, wanted)


def test_a_second_derivative_raises(device):
    logits, labels = sample(7, 10, device=device).values()
    (dlogits,) = torch.autograd.grad(fusedops.cross_entropy(logits, labels), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dlogits.square().sum().backward()


@each_dtype
@each_reduction
def test_numpy(dtype, reduction):
    inputs, options = sample(24, 37, dtype), {"reduction": reduction, **ALL_OPTIONS}
    inputs = {"logits": inputs["logits"].view(2, 12, 37), "labels": inputs["labels"].view(2, 12)}
    dloss = random_grads(CROSS_ENTROPY, inputs, **options)[0]
    arrays, checked = [to_numpy(each) for each in inputs.values()], make_options("test", **options)
    ours = {f"out{i}": each for i, each in enumerate(fusedops.cross_entropy(*arrays, **options, **LOGGED))}
    kept = ops.cross_entropy.forward(*arrays, checked, reduction)
    ours["dlogits"] = ops.cross_entropy.backward(to_numpy(dloss), *arrays, kept.normalisers, kept.divisor, checked)
    expected = run(fusedops.cross_entropy, inputs, [dloss, None, None], **options, **LOGGED)
    assert_same_results({name: from_numpy(each) for name, each in ours.items()}, expected)


def test_numpy_numbers_serve_as_options():
    logits, labels = sample(7, 10).values()
    ours = fusedops.cross_entropy(logits, labels, ignore_index=np.int64(-100), softcap=np.float32(2), logit_scale=3)
    assert_same_bits(ours, fusedops.cross_entropy(logits, labels, softcap=2.0, logit_scale=3.0))


@pytest.mark.cuda
def test_tensors_on_a_device_that_is_not_current():
    check_on_a_gpu_that_is_not_current(CROSS_ENTROPY, (67, 9001))


@pytest.mark.parametrize(
    ("name", "error", "values"),
    [
        ("reduction", ValueError, ["average", None]),
        ("label_smoothing", ValueError, [-0.1, 1.1, math.nan]),
        ("softcap", ValueError, [0.0, -1.0, math.inf, math.nan, 1e-60]),
        ("logit_scale", ValueError, [math.inf, math.nan, -1e60]),
        ("z_loss", ValueError, [-1e-4, math.inf, math.nan]),
        ("ignore_index", ValueError, [2**63]),
        ("ignore_index", TypeError, [1.0, None, True]),
        ("logit_scale", TypeError, [None, "1", torch.ones((), requires_grad=True)]),
    ],
)
def test_bad_options(name, error, values):
    inputs = list(sample(7, 10).values())
    with recorded_launches() as launches:
        for value in values:
            message = assert_refused(fusedops.cross_entropy, inputs, name, error, **{name: value})
            assert message.startswith("cross_entropy: ")
    assert not launches


def test_bad_arrays(device):
    logits, labels = sample(6, 10, device=device).values()
    for arguments, name, error in [
        ((logits, labels[:5]), "labels", ValueError),
        ((logits.view(2, 3, 10), labels.view(3, 2)), "labels", ValueError),
        ((logits, labels.float()), "labels", TypeError),
        ((logits, labels.to(torch.uint8)), "labels", TypeError),
        ((logits, labels.tolist()), "labels", TypeError),
        ((logits, labels.to("meta" if device == "cpu" else "cpu")), "labels", (ValueError, TypeError)),
        ((logits.double(), labels), "logits", TypeError),
        ((logits[0, 0], labels[0]), "logits", ValueError),
        ((logits[:, :0], labels), "logits", ValueError),
        ((logits.tolist(), labels), "logits", TypeError),
    ]:
        assert assert_refused(fusedops.cross_entropy, arguments, name, error).startswith("cross_entropy: ")


def test_the_explicit_backward_and_the_kernels_check_their_arguments():
    logits, labels = (to_numpy(each) for each in sample(6, 10).values())
    losses, _, _, normalisers, _ = ops.cross_entropy.forward(logits, labels, reduction="none")
    for dloss in (losses[:5], losses.reshape(2, 3), 1.0):
        assert_refused(ops.cross_entropy.backward, (dloss, logits, labels, normalisers, None), "dloss")
    options = make_options("test")
    for name in options._fields[1:]:
        arguments = (logits, labels, losses, None, None, None, *options._replace(**{name: math.nan}))
        assert_refused(_C.cross_entropy_forward, arguments, name, ValueError)
    assert_refused(_C.cross_entropy_forward, (logits[:5], labels, losses, None, None, None, *options), "logits")
