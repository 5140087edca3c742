"""Log-probabilities and their entropy, and the manual's examples of them."""

from dataclasses import replace
from types import FunctionType, SimpleNamespace

import pytest
import torch

import fusedops
from examples import preference_losses
from fusedops.autograd import summed_log_probs
from fusedops.autograd.summed_log_probs import SumGuess
from fusedops.ops import token_log_probs
from fusedops.ops.loss_options import DEFAULT
from tests.support.accuracy import assert_results_accurate, assert_same_results, assert_values, run
from tests.support.array_cases import from_numpy, to_numpy
from tests.support.head import LOG_PROBS, SIZES, TRAINABLE, count_gemms, placed, sample, trained_only, usual_sample
from tests.support.memory import arguments_of, recorded_launches
from tests.support.ops import check, each_dtype, random_grads

OPTIONS = {
    "plain": {},
    "entropy": {"return_entropy": True},
    "all": {"softcap": 5.0, "logit_scale": 1 / 0.7, "return_entropy": True},
}


@each_dtype
@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_accuracy(kernel_device, dtype, in_chunks, options):
    chunk_tokens = SIZES[kernel_device][0] * 2 // 5 if in_chunks else None
    check(LOG_PROBS, usual_sample(kernel_device, dtype), chunk_tokens=chunk_tokens, **options)


def test_known_values(kernel_device):
    values = {"hidden": [[1.0], [2.0], [5.0]], "weight": [[0.0], [0.0]], "labels": [0, 1, 7]}
    grads = [torch.tensor([0.0, 3.0, 9.0], device=kernel_device), None]
    results = run(
        LOG_PROBS.fused, placed(values, torch.float32, kernel_device), grads, return_entropy=True, ignore_index=7
    )
    assert_values(results["out0"], [-0.693147, -0.693147, 0])
    assert_values(results["out1"], [0.693147, 0.693147, 0])
    assert_values(results["dweight"], [-3, 3])


@pytest.mark.parametrize("used", [0, 1], ids=["log_probs", "entropy"])
def test_one_result_unused_and_the_other_summed(kernel_device, used):
    inputs = usual_sample(kernel_device)
    grads = [None, None]
    grads[used] = torch.ones((), device=kernel_device).expand(inputs["labels"].shape)
    with recorded_launches() as launches:
        check(LOG_PROBS, inputs, grads, return_entropy=True)
    backward = [arguments_of(launch) for launch in launches if launch[0] == "head_loss"][-1]
    assert (backward["dentropy"] is not None) == (used == 1)


def test_a_frozen_head_gets_no_work(kernel_device):
    with recorded_launches() as launches:
        check(LOG_PROBS, trained_only(usual_sample(kernel_device), ["hidden"]))
    assert all(arguments_of(launch).get(name) is None for launch in launches for name in ("dweight", "dbias"))


def frozen_sample(device, dtype=torch.bfloat16):
    return trained_only(usual_sample(device, dtype), ["hidden"])


@each_dtype
@pytest.mark.parametrize("chunk_tokens", [None, 20])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_frozen_head_takes_two_gemms(kernel_device, dtype, chunk_tokens, options):
    inputs = frozen_sample(kernel_device, dtype)
    dlog_probs, *unused = random_grads(LOG_PROBS, inputs, **options)
    with recorded_launches() as launches:
        check(LOG_PROBS, inputs, [dlog_probs] + [None] * len(unused), chunk_tokens=chunk_tokens, **options)
    assert count_gemms(launches) == 2


def test_a_frozen_head_takes_one_gemm_under_no_grad(device):
    with torch.no_grad(), recorded_launches() as launches:
        LOG_PROBS.fused(*frozen_sample(device).values())
    assert count_gemms(launches) == 1


@pytest.mark.parametrize("guess", [None, SumGuess()], ids=["unguessed", "guessed"])
def test_trls_frozen_head_takes_two_gemms(device, guess):
    def trls(*inputs):
        return summed_log_probs.apply(*inputs, DEFAULT, guess)[0]

    with recorded_launches() as launches:
        check(replace(LOG_PROBS, fused=trls), frozen_sample(device))
    assert count_gemms(launches) == 2


@each_dtype
def test_a_frozen_heads_retained_graph_serves_any_gradients(kernel_device, dtype):
    inputs = frozen_sample(kernel_device, dtype)
    outputs = LOG_PROBS.fused(*inputs.values(), return_entropy=True)
    for used in ([0], [0, 1], [1], [0]):
        drawn = random_grads(LOG_PROBS, inputs, return_entropy=True)
        ys, dys = ([each[index] for index in used] for each in (outputs, drawn))
        (dhidden,) = torch.autograd.grad(ys, inputs["hidden"], dys, retain_graph=True)
        results = {"out0": outputs[0].detach(), "out1": outputs[1].detach(), "dhidden": dhidden}
        grads = [grad if index in used else None for index, grad in enumerate(drawn)]
        assert_results_accurate(LOG_PROBS, results, inputs, grads, return_entropy=True)
        dhidden.zero_()


def test_a_frozen_head_in_fp16_keeps_small_probabilities_under_a_loss_scale(kernel_device):
    inputs = trained_only(sample(6, 16, 30000, torch.float16, kernel_device), ["hidden"])
    check(LOG_PROBS, inputs, [torch.logspace(-3, 4, 6, device=kernel_device)])


def test_a_frozen_head_ignores_nan_at_ignored_tokens(kernel_device):
    inputs = frozen_sample(kernel_device)
    grads, ignored = random_grads(LOG_PROBS, inputs), inputs["labels"] == -100
    expected = run(LOG_PROBS.fused, inputs, grads)
    inputs["hidden"].detach()[ignored] = grads[0][ignored] = torch.nan
    assert_same_results(run(LOG_PROBS.fused, inputs, grads), expected)
    assert ignored.any() and not expected["dhidden"][ignored].any()


@pytest.mark.parametrize("trained", [TRAINABLE, ["hidden"]], ids=["trained", "frozen"])
def test_compiled(device, trained):
    torch.compiler.reset()
    inputs, options = trained_only(sample(9, 8, 70, torch.float16, device, bias=False), trained), OPTIONS["all"]
    grads = random_grads(LOG_PROBS, inputs, **options)
    compiled = torch.compile(lambda *tensors: LOG_PROBS.fused(*tensors, **options), fullgraph=True, backend="aot_eager")
    assert_same_results(run(compiled, inputs, grads), run(LOG_PROBS.fused, inputs, grads, **options))


@each_dtype
def test_numpy(dtype):
    inputs = usual_sample("cpu", dtype)
    grads, arrays = random_grads(LOG_PROBS, inputs, return_entropy=True), [to_numpy(t) for t in inputs.values()]
    outputs = fusedops.token_log_probs(*arrays, return_entropy=True)
    gradients = token_log_probs.backward(*map(to_numpy, grads), *arrays, chunk_tokens=20)
    names = ("out0", "out1", "dhidden", "dweight", "dbias")
    results = dict(zip(names, map(from_numpy, outputs + gradients), strict=True))
    assert_results_accurate(LOG_PROBS, results, inputs, grads, return_entropy=True)


def documented(name, log_probs):
    """A function of examples/preference_losses.py, run on the given implementation."""
    function = getattr(preference_losses, name)
    scope = {"torch": torch, "fusedops": SimpleNamespace(token_log_probs=log_probs)}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


@pytest.mark.parametrize("name", ["dpo_loss", "grpo_loss"])
def test_the_manuals_examples(device, name):
    inputs = sample(4 * 9, 16, 70, device=device, bias=False, ignored=0.3)
    hidden, weight, labels = inputs["hidden"].unflatten(0, (4, 9)), inputs["weight"], inputs["labels"].view(4, 9)
    with torch.no_grad():
        earlier = LOG_PROBS.reference(hidden, weight + 0.05 * torch.randn_like(weight), labels)
    inputs = {"hidden": hidden, "weight": weight, "labels": labels, "earlier": earlier}
    if name == "grpo_loss":
        inputs["advantages"] = torch.randn(4, device=device)
    grads = [torch.ones((), device=device)]
    ours, eager = (run(documented(name, each), inputs, grads) for each in (LOG_PROBS.fused, LOG_PROBS.reference))
    assert ours["dweight"].any()
    torch.testing.assert_close(ours, eager)
