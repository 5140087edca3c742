"""MoE models, patched, against their stock twins."""

import copy

import peft
import pytest
import torch

import fusedops

from .models import (
    LAYERS,
    MOE_CONFIGS,
    MOE_ONLY,
    TRANSFORMERS_4,
    assert_as_accurate,
    assert_same,
    calls,
    fused_nodes,
    pickled,
    step,
    tiny_moe,
    tokens,
    twins,
)

LEFT = {"deepseek_v3": "not a softmax router", "gpt_oss": "outside transformers' experts"} if TRANSFORMERS_4 else {}
FUSED = [model_type for model_type in MOE_CONFIGS if model_type not in LEFT]
# One model for each form of block.
FORMS = ["mixtral" if TRANSFORMERS_4 else "gpt_oss", "llama4_text"]


def with_idle_experts(results, ours):
    """transformers 4 gives an expert that no token chose no gradient, where ours is zero."""
    return {**{name: torch.zeros_like(ours[name]) for name in ours if ".experts." in name}, **results}


@pytest.mark.parametrize("model_type", MOE_CONFIGS)
def test_loss_gradients_and_router_logits_match_stock(model_type, device):
    stock, model, report = twins(tiny_moe(model_type, device))
    ours, expected = (step(each, device, output_router_logits=True) for each in (model, stock))
    assert_same(ours, with_idle_experts(expected, ours))
    if model_type in ("mixtral", "qwen3_moe", "gpt_oss"):
        assert {"aux_loss", "router 1"} <= ours.keys()
    left = [block.reason for block in report.left if block.kind not in ("rope", "attention", "unpad")]
    if model_type in LEFT:
        assert report.counts["moe"] == 0
        assert len(left) == LAYERS and LEFT[model_type] in left[0]
    else:
        assert (report.counts["moe"], calls(report)["moe"], left) == (LAYERS, (LAYERS, 0), [])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", FUSED)
def test_bf16(model_type, autocast, kernel_device):
    # One layer, with nothing fused before its router, so that both models choose the same experts.
    model = tiny_moe(model_type, kernel_device, torch.float32 if autocast else torch.bfloat16, num_hidden_layers=1)
    stock, model, report = twins(model.eval(), **MOE_ONLY, strict=True)
    exact = step(copy.deepcopy(stock).float(), kernel_device)
    with torch.autocast(kernel_device, torch.bfloat16, enabled=autocast):
        ours, expected = step(model, kernel_device), step(stock, kernel_device)
    assert_as_accurate(ours, with_idle_experts(expected, ours), with_idle_experts(exact, ours), torch.bfloat16)
    assert calls(report) == {"moe": (1, 0)}
    assert fused_nodes(model, kernel_device)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", FORMS)
def test_gradient_checkpointing(model_type, reentrant, device):
    stock, model, report = twins(tiny_moe(model_type, device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, device), step(stock, device))
    assert calls(report)["moe"] == (2 * LAYERS, 0)


@pytest.mark.parametrize("model_type", FUSED)
def test_generate(model_type, device):
    stock, model, report = twins(tiny_moe(model_type, device).eval())
    ids = tokens(device)
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    options["disable_compile"] = True
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
    assert calls(report)["moe"] == (3 * LAYERS, 0)


@pytest.mark.parametrize("model_type", FORMS)
def test_patch_is_local_and_reversible(model_type, device):
    model = tiny_moe(model_type, device)
    other = type(model)(model.config).to(device)
    assert other.config is model.config
    before, config = step(model, device), copy.deepcopy(vars(model.config))
    parameters = {name: (id(p), p.data_ptr()) for name, p in model.named_parameters()}
    random_state = torch.get_rng_state()

    fusedops.patch(model, **MOE_ONLY)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert fused_nodes(model, device) and not fused_nodes(other, device)
    assert vars(model.config) == config
    assert {name: (id(p), p.data_ptr()) for name, p in model.named_parameters()} == parameters

    fusedops.unpatch(model)
    assert not fused_nodes(model, device)
    assert_same(step(model, device), before)
    assert fusedops.patch(model, **MOE_ONLY, moe=False).counts["moe"] == 0
    assert not fused_nodes(model, device)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("model_type", FORMS)
def test_a_copy_is_patched_and_independent(model_type, duplicate, device):
    stock, model, report = twins(tiny_moe(model_type, device), **MOE_ONLY, strict=True)
    clone = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_same(step(clone, device), step(stock, device))
    assert fused_nodes(clone, device)
    assert calls(report) == {}


@pytest.mark.parametrize("model_type", FORMS)
def test_a_step_that_keeps_the_version_is_seen(model_type, device):
    stock, model, report = twins(tiny_moe(model_type, device))
    step(model, device)
    for parameter in (*model.parameters(), *stock.parameters()):
        parameter.data.mul_(0.8)  # as fused AdamW does
    assert_same(step(model, device), step(stock, device))
    assert calls(report)["moe"] == (2 * LAYERS, 0)


@pytest.mark.parametrize("model_type", FORMS)
def test_float64_falls_back(model_type, device):
    stock, model, report = twins(tiny_moe(model_type, device))
    assert_same(step(model.double(), device), step(stock.double(), device))
    assert report.calls["moe"].reasons == {"an input is torch.float64": LAYERS}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text"])
def test_lora_on_the_experts(model_type, patch_first, device):
    if TRANSFORMERS_4 and model_type == "mixtral":
        targets = {"target_modules": ["w1", "w2", "w3"]}
    else:
        targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

    def adapt(model):
        torch.manual_seed(4)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets)).train()

    model = tiny_moe(model_type, device)
    stock = adapt(copy.deepcopy(model))
    report = fusedops.patch(model) if patch_first else None
    model = adapt(model)
    report = report or fusedops.patch(model)
    ours = step(model, device)
    assert any("experts" in name and "lora_A" in name for name in ours)
    assert_same(ours, step(stock, device))
    assert report.calls["moe"].fused == (0 if TRANSFORMERS_4 and model_type != "llama4_text" else LAYERS)
