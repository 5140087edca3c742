"""PEFT's LoRA layers inside patched blocks, against the stock model."""

import copy

import peft
import pytest
import torch
from peft.tuners.lora.layer import Linear as LoraLinear

import fusedops
from fusedops.autograd import lora

from .models import LAYERS, assert_as_accurate, assert_same, gradients, losses, pickled, tiny, tokens, train_step

PROJECTIONS = {"llama": 7, "qwen2": 7, "qwen3": 7, "phi3": 4}
ALL = 7 * LAYERS


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})


def adapted(model, **options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config(**options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # It starts at 0, which would hide most faults.
                parameter.normal_(0, 0.1)
    return model.train()


def pair(base, **options):
    """(stock, patched before the adapters came, the report)."""
    stock = adapted(copy.deepcopy(base), **options)
    report = fusedops.patch(base)
    return stock, adapted(base, **options), report


def lora_calls(report):
    return report.joins.joined["lora"], report.joins.apart["lora"]


@pytest.mark.parametrize("model_type", PROJECTIONS)
@pytest.mark.parametrize("patched_again", [False, True])
def test_every_adapter_is_fused(model_type, patched_again, device):
    stock, model, report = pair(tiny(model_type, device))
    if patched_again:
        report = fusedops.patch(model, strict=True)
    assert_same(train_step(model, device), train_step(stock, device))
    assert f"lora: {PROJECTIONS[model_type] * LAYERS} calls joined, 0 apart" in str(report)
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("options", [{"lora_dropout": 0.3}, {"use_rslora": True}], ids=str)
def test_options_that_stay_fused(options, device):
    stock, model, report = pair(tiny("llama", device), **options)
    assert_same(train_step(model, device), train_step(stock, device))
    assert lora_calls(report) == (ALL, 0)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fp32_adapters_of_a_bf16_model(dropout, device):
    stock, model, report = pair(tiny("llama", device, torch.bfloat16), lora_dropout=dropout)
    exact = train_step(copy.deepcopy(stock).float(), device)
    assert_as_accurate(train_step(model, device), train_step(stock, device), exact, torch.bfloat16)
    assert lora_calls(report) == (ALL, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device, monkeypatch):
    stock, model, _ = pair(tiny("llama", device))
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        each.enable_input_require_grads()
    products, product = [], lora.adapted_gemm
    monkeypatch.setattr(lora, "adapted_gemm", lambda *arguments: products.append(product(*arguments)))
    assert_same(train_step(model, device), train_step(stock, device))
    assert len(products) >= 2 * ALL
    assert len(products) <= 3 * ALL - (0 if reentrant else LAYERS), "the last product of a layer is not needed again"


def test_weights_may_change_before_backward_where_torch_allows_it(device):
    stock, model, report = pair(tiny("llama", device))
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        loss = model(tokens(device), labels=tokens(device), use_cache=False).loss
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        loss.backward()
    assert_same({"loss": loss, **gradients(model)}, train_step(stock, device))
    assert lora_calls(report) == (ALL, 0)


def _two_active(model):
    torch.manual_seed(3)
    model.add_adapter("second", config(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


def _hooked(path):
    def hook_each(model):
        for layer in model.modules():
            if isinstance(layer, LoraLinear):
                layer.get_submodule(path).register_forward_hook(lambda module, x, y: 1.5 * y)

    return hook_each


def _trainable_embedding(change):
    return lambda model: (change(model), model.get_input_embeddings().requires_grad_())


CHANGES = {
    "two adapters": _two_active,
    "merged": _trainable_embedding(lambda model: model.merge_adapter()),
    "disabled": _trainable_embedding(lambda model: model.disable_adapter_layers()),
    "trainable base": lambda model: model.requires_grad_(),
    **{f"hook on {path or 'layer'}": _hooked(path) for path in ("", "base_layer", "lora_A.default", "lora_B.default")},
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_that_run_apart(change):
    stock, model, report = pair(tiny())
    for each in (stock, model):
        CHANGES[change](each)
    assert_same(train_step(model), train_step(stock))
    assert lora_calls(report) == (0, ALL)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_options_that_run_apart(options):
    stock, model, report = pair(tiny(), **options)
    assert_same(train_step(model), train_step(stock))
    assert lora_calls(report) == (0, ALL)


def test_a_hook_on_the_dropout_still_runs():
    stock, model, report = pair(tiny())
    for each in (stock, model):
        _hooked("lora_dropout.default")(each)
    assert_same(train_step(model), train_step(stock))
    assert lora_calls(report) == (ALL, 0)


def test_a_dropout_in_place_runs_apart():
    stock, model, report = pair(tiny(), lora_dropout=0.3, target_modules=["down_proj"])
    ids, logits = torch.arange(16).view(2, 8), []
    for each in (stock, model):
        for module in each.modules():
            if isinstance(module, torch.nn.Dropout):
                module.inplace = True
        torch.manual_seed(0)
        with torch.no_grad():
            logits.append(each(ids).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert lora_calls(report) == (0, LAYERS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_first_call_under_another_default_dtype(dtype, monkeypatch):
    monkeypatch.setattr("fusedops.hf.linear.lora._findings", {})
    _, model, report = pair(tiny())
    torch.set_default_dtype(dtype)
    try:
        model(torch.arange(16).view(2, 8))
    finally:
        torch.set_default_dtype(torch.float32)
    assert lora_calls(report) == (ALL, 0)


def test_another_formula_runs_apart(monkeypatch):
    forward = LoraLinear.forward
    monkeypatch.setattr(LoraLinear, "forward", lambda layer, x: 1.1 * forward(layer, x))
    stock, model, report = pair(tiny())
    assert_same(train_step(model), train_step(stock))
    assert lora_calls(report) == (0, ALL)


def test_fp32_adapters_of_an_fp16_model_run_apart(device):
    _, model, report = pair(tiny("llama", device, torch.float16))
    train_step(model, device)
    assert lora_calls(report) == (0, ALL)


def test_a_pickled_model():
    stock, model, _ = pair(tiny())
    assert_same(train_step(pickled(model)), train_step(stock))
