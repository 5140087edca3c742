"""Frozen layers with adapters, against the arithmetic of PEFT's layer."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

from fusedops.arrays.torch import DIRECT
from fusedops.autograd import lora
from fusedops.autograd.function import cast_for_gemm
from fusedops.ops import four_bit
from fusedops.ops.lora import Adapter, Layer
from tests.support.accuracy import assert_results_accurate, assert_same_results, run
from tests.support.adapters import dropped, mask_like
from tests.support.linear_ops import force_epilogue

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [(BF16, FP32), (BF16, BF16), (FP16, FP16), (FP32, FP32)]
SCALE, SEED = 1.7, 5


class Case:
    """Layers of one x, or an MLP. `ranks` has those of each layer's adapters. The inputs are x, a0, b0, a1..."""

    def __init__(self, device, dtype, adapter_dtype, outputs=(136,), ranks=((16,),), **options):
        def values(dtype, *shape, size=1.0):
            return (size * torch.randn(shape)).to(device, dtype)

        leading, width, size = options.get("leading", (3, 70)), options.get("inputs", 200), options.get("size", 0.1)
        self.is_mlp, self.dropout = options.get("mlp", False), options.get("dropout", 0.0)
        self.inputs, self.layers = {"x": values(dtype, *leading, width).requires_grad_()}, []
        widths = [width] * (len(outputs) - 1) + [sum(outputs[:-1]) // 2 if self.is_mlp else width]
        for rows, columns, own in zip(outputs, widths, ranks, strict=True):
            weight = values(dtype, rows, columns, size=columns**-0.5)
            weight = four_bit.encoded(DIRECT, weight) if options.get("four_bit") else weight
            self.layers.append((weight, values(dtype, rows) if options.get("bias") else None, len(own)))
            for rank in own:
                index = len(self.inputs) // 2
                self.inputs[f"a{index}"] = values(adapter_dtype, rank, columns, size=columns**-0.5).requires_grad_()
                self.inputs[f"b{index}"] = values(adapter_dtype, rows, rank, size=size).requires_grad_()
        self.grads = [values(dtype, *leading, rows) for rows in outputs[-1 if self.is_mlp else 0 :]]

    def _each_layer(self, matrices):
        adapters = (Adapter(a, b, SCALE, self.dropout) for a, b in zip(matrices[::2], matrices[1::2], strict=True))
        return [Layer(weight, bias, [*itertools.islice(adapters, count)]) for weight, bias, count in self.layers]

    def ours(self, x, *matrices):
        layers = [Layer(*cast_for_gemm(x, *layer[:2])[1:], layer.adapters) for layer in self._each_layer(matrices)]
        (x,) = cast_for_gemm(x)
        return lora.mlp(x, layers, "silu") if self.is_mlp else lora.project(x, layers)

    def reference(self, x, *matrices, sign=lambda tensor: tensor):
        torch.manual_seed(SEED)

        def project(x, layer):
            frozen = [each if each is None else sign(each).to(x.dtype) for each in (decoded(layer.weight), layer.bias)]
            y = base = F.linear(x, *frozen)
            for a, b, scale, dropout in layer.adapters:
                cast = x.to(a.dtype)
                y = y + F.linear(F.linear(dropped(cast, dropout) if dropout else cast, a), b) * scale
            return y.to(base.dtype)

        layers = self._each_layer(matrices)
        if not self.is_mlp:
            return tuple(project(x, layer) for layer in layers)
        gate, up = torch.cat([project(x, layer) for layer in layers[:-1]], -1).chunk(2, -1)
        return project(F.silu(gate) * up, layers[-1])

    def terms(self, grads, *inputs):
        magnitudes = {
            name: t.abs().requires_grad_(t.requires_grad) for name, t in zip(self.inputs, inputs, strict=True)
        }
        with torch.enable_grad():
            return run(self.reference, magnitudes, [each if each is None else each.abs() for each in grads], sign=abs)

    def results(self, context=contextlib.nullcontext):
        return run(self.ours, self.inputs, self.grads, context=context)

    def check(self, context=contextlib.nullcontext):
        torch.manual_seed(SEED)
        results = self.results(context)
        assert_results_accurate(self, results, self.inputs, self.grads, context=context)
        return results


def decoded(weight):
    return four_bit.decoded(DIRECT, weight)


QKV = {"outputs": (136, 40, 72), "ranks": ((16,), (), (3, 8))}
MLP = {"outputs": (136, 136, 200), "ranks": ((16,), (4,), (8,)), "mlp": True}
SIZES = {
    "plain": {},
    "large adapter": {"size": 10.0},
    "odd": {"leading": (5,), "inputs": 17, "outputs": (9,), "ranks": ((3,),), "bias": True},
    "one token": {"leading": ()},
    "many tokens": {"leading": (600,), "inputs": 72, "bias": True, **QKV},
    "dropout": {"dropout": 0.3, **QKV},
    "four bits": {"four_bit": True, **QKV},
}
MLPS = {
    "plain": MLP,
    "packed": MLP | {"outputs": (272, 200), "ranks": ((5,), (16,))},
    "up alone": MLP | {"ranks": ((), (8, 8), ())},
    "no adapters": MLP | {"ranks": ((), (), ()), "four_bit": True},
    "biases": MLP | {"bias": True},
    "dropout": MLP | {"dropout": 0.3, "four_bit": True},
}


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", SIZES)
def test_accuracy(kernel_device, dtypes, sizes):
    Case(kernel_device, *dtypes, **SIZES[sizes]).check()


@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize("epilogue", [False, True])
@pytest.mark.parametrize("sizes", MLPS)
def test_mlp(kernel_device, dtypes, epilogue, sizes, monkeypatch):
    force_epilogue(monkeypatch, epilogue)
    Case(kernel_device, *dtypes, **MLPS[sizes]).check()


@pytest.mark.cuda
def test_fp32_adapters_keep_their_precision_in_long_sums():
    case = Case("cuda", BF16, FP32, (14336,), leading=(8192,), inputs=4096)
    assert_same_results(case.check(), case.results())


@pytest.mark.parametrize("sizes", [QKV, MLP], ids=["projections", "mlp"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_autocast(device, dtype, sizes):
    case = Case(device, dtype, FP32, **sizes)
    case.grads = [each.to(BF16) for each in case.grads]
    case.check(lambda: torch.autocast(device, BF16))


@pytest.mark.parametrize("sizes", [QKV, MLP], ids=["projections", "mlp"])
@pytest.mark.parametrize("trained", ["x", "a0", "b0", "a2", "b2", "x b1", "a1 b2"])
def test_frozen_inputs(device, trained, sizes):
    case = Case(device, BF16, FP32, **sizes)
    everything = case.results()
    for name, tensor in case.inputs.items():
        tensor.requires_grad_(name in trained.split())
    asked = [name for name in everything if name.startswith("out") or name[1:] in trained.split()]
    assert_same_results(case.results(), {name: everything[name] for name in asked})


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_an_unused_result(device, dropout):
    case = Case(device, BF16, FP32, dropout=dropout, **QKV)
    case.grads[0] = None
    case.check()
    lora.project(case.inputs["x"], case._each_layer([*case.inputs.values()][1:]))[2].sum().backward()
    assert case.inputs["a0"].grad is None and case.inputs["a1"].grad is not None


def test_strided_input_and_broadcast_gradient(device):
    case = Case(device, BF16, FP32)
    case.inputs["x"] = case.inputs["x"].detach().mT.contiguous().mT.requires_grad_()
    case.grads = [case.grads[0][:1, :1].expand_as(case.grads[0])]
    case.check()


@pytest.mark.parametrize("sizes", [{}, MLP | {"dropout": 0.1}], ids=["projection", "mlp"])
def test_no_tokens(device, sizes):
    results = Case(device, BF16, FP32, leading=(0,), **sizes).results()
    assert results["out0"].shape == (0, 200 if sizes else 136)
    assert not results["da0"].any() and not results["db0"].any()


def test_the_seed_decides_the_masks(device):
    case = Case(device, BF16, FP32, dropout=0.3, **QKV)
    torch.manual_seed(5)
    first, second = case.results(), case.results()
    torch.manual_seed(5)
    assert_same_results(case.results(), first)
    assert not torch.equal(first["out0"], second["out0"])
    kept = torch.stack([mask_like(case.inputs["x"], 0.3).flatten() for _ in range(3)]).float()
    assert (kept.mean(1) - 0.7).abs().max() < 0.012  # five deviations
    assert (kept.corrcoef() - torch.eye(3, device=device)).abs().max() < 0.025


def test_neither_a_mask_nor_a_wider_x_nor_a_decoded_weight_is_kept(device):
    case, saved = Case(device, BF16, FP32, (512,), ((4,),), inputs=512, dropout=0.3, four_bit=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes), lambda _: None):
        case.ours(*case.inputs.values())
    assert case.inputs["x"].nbytes < sum(saved) < 1.25 * case.inputs["x"].nbytes


@pytest.mark.parametrize("sizes", [{}, MLP], ids=["projection", "mlp"])
def test_a_second_derivative_raises(sizes):
    case = Case("cpu", FP32, FP32, **sizes)
    (dx,) = torch.autograd.grad(case.ours(*case.inputs.values())[0].sum(), case.inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        dx.sum().backward()
