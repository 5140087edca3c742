"""The 4-bit layers of bitsandbytes inside patched blocks, with and without adapters, against the stock model."""

import copy
import subprocess
import sys

import bitsandbytes
import peft
import pytest
import torch

import fusedops
from tests.support.adapters import adapted, add_second, checkpointed, joins, pair, quantised, with_our_masks

from .attention_cases import batch_of
from .models import LAYERS, assert_as_accurate, assert_same, losses, tiny, tokens, train_step, twins

ALL = 7 * LAYERS
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = {
    "nf4": {},
    "fp4, twice": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "nf4, twice, stored as bf16": {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": BF16},
}


@pytest.fixture(autouse=True)
def _bitsandbytes_compiles_nothing():
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_fused(report, calls=ALL, adapters=True):
    assert joins(report, "four_bit") == (calls, 0) and joins(report) == (calls * adapters, 0), report


def in_fp32(stock):
    """With no rounding of the decoded weights either."""
    exact = copy.deepcopy(stock)
    for parameter in exact.parameters():
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.float()
    for layer in exact.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.compute_dtype = layer.weight.quant_state.dtype = FP32
    return exact


@pytest.mark.parametrize(("model_type", "projections"), [("llama", 7), ("qwen2", 7), ("phi3", 4)])
@pytest.mark.parametrize("kind", FORMATS)
def test_qlora(kind, model_type, projections, device):
    stock, model, report = pair(quantised(tiny(model_type, device), **FORMATS[kind]))
    assert_same(train_step(model, device), train_step(stock, device))
    assert_fused(report, projections * LAYERS)
    assert losses(report) == (1, 0, 0) and report.joins.joined["qkv"] == LAYERS * (projections == 7)


def test_without_adapters(device):
    stock, model, report = twins(quantised(tiny("llama", device, intermediate_size=75)))
    assert_same(train_step(model, device), train_step(stock, device))
    assert_fused(report, adapters=False)


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("compute", [BF16, FP32], ids=str)
@pytest.mark.parametrize("prepared", [False, True])
def test_in_bf16(prepared, compute, autocast, device):
    base = quantised(tiny("qwen2", device, BF16), bnb_4bit_compute_dtype=compute, bnb_4bit_use_double_quant=True)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False) if prepared else base
    stock, model, report = pair(base, lora_dropout=0.2)
    exact = in_fp32(with_our_masks(stock))
    with torch.autocast(device, BF16, autocast):
        ours, theirs = train_step(model, device), train_step(stock, device)
    assert_as_accurate(ours, theirs, train_step(exact, device), BF16)
    if prepared and compute is FP32 and not autocast:  # Its backward alone rounds the weights.
        assert_same(ours, theirs)
    assert_fused(report)


def test_fp16_under_autocast(device):
    stock, model, report = pair(quantised(tiny("llama", device, FP16)))
    with torch.autocast(device, FP16):
        ours, theirs = train_step(model, device), train_step(stock, device)
    assert_as_accurate(ours, theirs, train_step(in_fp32(stock), device), FP16)
    assert_fused(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    stock, model, report = pair(quantised(tiny("llama", device)))
    checkpointed(reentrant, stock, model)
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report, "four_bit")[0] > ALL and not report.joins.reasons


@pytest.mark.filterwarnings("ignore:.*erge lora module to 4-bit")
def test_several_disabled_and_merged_adapters(device):
    stock, model, report = pair(quantised(tiny("llama", device)))
    for each in (stock, model):
        add_second(each)
        each.get_input_embeddings().requires_grad_()
    assert_same(train_step(model, device), train_step(stock, device))
    with stock.disable_adapter(), model.disable_adapter():
        assert_same(train_step(model, device), train_step(stock, device))
    for each in (stock, model):
        each.merge_adapter()
    assert_same(train_step(model, device), train_step(stock, device))
    assert_fused(report, 3 * ALL)


def test_padding_is_dropped(device):
    stock, model, report = pair(quantised(tiny("llama", device, BF16)))
    batch = batch_of("right", device)
    ours, theirs, exact = (train_step(each, device, **batch) for each in (model, stock, in_fp32(stock)))
    assert_as_accurate(ours, theirs, exact, BF16)
    assert report.calls["unpad"].fused == 1, report
    assert_fused(report)


def test_a_layer_that_takes_its_dtype_from_its_first_input():
    base = quantised(tiny(dtype=BF16))
    layers = [each for each in base.modules() if isinstance(each, bitsandbytes.nn.Linear4bit)]
    for layer in layers:
        layer.compute_dtype, layer.compute_type_is_set = None, False
    _, model, report = twins(base)
    train_step(model)
    assert {layer.compute_dtype for layer in layers} == {BF16}
    assert_fused(report, adapters=False)


@pytest.mark.cuda
def test_generation_is_left_to_bitsandbytes():
    _, model, report = twins(quantised(tiny("llama", "cuda", BF16)).eval())
    with torch.no_grad():
        model(tokens("cuda", (1, 1)))
        model(tokens("cuda", (2, 32)))
    assert joins(report, "four_bit") == (ALL, ALL) and "so few tokens" in str(report)


def test_a_changed_forward_runs_apart(monkeypatch):
    stock, model, report = pair(quantised(tiny()))
    train_step(model)
    matmul = bitsandbytes.matmul_4bit
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", lambda *args, **kwargs: 1.1 * matmul(*args, **kwargs))
    assert_same(train_step(model), train_step(stock))
    assert joins(report, "four_bit") == (ALL, ALL) and "another formula" in str(report)


WITHOUT_US = """
import sys, peft, torch, transformers
sys.modules["fusedops"] = None
folder = sys.argv[1]
base = transformers.AutoModelForCausalLM.from_pretrained(folder + "/base", device_map="cpu")
model = peft.PeftModel.from_pretrained(base, folder + "/adapter").train()
ids, logits = torch.load(folder + "/expected.pt")
with torch.compiler.set_stance("force_eager"):
    torch.testing.assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)
"""


def test_a_trained_adapter_gives_the_same_outputs_without_fusedops(tmp_path):
    base = quantised(tiny())
    base.save_pretrained(tmp_path / "base")
    report = fusedops.patch(model := adapted(base))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        train_step(model)
        optimizer.step()
    model.save_pretrained(tmp_path / "adapter")
    torch.save((tokens(), model(tokens()).logits.detach()), tmp_path / "expected.pt")
    assert_fused(report, 3 * ALL)
    subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path], check=True)
