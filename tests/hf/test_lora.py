"""PEFT's LoRA layers inside patched blocks, against the stock model."""

import contextlib
import copy

import pytest
import torch
from peft.tuners.lora.layer import Linear as LoraLinear
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops.hf.linear.lora import active_adapters
from fusedops.ops import lora
from tests.support.adapters import add_second, checkpointed, joins, pair, with_our_masks

from .models import LAYERS, assert_as_accurate, assert_same, gradients, losses, pickled, tiny, tokens, train_step

PROJECTIONS = {"llama": 7, "qwen2": 7, "qwen3": 7, "phi3": 4}
ALL = 7 * LAYERS


@pytest.mark.parametrize("model_type", PROJECTIONS)
@pytest.mark.parametrize("patched_again", [False, True])
def test_every_adapter_is_fused(model_type, patched_again, device):
    stock, model, report = pair(tiny(model_type, device))
    if patched_again:
        report = fusedops.patch(model, strict=True)
    assert_same(train_step(model, device), train_step(stock, device))
    assert f"lora: {PROJECTIONS[model_type] * LAYERS} calls joined, 0 apart" in str(report)
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["up_proj"], ["o_proj", "down_proj"]], ids=" ".join)
def test_adapters_on_some_projections(targets, device):
    stock, model, report = pair(tiny("qwen2", device), target_modules=targets, use_rslora=True)
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report) == (len(targets) * LAYERS, 0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fp32_adapters_of_a_bf16_model(dropout, autocast, device):
    stock, model, report = pair(tiny("llama", device, torch.bfloat16), lora_dropout=dropout)
    with torch.autocast(device, torch.bfloat16, autocast):
        ours, theirs = train_step(model, device), train_step(with_our_masks(stock), device)
    assert_as_accurate(ours, theirs, train_step(copy.deepcopy(stock).float(), device), torch.bfloat16)
    assert joins(report) == (ALL, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant, device):
    stock, model, report = pair(tiny("llama", device), lora_dropout=0.3)
    plain = train_step(model, device)
    assert_same(plain, train_step(with_our_masks(stock), device))
    checkpointed(reentrant, model)
    assert_same(train_step(model, device), plain)
    assert joins(report)[0] > 2 * ALL and not joins(report)[1]


def _watch(path):
    return lambda model: (
        model.get_base_model().model.layers[0].get_submodule(path).register_forward_hook(lambda *_: None)
    )


class _Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


WATCHERS = {
    **{path: _watch(path) for path in ("self_attn.k_proj", "mlp.act_fn", "mlp.up_proj.lora_dropout.default")},
    "a dispatch mode": lambda model: _Watching(),
}


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_layer_that_runs_apart_in_one_pass_of_a_checkpoint_keeps_its_mask(watcher, watched, device):
    stock, model, report = pair(tiny("llama", device), lora_dropout=0.3)
    checkpointed(True, model)
    torch.manual_seed(2)
    with WATCHERS[watcher](model) if watched == "forward" else contextlib.nullcontext():
        loss = model(tokens(device), labels=tokens(device), use_cache=False).loss
    with WATCHERS[watcher](model) if watched == "backward" else contextlib.nullcontext():
        loss.backward()
    assert_same({"loss": loss, **gradients(model)}, train_step(with_our_masks(stock), device))
    assert ALL <= joins(report)[0] < 2 * ALL


def test_variants_and_unpatched_models_have_torchs_masks():
    stock, model, _ = pair(tiny(), lora_dropout=0.3, use_dora=True)
    assert_same(train_step(model), train_step(stock))
    stock, model, report = pair(tiny(), lora_dropout=0.3)
    assert_same(train_step(model), train_step(pickled(model)))
    fusedops.unpatch(model)
    assert_same(train_step(model), train_step(stock))
    assert joins(report) == (ALL, 0)


def test_there_is_no_dropout_in_evaluation(device):
    stock, model, report = pair(tiny("llama", device), lora_dropout=0.3)
    assert_same(train_step(model.eval(), device), train_step(stock.eval(), device))
    assert joins(report) == (ALL, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_stops_before_the_last_product_if_it_can(reentrant, device, monkeypatch):
    stock, model, _ = pair(tiny("llama", device))
    checkpointed(reentrant, stock, model)
    products, product = [], lora._multiply
    monkeypatch.setattr(lora, "_multiply", lambda *arguments: products.append(product(*arguments)))
    assert_same(train_step(model, device), train_step(stock, device))
    assert len(products) == 3 * ALL - (0 if reentrant else LAYERS)


def test_weights_may_change_before_backward_where_torch_allows_it(device):
    stock, model, report = pair(tiny("llama", device))
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        loss = model(tokens(device), labels=tokens(device), use_cache=False).loss
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        loss.backward()
    assert_same({"loss": loss, **gradients(model)}, train_step(stock, device))
    assert joins(report) == (ALL, 0)


def _hooked(path):
    def hook_each(model):
        for layer in model.modules():
            if isinstance(layer, LoraLinear):
                layer.get_submodule(path).register_forward_hook(lambda module, x, y: 1.5 * y)

    return hook_each


def _trainable_embedding(change):
    return lambda model: (change(model), model.get_input_embeddings().requires_grad_())


STATES = {
    "two adapters": add_second,
    "the second alone": lambda model: (add_second(model), model.set_adapter("second")),
    "merged": _trainable_embedding(lambda model: model.merge_adapter()),
    "unmerged": lambda model: (model.merge_adapter(), model.unmerge_adapter()),
    "disabled": _trainable_embedding(lambda model: model.disable_adapter_layers()),
}


@pytest.mark.parametrize("state", STATES)
def test_states_that_stay_fused(state, device):
    stock, model, report = pair(tiny("llama", device))
    for each in (stock, model):
        STATES[state](each)
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report) == (ALL, 0)


def test_disabling_merged_adapters_unmerges_them():
    stock, model, report = pair(tiny())
    for each in (stock, model):
        STATES["merged"](each), STATES["disabled"](each)
    for _ in range(2):
        assert_same(train_step(model), train_step(stock))
    assert joins(report) == (ALL, ALL)


CHANGES = {
    "weight or bias is trained": lambda model: model.requires_grad_(),
    "x it has hooks": _hooked(""),
    "in its base layer, it has hooks": _hooked("base_layer"),
    "matrices have hooks": _hooked("lora_A.default"),
    "its adapter's matrices": _hooked("lora_B.default"),
    "its dropout has hooks": _hooked("lora_dropout.default"),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_changes_that_run_apart(reason):
    stock, model, report = pair(tiny())
    for each in (stock, model):
        CHANGES[reason](each)
    assert_same(train_step(model), train_step(stock))
    assert joins(report) == (0, ALL) and reason in str(report)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(("option", "reason"), [("use_dora", "is a DoraLinearVariant"), ("lora_bias", "has a bias")])
def test_options_that_run_apart(option, reason):
    stock, model, report = pair(tiny(), **{option: True})
    assert_same(train_step(model), train_step(stock))
    assert joins(report) == (0, ALL) and report.joins.reasons["lora"] == {f"its adapter {reason}": ALL}


@pytest.mark.parametrize("use_dora", [False, True])
def test_layers_from_before_peft_had_variants(use_dora):
    _, model, _ = pair(tiny(), use_dora=use_dora)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    vars(layer).pop("lora_variant", None)
    found = active_adapters(layer)
    assert found == "its adapter is DoRA" if use_dora else found[0].a is layer.lora_A.default.weight


def test_a_replaced_dropout_function_runs(monkeypatch):
    stock, model, report = pair(tiny(), lora_dropout=0.3)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *others, **options: (1 - p) * x)
    assert_same(train_step(model), train_step(stock))
    assert joins(report) == (0, ALL)


def test_one_layer_that_runs_apart_leaves_its_neighbours_fused(device):
    stock, model, report = pair(tiny("llama", device))
    for each in (stock, model):
        layer = each.get_base_model().model.layers[0]
        for projection in (layer.self_attn.k_proj, layer.mlp.up_proj):
            projection.register_forward_hook(lambda module, x, y: 1.5 * y)
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report) == (ALL - 2, 2)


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
    assert joins(report) == (0, LAYERS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_first_call_under_another_default_dtype(dtype, monkeypatch):
    monkeypatch.setattr("fusedops.hf.core.class_probe._findings", {})
    _, model, report = pair(tiny())
    torch.set_default_dtype(dtype)
    try:
        model(torch.arange(16).view(2, 8))
    finally:
        torch.set_default_dtype(torch.float32)
    assert joins(report) == (ALL, 0)


def test_another_formula_runs_apart(monkeypatch):
    forward = LoraLinear.forward
    monkeypatch.setattr(LoraLinear, "forward", lambda layer, x: 1.1 * forward(layer, x))
    stock, model, report = pair(tiny())
    assert_same(train_step(model), train_step(stock))
    assert joins(report) == (0, ALL)


def test_fp32_adapters_of_an_fp16_model_run_apart(device):
    _, model, report = pair(tiny("llama", device, torch.float16))
    train_step(model, device)
    assert joins(report) == (0, ALL)


def test_a_pickled_model():
    stock, model, _ = pair(tiny())
    assert_same(train_step(pickled(model)), train_step(stock))
