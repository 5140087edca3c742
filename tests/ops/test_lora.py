"""LoRA's op, against the arithmetic of PEFT's layer."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fusedops import _C
from fusedops.autograd.function import cast_for_gemm
from fusedops.autograd.lora import lora_linear
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, run

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SCALE = 1.7


def reference(x, weight, bias, a, low, b):
    base = F.linear(x, weight, bias)
    low = F.linear(x.to(a.dtype), a) if low is None else low
    return (base + F.linear(low, b) * SCALE).to(base.dtype)


def terms(grads, *inputs):
    magnitudes = {
        name: t if t is None else t.abs().requires_grad_(t.requires_grad)
        for name, t in zip(("x", "weight", "bias", "a", "low", "b"), inputs, strict=True)
    }
    with torch.enable_grad():
        return run(reference, magnitudes, [grads[0].abs()])


OP = SimpleNamespace(reference=reference, terms=terms)


def ours(x, weight, bias, a, low, b):
    return lora_linear(*cast_for_gemm(x, weight, bias), a, low, b, SCALE)


def draw(device, dtype, adapter_dtype, leading=(3, 70), inputs=200, outputs=136, rank=16, size=0.1, with_low=False):
    def values(dtype, *shape, size=1.0):
        return (size * torch.randn(shape)).to(device, dtype)

    given = {
        "x": values(dtype, *leading, inputs).requires_grad_(),
        "weight": values(dtype, outputs, inputs, size=0.05),
        "bias": values(dtype, outputs) if rank % 2 else None,
        "a": None if with_low else values(adapter_dtype, rank, inputs, size=0.1).requires_grad_(),
        "low": values(adapter_dtype, *leading, rank).requires_grad_() if with_low else None,
        "b": values(adapter_dtype, outputs, rank, size=size).requires_grad_(),
    }
    return given, [values(dtype, *leading, outputs)]


def check(inputs, grads, context=contextlib.nullcontext):
    results = run(ours, inputs, grads, context=context)
    assert_results_accurate(OP, results, inputs, grads, context=context)
    return results


@pytest.mark.parametrize("dtypes", [(BF16, FP32), (BF16, BF16), (FP16, FP16), (FP32, FP32)], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [{}, {"size": 10.0}, {"with_low": True}, {"leading": (5,), "inputs": 17, "outputs": 9, "rank": 3}, {"leading": ()}],
    ids=["plain", "large adapter", "low given", "odd", "one token"],
)
def test_accuracy(kernel_device, dtypes, sizes):
    check(*draw(kernel_device, *dtypes, **sizes))


@pytest.mark.cuda
def test_fp32_adapters_keep_their_precision_in_long_sums():
    inputs, grads = draw("cuda", BF16, FP32, leading=(8192,), inputs=4096, outputs=14336)
    assert_same_results(check(inputs, grads), run(ours, inputs, grads))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_autocast(device, dtype):
    inputs, grads = draw(device, dtype, FP32)
    check(inputs, [grads[0].to(BF16)], lambda: torch.autocast(device, BF16))


@pytest.mark.parametrize("trained", [each for n in (1, 2) for each in itertools.combinations("xab", n)], ids="".join)
def test_frozen_inputs(device, trained):
    inputs, grads = draw(device, BF16, FP32)
    everything = run(ours, inputs, grads)
    for name in "xab":
        inputs[name].requires_grad_(name in trained)
    asked = ["out0", *(f"d{name}" for name in trained)]
    assert_same_results(run(ours, inputs, grads), {name: everything[name] for name in asked})


def test_strided_input_and_broadcast_gradient(device):
    inputs, grads = draw(device, BF16, FP32)
    inputs["x"] = inputs["x"].detach().mT.contiguous().mT.requires_grad_()
    check(inputs, [grads[0][:1, :1].expand_as(grads[0])])


def test_no_tokens(device):
    results = run(ours, *draw(device, BF16, FP32, leading=(0,)))
    assert results["out0"].shape == (0, 136)
    assert not results["da"].any() and not results["db"].any()


def test_a_second_derivative_raises():
    inputs, _ = draw("cpu", FP32, FP32)
    (dx,) = torch.autograd.grad(ours(*inputs.values()).sum(), inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dx.sum().backward()


@pytest.mark.sanitize
@pytest.mark.parametrize("swapped", [False, True])
def test_three_parts_hold_every_bit(device, swapped):
    values = torch.randn(5, 301, device=device).T * torch.logspace(-20, 20, 5, device=device)
    slots = values.new_empty(301, 20, dtype=BF16)
    _C.lora_slots(values, slots, 5, 1.0, swapped)
    assert_same_bits(slots[:, :15].double().view(-1, 3, 5).sum(1).float(), values)
    for slot in (int(swapped), 3):
        assert_same_bits(slots.view(-1, 4, 5)[:, slot], values.to(BF16))


@pytest.mark.parametrize(
    ("columns", "dtype", "error", "message"),
    [(6, BF16, ValueError, "slots has 6 columns but must have 1 or 4 times the rank, 2"), (8, FP16, TypeError, "bfl")],
)
def test_bad_slots(columns, dtype, error, message):
    with pytest.raises(error, match=message):
        _C.lora_slots(torch.ones(3, 2), torch.empty(3, columns, dtype=dtype), 2, 1.0, False)
