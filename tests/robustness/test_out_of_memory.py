"""Whichever allocation fails, the error reaches the caller and the next call is right."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import _torch, fp8
from tests.hf import models
from tests.support.accuracy import assert_same_results
from tests.support.cases import cases, state_of
from tests.support.fp8_reference import RECIPES


class _Failing(TorchDispatchMode):
    """Lets so many of torch's allocations through, and fails the next."""

    def __init__(self, allowed):
        super().__init__()
        self.left = allowed

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or op._schema.is_mutable):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError("no memory is left")
        return op(*args, **(kwargs or {}))


def _runs_out(call, allowed):
    # The ops are not told of the mode, so that they take their eager path.
    with mock.patch.object(_torch, "dispatch_modes", int), _Failing(allowed) as mode:
        try:
            call()
        except torch.OutOfMemoryError:
            return True
    assert mode.left >= 0, "the error was swallowed"
    return False


def _snapshot(built):
    return {name: each.clone() for name, each in state_of(built).items()}


def _assert_recovers_from_each_allocation(case, device, through=lambda built: built):
    """Scales and main_grads are as before the step or as after it, and nothing else is left of it.

    The failing step has the larger values, so that an amax that lingered would show in the next.
    """
    inputs, grads = case.draw(9, 32, torch.bfloat16, device)
    larger = {name: 4 * each if each.is_floating_point() else each for name, each in inputs.items()}

    def fresh():
        built = case.build(32, torch.bfloat16, device)
        return built, case.step(built, inputs, grads)

    def larger_step(built):
        case.step(built, larger, [4 * each for each in grads], through(built))

    built, expected = fresh()
    before = _snapshot(built)
    larger_step(built)
    after = _snapshot(built)
    for allowed in itertools.count():
        built = fresh()[0] if before else built
        if not _runs_out(partial(larger_step, built), allowed):
            break
        assert fp8.context.autocast_recipe() is None
        for name, value in state_of(built).items():
            assert ((value == before[name]) | (value == after[name])).all(), f"{name}, after allocation {allowed}"
        if before:
            twin = case.build(32, torch.bfloat16, device)
            twin.load_state_dict(built.state_dict())
            expected = case.step(twin, inputs, grads)
        assert_same_results(case.step(built, inputs, grads), expected)
        if before:
            assert_same_results(*({k: v for k, v in state_of(m).items() if "fp8." in k} for m in (built, twin)))
    assert allowed > len(grads)


@cases()
def test_each_op_and_module(case, device, monkeypatch):
    case.choose_paths(monkeypatch)
    _assert_recovers_from_each_allocation(case, device)


@cases("Linear-delayed", "fp8_experts-delayed")
def test_fp8_in_a_checkpoint(case, device):
    _assert_recovers_from_each_allocation(case, device, lambda built: partial(checkpoint, built, use_reentrant=False))


@cases("Linear-delayed")
def test_the_call_that_makes_the_scales(case, device):
    inputs, grads = case.draw(9, 32, torch.bfloat16, device)
    for allowed in itertools.count():
        built, twin = (case.build(32, torch.bfloat16, device) for _ in range(2))
        if not _runs_out(partial(case.step, built, inputs, grads), allowed):
            break
        twin.load_state_dict(built.state_dict())
        assert_same_results(case.step(built, inputs, grads), case.step(twin, inputs, grads))
    assert allowed > 3


def _patched(device, model_type="llama", **options):
    model = models.fp8_model(model_type, device, torch.bfloat16, num_hidden_layers=1)
    return model, fusedops.patch(model, **options)


@pytest.mark.parametrize(
    ("model_type", "recipe", "stride"), [("llama", None, 1), ("qwen3_moe", RECIPES["current"], 7)], ids=["bf16", "fp8"]
)
def test_a_patched_step(model_type, recipe, stride, device):
    model, report = _patched(device, model_type, fp8=recipe)
    expected, rows = models.train_step(model, device), torch.ones(64, dtype=torch.bfloat16, device=device)
    for allowed in itertools.count(step=stride):
        if not _runs_out(partial(models.train_step, model, device), allowed):
            break
        assert type(model.lm_head(rows)) is torch.Tensor, "the head is still making lazy logits"
        fused = report.calls["loss"].fused
        assert_same_results(models.train_step(model, device), expected)
        assert models.losses(report) == (fused + 1, 0, 0)
    assert allowed > 50
    assert not any(fell_back for _, fell_back in models.calls(report).values())


def test_lazy_logits_can_be_read_again(device):
    model, report = _patched(device)
    ids = models.tokens(device)
    expected = model(input_ids=ids).logits.detach()
    for allowed in itertools.count():
        logits, built = model(input_ids=ids, labels=ids).logits, report.logits_built
        if not _runs_out(logits.detach, allowed):
            break
        assert torch.equal(logits.detach(), expected)
        assert report.logits_built == built + 1
    assert allowed > 0


_SHORT_OF_ADDRESSES = """
import resource
import numpy as np
import fusedops

x, y = np.ones((512, 512), np.float32), np.zeros((512, 512), np.float32)
products = (
    lambda: fusedops._C.dense_gemm(x, x, None, y, None, False, False),
    lambda: fusedops._C.grouped_gemm(x, x, None, None, None, None, None, None, y, False, 0, 0, 0, False),
    lambda: fusedops._C.grouped_weight_gradient(x, x, None, None, None, y, False, 0, 0, 0, False),
)
limits = resource.getrlimit(resource.RLIMIT_AS)
with open("/proc/self/statm") as sizes:
    mapped = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**21, limits[1]))  # half of a product's scratch
for call in (*products, lambda: fusedops.rms_norm(np.broadcast_to(x[0], (2**20, 512)), None)):
    try:
        call()
    except MemoryError:
        print("refused", y.any())
resource.setrlimit(resource.RLIMIT_AS, limits)
for call in products:
    y.fill(0)
    call()
    print("served", (y == 512).all())
"""


def test_the_cpu_kernels_scratch():
    sanitizer = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":allocator_may_return_null=1"}
    command = [sys.executable, "-c", _SHORT_OF_ADDRESSES]
    finished = subprocess.run(command, env=os.environ | sanitizer, capture_output=True, text=True, timeout=120)
    assert finished.stdout.splitlines() == ["refused False"] * 4 + ["served True"] * 3, finished.stderr


@contextlib.contextmanager
def _gpu_with_only(spare_bytes):
    """Caps this process's allocator, and leaves the card to the others."""
    gc.collect()
    torch.cuda.empty_cache()
    before, (_, total) = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", [None, RECIPES["current"]], ids=["bf16", "fp8"])
def test_a_batch_too_large_for_the_gpu(recipe):
    model, _ = _patched("cuda", fp8=recipe)
    expected = models.train_step(model, "cuda")
    ids = models.tokens("cuda", (2**15, 32))  # 128 MiB for each hidden state
    gc.collect()
    held = torch.cuda.memory_allocated()
    with _gpu_with_only(300 * 2**20):
        with pytest.raises(torch.OutOfMemoryError):
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        with pytest.raises(torch.OutOfMemoryError):
            fusedops.rms_norm(torch.ones(1, device="cuda").expand(2**24, 4096), None)
        gc.collect()
        assert torch.cuda.memory_allocated() == held
        assert_same_results(models.train_step(model, "cuda"), expected)
