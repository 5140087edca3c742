"""Frozen experts with adapters on the routed tokens, against PEFT's merged weights."""

from types import SimpleNamespace

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.autograd.frozen_experts import frozen_experts
from fusedops.ops import four_bit, moe_experts
from fusedops.ops.frozen_experts import Experts
from fusedops.ops.gemm import Gate
from fusedops.ops.lora import Adapter, Layer
from tests.support import moe_references
from tests.support.accuracy import assert_results_accurate, assert_same_results, run

BF16, FP32 = torch.bfloat16, torch.float32
SCALE = 1.7
KINDS = {
    "plain": {},
    "two adapters on up": {"ranks": ((3, 8), ())},
    "down alone": {"ranks": ((), (72,))},
    "four bits": {"is_packed": True},
    "no adapters": {"ranks": ((), ()), "is_packed": True},
    "gpt-oss": {"transposed": True, "bias": True, "gate": moe_references.GPT_OSS},
    "llama 4": {"transposed": True, "scales_input": True, "is_packed": True},
    "odd": {"hidden": 17, "width": 9},
}


def draw(device, dtype, ranks=((16,), (4,)), tokens=300, hidden=136, width=72, **options):
    """(ours, the reference, inputs, grads). Expert 0 gets no token, and some slots are remote."""
    transposed, scales_input, gate = options.get("transposed"), options.get("scales_input"), options.get("gate", {})
    given = moe_references.sample_moe(tokens, hidden, dtype, device, width=width, experts=5, bias=options.get("bias"))
    index = given["top_k_index"].where(given["top_k_index"] > 0, 5)
    stored = [(given[name].mT if transposed else given[name]).detach().contiguous() for name in ("gate_up", "down")]
    stored = [four_bit.encoded(DIRECT, each) for each in stored] if options.get("is_packed") else stored
    dense = [four_bit.decoded(DIRECT, each).mT if transposed else four_bit.decoded(DIRECT, each) for each in stored]
    biases = [given[name].detach() if name in given else None for name in ("gate_up_bias", "down_bias")]
    inputs = {"x": given["x"], "top_k_weights": given["top_k_weights"]}
    inputs["addend"] = torch.randn_like(given["x"]).requires_grad_() if scales_input else None
    for layer, (weight, own) in enumerate(zip(dense, ranks, strict=True)):
        for at, rank in enumerate(own):
            a, b = torch.randn(5, rank, weight.shape[2]) / weight.shape[2] ** 0.5, torch.randn(weight.shape[1], rank, 5)
            inputs[f"a{layer}{at}"] = a.to(device).requires_grad_()
            inputs[f"b{layer}{at}"] = (0.05 * b).to(device).permute(2, 0, 1).requires_grad_()

    def adapters(matrices):
        found = [Adapter(a, b, SCALE) for a, b in zip(matrices[::2], matrices[1::2], strict=True)]
        return found[: len(ranks[0])], found[len(ranks[0]) :]

    def ours(x, weights, addend, *matrices):
        layers = [Layer(*each) for each in zip(stored, biases, adapters(matrices), strict=True)]
        plan = moe_experts.default_plan(Gate(**gate))._replace(scales_input=bool(scales_input))
        return frozen_experts(x, index, weights, Experts(*layers, bool(transposed), plan), dtype, addend)

    def reference(x, weights, addend, *matrices, sign=lambda tensor: tensor):
        merged = []
        for weight, own in zip(dense, adapters(matrices), strict=True):
            merged.append(sign(weight).to(x.dtype))
            for a, b, scale, _ in own:
                merged[-1] = torch.baddbmm(merged[-1], b.to(x.dtype), a.to(x.dtype), alpha=scale)
        if scales_input:
            return moe_references.routed_experts(x, *merged, index, weights, addend)
        cast = [each if each is None else sign(each).to(x.dtype) for each in biases]
        return moe_references.moe_experts(x, *merged, index, weights, *cast, **gate)

    def terms(grads, *values):
        sizes = [each if each is None else each.abs().requires_grad_(each.requires_grad) for each in values]
        with torch.enable_grad():
            return run(reference, dict(zip(inputs, sizes, strict=True)), [grads[0].abs()], sign=abs)

    return ours, SimpleNamespace(reference=reference, terms=terms), inputs, [torch.randn_like(given["x"])]


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_accuracy(kernel_device, dtype, kind):
    ours, op, inputs, grads = draw(kernel_device, dtype, **KINDS[kind])
    assert_results_accurate(op, run(ours, inputs, grads), inputs, grads)


def test_gathering_in_a_pass_of_its_own(device, monkeypatch):
    ours, _, inputs, grads = draw(device, BF16)
    expected = run(ours, inputs, grads)
    monkeypatch.setattr(moe_experts, "SEPARATE_GATHER_FROM", (0, 0))
    assert_same_results(run(ours, inputs, grads), expected)


@pytest.mark.parametrize("kind", ["plain", "llama 4"])
@pytest.mark.parametrize("trained", ["x", "top_k_weights", "a00", "b10"])
def test_frozen_inputs(device, trained, kind):
    ours, _, inputs, grads = draw(device, BF16, **KINDS[kind])
    everything = run(ours, inputs, grads)
    inputs = {name: t if t is None else t.detach().requires_grad_(name == trained) for name, t in inputs.items()}
    assert_same_results(run(ours, inputs, grads), {name: everything[name] for name in ("out0", f"d{trained}")})


def test_no_tokens(device):
    ours, _, inputs, grads = draw(device, BF16, tokens=0)
    results = run(ours, inputs, grads)
    assert results["out0"].shape == (0, 136) and not any(each.any() for each in results.values())


def test_a_second_derivative_raises():
    ours, _, inputs, _ = draw("cpu", FP32)
    (dx,) = torch.autograd.grad(ours(*inputs.values()).sum(), inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dx.sum().backward()
