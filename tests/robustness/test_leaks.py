"""Repeated calls, served or refused, leave memory and reference counts as they were."""

import ctypes
import gc
import sys
from functools import partial

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C
from tests.hf import models
from tests.support.cases import cases
from tests.support.fp8_reference import RECIPES
from tests.support.kernel_calls import each_kernel, valid_calls
from tests.support.producers import Described, Exchanging, Exporter, LegacyExporter, Raising

CALLS = 100_000
SINGLETONS = (None, True, False)  # They are counted before Python 3.12. torch's checkpointing itself leaks a None.
_WINDOWS = 5
_SMALLEST_ALLOCATION = 8  # bytes
_HEAP_NOISE = 4096  # bytes; malloc may serve the same request with a larger chunk
_process = ctypes.CDLL(None)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 4), ("mapped", ctypes.c_int), ("unused", ctypes.c_int * 2))
    _fields_ += (("used", ctypes.c_int), ("after", ctypes.c_int * 2))


def _heap_bytes():
    """What malloc has handed out. Unlike the resident size, it leaves out a sanitizer's quarantine."""
    if sanitized := getattr(_process, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized()
    _process.mallinfo.restype = _Mallinfo
    heap = _process.mallinfo()
    return heap.mapped + heap.used


def _usage(watched, device):
    """Each measure is in units of which a leak would take at least one."""
    if device == "cuda":
        torch.cuda.synchronize()
    gc.collect()
    # It keeps up to 4096 names that were looked up from C.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    counts = {f"references to item {index}": sys.getrefcount(each) for index, each in enumerate(watched)}
    # On a GPU the driver's own queues and pools come and go in the heap.
    memory = torch.cuda.memory_allocated() if device == "cuda" else _heap_bytes()
    return counts | {"objects": sys.getallocatedblocks(), "memory": memory / _SMALLEST_ALLOCATION}


def assert_steady(call, times, watched=(), device="cpu"):
    """A cache that fills grows in some windows of calls, but a leak grows in all of them, by a unit a call."""
    window, usages = times // _WINDOWS, []
    call()
    gc.freeze()  # A collection of all that torch and transformers hold would outlast the calls.
    try:
        for count in (0, *[window] * _WINDOWS):
            for _ in range(count):
                call()
            usages.append(np.array(list((usage := _usage(watched, device)).values())))
    finally:
        gc.unfreeze()
    for name, changes in zip(usage, np.diff(usages, axis=0).T, strict=True):
        drift = max(changes.min(), -changes.max() if name.startswith("references") else 0)
        noise = _HEAP_NOISE / _SMALLEST_ALLOCATION if name == "memory" else 0
        assert drift < max(min(0.75 * window, 1000), noise), f"{name} changed by {changes} in windows of {window} calls"


@pytest.mark.parametrize("measure", ["references", "objects", "memory"])
def test_the_smallest_leak_of_each_kind_is_seen(measure):
    kept, watched = [], object()
    leaks = {
        "references": lambda: kept.append(watched),
        "objects": lambda: kept.append(object()),
        "memory": partial(_process.malloc, _SMALLEST_ALLOCATION),
    }
    with pytest.raises(AssertionError, match=measure if sys.getallocatedblocks() else "changed"):
        assert_steady(leaks[measure], 5000, [watched])


def _ones(*shape):
    return np.ones(shape, np.float32)


def _refused(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, TypeError):
        return
    raise AssertionError("the call was served")


def test_numpy_calls():
    x, weight = _ones(2, 8), _ones(8)
    assert_steady(lambda: fusedops.rms_norm(x, weight), CALLS, [x, weight, x.dtype])


def test_both_passes_of_autograd(device):
    x, weight, dy = (torch.ones(shape, device=device, requires_grad=True) for shape in ((2, 8), (8,), (2, 8)))

    def both():
        torch.autograd.grad(fusedops.rms_norm(x, weight), (x, weight), dy)

    assert_steady(both, CALLS // 2, [x, weight, dy, *SINGLETONS], device)


@pytest.mark.parametrize("producer", [Exporter, LegacyExporter, Described, Exchanging])
def test_other_producers(producer):
    arrays = _ones(2, 8), _ones(2, 8)
    gate, y = map(producer, arrays)
    assert_steady(
        lambda: _C.gated_activation_forward(gate, None, y, "silu"), CALLS // 4, [*arrays, gate, y, *SINGLETONS]
    )


def test_lists():
    weights, biases, splits = [_ones(8, 4), _ones(8, 4)], (_ones(2, 4), _ones(2, 4)), [0] * 4
    x, y, offsets = _ones(1, 4), _ones(1, 4), np.zeros(4, np.int32)

    def both():
        _C.host_split_offsets(splits, offsets, 0)
        _C.grouped_gemm(x, (weights, 2, False), offsets, biases, None, None, None, None, y, True, 0, 0, 0, False)

    assert_steady(both, CALLS // 2, [weights, biases, splits, *weights, *biases, *SINGLETONS])


def test_refusals():
    x, tensor, stranger = _ones(2, 8), torch.ones(2, 8, requires_grad=True), object()
    forward, exported, offsets = _C.gated_activation_forward, Exporter(x), np.zeros(2, np.int32)
    calls = [
        (fusedops.rms_norm, x, _ones(7)),
        (fusedops.rms_norm, x, stranger),
        (fusedops.rms_norm, x, None, stranger),
        (fusedops.rms_norm, x.astype(bool), None),
        (fusedops.rms_norm, tensor, x[0]),
        (forward, exported, None, Raising(x, BufferError), "silu"),
        (forward, exported, None, Described(x, major=2), "silu"),
        (forward, exported, None, exported, "tanh"),
        (_C.host_split_offsets, [1, stranger], offsets, 2),
        (_C.fp8_round_weight_blocks, ([x, stranger], 2, False), None, None, "e4m3"),
    ]

    def refuse_all():
        for call in calls:
            _refused(*call)

    watched = [x, tensor, stranger, exported, offsets, object, np.dtype(bool), *SINGLETONS]
    assert_steady(refuse_all, CALLS // len(calls), watched)


@each_kernel
def test_each_kernel(kernel):
    arguments = [each.detach().clone() if torch.is_tensor(each) else each for each in valid_calls()[kernel]]
    assert_steady(partial(getattr(_C, kernel), *arguments), 500, list(filter(torch.is_tensor, arguments)))


@cases()
def test_each_op_and_module(case, device, monkeypatch):
    case.choose_paths(monkeypatch)
    built = case.build(32, torch.bfloat16, device)
    inputs, grads = case.draw(9, 32, torch.bfloat16, device)
    assert_steady(partial(case.step, built, inputs, grads), 60, [built, *inputs.values(), *grads], device)


@pytest.mark.parametrize(("model_type", "recipe"), [("llama", None), ("qwen3_moe", RECIPES["delayed"])])
def test_a_patched_model_s_steps(model_type, recipe, device):
    model = models.fp8_model(model_type, device, torch.bfloat16, num_hidden_layers=1)
    report = fusedops.patch(model, fp8=recipe)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = models.tokens(device)

    def step():
        model.zero_grad()
        output = model(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        output.logits.sum()

    assert_steady(step, 40, [model, report, ids, *model.parameters()], device)
    assert models.losses(report) == (41, 0, 41)
