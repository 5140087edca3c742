"""Calls from several threads, each with a stream of its own on a GPU, give the bits that they give one at a time."""

import ast
import copy
import gc
import itertools
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

import fusedops
from fusedops import _C
from tests.hf import models
from tests.robustness.threads import at_once
from tests.support.accuracy import assert_same_results, run
from tests.support.cases import CASES, cases, state_of
from tests.support.fp8_reference import RECIPES

STEPS = 3


def _steps(case, built, inputs, grads):
    return [case.step(built, inputs, grads) for _ in range(STEPS)] + [state_of(built)]


def _assert_as_one_at_a_time(chosen, device):
    width, tokens = (256, 300) if device == "cuda" else (32, 20)
    serial, parallel = [], []
    for index, case in enumerate(chosen):
        drawn = case.draw(tokens + 7 * index, width, torch.bfloat16, device)
        for calls in (serial, parallel):
            calls.append(partial(_steps, case, case.build(width, torch.bfloat16, device), *drawn))
    for steps, call in zip(at_once(parallel, device), serial, strict=True):
        for ours, expected in zip(steps, call(), strict=True):
            assert_same_results(ours, expected)


@cases()
def test_one_op_in_every_thread(case, device, monkeypatch):
    case.choose_paths(monkeypatch)
    _assert_as_one_at_a_time([case] * 3, device)


def test_different_ops_and_recipes_side_by_side(device):
    _assert_as_one_at_a_time(CASES[::4], device)


@pytest.mark.cuda
def test_streams_do_not_share_a_count_of_tiles():
    """With several tiles for each SM, the Hopper kernel's blocks claim them from a counter."""
    offsets = torch.tensor([1000, 1000, 5000, 8192], device="cuda")

    def draw(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda").requires_grad_()

    def steps(inputs, dy):
        return [run(fusedops.grouped_linear, inputs, [dy]) for _ in range(4)]

    weight, dy = draw(4, 2048, 512), draw(8192, 2048).detach()
    calls = [partial(steps, {"x": draw(8192, 512), "weight": weight, "offsets": offsets}, dy) for _ in range(3)]
    for results, call in zip(at_once(calls, "cuda"), calls, strict=True):
        for ours, expected in zip(results, call(), strict=True):
            assert_same_results(ours, expected)


def test_models_patched_and_trained_side_by_side(device):
    def train(model, recipe):
        report = fusedops.patch(model, fp8=recipe)
        steps = [models.train_step(model, device) for _ in range(STEPS)]
        return steps, report.counts, models.calls(report), models.losses(report)

    recipes = {"llama": None, "qwen3": None, "qwen3_moe": None, "mistral": RECIPES["delayed"]}
    built = [(models.fp8_model(name, device, torch.bfloat16), recipe) for name, recipe in recipes.items()]
    expected = [train(copy.deepcopy(model), recipe) for model, recipe in built]
    filters = list(warnings.filters)
    results = at_once([partial(train, *each) for each in built], device)
    assert warnings.filters == filters
    for (steps, *counters), (expected_steps, *expected_tallies) in zip(results, expected, strict=True):
        assert counters == expected_tallies
        assert counters[-1] == (STEPS, 0, 0)
        for ours, wanted in zip(steps, expected_steps, strict=True):
            assert_same_results(ours, wanted)


def test_a_parse_during_a_collection_costs_no_join():
    """A collection runs Python code, and so lets in other threads, which may be patching too."""
    model = models.small("qwen3")
    expected, thresholds = fusedops.patch(model).joins.sites, gc.get_threshold()
    gc.callbacks.append(lambda *_: ast.parse("x"))
    gc.set_threshold(100, 10**6, 10**6)
    try:
        sites = fusedops.patch(model).joins.sites
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert expected and sites == expected
    assert gc.isenabled()


def test_one_patched_model_called_with_and_without_labels(device):
    model = models.fp8_model("llama", device, torch.bfloat16)
    fusedops.patch(model)
    ids = models.tokens(device)

    @torch.no_grad()
    def evaluate(labels):
        outputs = [model(input_ids=ids, labels=labels, use_cache=False) for _ in range(STEPS)]
        assert all((type(each.logits) is torch.Tensor) == (labels is None) for each in outputs)
        return {str(index): each[0] for index, each in enumerate(outputs)}

    calls = [partial(evaluate, labels) for labels in (ids, None, ids.flip(1), None)]
    for ours, call in zip(at_once(calls, device), calls, strict=True):
        assert_same_results(ours, call())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_portable_blocks_may_end_in_any_order(order):
    """As those of different threads do. The latest that is still open decides."""
    wanted = {0: True, 1: False, 2: True}
    blocks = [fusedops.portable_kernels(enabled) for enabled in wanted.values()]
    for block in blocks:
        block.__enter__()
    for index in order:
        blocks[index].__exit__(None, None, None)
        del wanted[index]
        assert _C.get_portable() == [False, *wanted.values()][-1]


def test_first_calls_at_once_in_a_fresh_process(device):
    command = [sys.executable, "-m", "tests.robustness.first_use", device]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stderr
