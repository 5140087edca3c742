"""Whole models, patched, against their stock twins."""

import pytest
import torch

import fusedops

from .models import (
    LAYERS,
    TRANSFORMERS_4,
    assert_all_fused,
    assert_same,
    assert_same_in_each_precision,
    attention_counts,
    calls,
    losses,
    step,
    tiny,
    tokens,
    twins,
)

COUNTS = {"rope": LAYERS, "norm": 2 * LAYERS + 1, "moe": 0, "loss": 1, **attention_counts()}
# name: (model type, changes to the config, MLPs a layer, rotations a layer, norms a layer)
MODELS = {
    "llama": ("llama", {}, 1, 1, 2),
    "llama with biases": ("llama", {"mlp_bias": True, "hidden_act": "gelu"}, 1, 1, 2),
    "phi3: packed, partial": ("phi3", {"partial_rotary_factor": 0.5}, 1, 1, 2),
    "qwen3: norms on heads": ("qwen3", {}, 1, 1, 4),
    "gemma2: 1 + weight": ("gemma2", {}, 1, 1, 4),
    "olmo2: fp32 rope and weight": ("olmo2", {}, 1, 1, 4),
    "olmo: no weight": ("olmo", {}, 1, 1, 2),
    "cohere: interleaved, mean": ("cohere", {}, 1, 1, 1),
    "glm: spread tables": ("glm", {}, 1, 1, 2),
    "stablelm: LayerNorm": ("stablelm", {}, 1, 1, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_stock(name, device):
    model_type, changes, mlps, ropes, norms = MODELS[name]
    stock, model, report = twins(tiny(model_type, device, **changes), strict=True)
    assert report.counts == {
        "mlp": mlps * LAYERS,
        "rope": ropes * LAYERS,
        "norm": norms * LAYERS + 1,
        "moe": 0,
        "loss": 1,
        **attention_counts(),
    }
    assert_same_in_each_precision(step, model, stock, device)
    assert_all_fused(report, passes=3)
    assert losses(report) == (3, 0, 3)


def test_mixtral_without_its_moe_blocks(device):
    stock, model, report = twins(tiny("mixtral", device, num_local_experts=4), moe=False)
    assert_same(step(model, device), step(stock, device))
    # transformers 5 keeps all the experts in two tensors, and has no MLP modules.
    mlps = 4 * LAYERS if TRANSFORMERS_4 else 0
    assert report.counts == {"mlp": mlps, **COUNTS}
    assert_all_fused(report)


def test_half_width_tables_of_gpt_oss(device):
    stock, model, report = twins(tiny("gpt_oss", device, num_local_experts=4, num_experts_per_tok=2))
    assert_same(step(model, device), step(stock, device))
    assert calls(report)["rope"] == (LAYERS, 0)


def test_ungated_mlps_are_left_and_reported(device):
    stock, model, report = twins(tiny("gpt_neox", device))
    assert_same(step(model, device), step(stock, device))
    assert report.counts == {"mlp": 0, **COUNTS}
    assert "mlp: 2 x GPTNeoXMLP (gpt_neox.layers.0.mlp, ...): it has no gate" in str(report)
    assert_all_fused(report)


def test_each_row_has_its_own_positions(device):
    stock, model, report = twins(tiny("llama", device))
    positions = torch.stack([torch.arange(12), 3 * torch.arange(12)]).to(device)
    ours, expected = (
        {"logits": m(tokens(device), attention_mask=torch.ones_like(positions), position_ids=positions).logits}
        for m in (model, stock)
    )
    assert_same(ours, expected)
    assert_all_fused(report)


def test_generate(device):
    stock, model, report = twins(tiny("llama", device).eval(), strict=True)
    ids = tokens(device)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
    assert_all_fused(report, passes=5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    stock, model, report = twins(tiny("llama", device), strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, device), step(stock, device))
    assert calls(report)["rope"] == (2 * LAYERS, 0)


def test_outputs_collected_by_hooks(device):
    stock, model, report = twins(tiny("llama", device, attn_implementation="eager"))
    ours, expected = (m(tokens(device), output_attentions=True, output_hidden_states=True) for m in (model, stock))
    assert len(ours.attentions) == LAYERS
    for name in ("attentions", "hidden_states"):
        assert_same(dict(enumerate(ours[name])), dict(enumerate(expected[name])))
    assert_all_fused(report, unless="the attention weights are asked for")
    fusedops.unpatch(model)
    assert_same(step(model, device), step(stock, device))
    assert_all_fused(report, unless="the attention weights are asked for")


def test_float64_falls_back(device):
    stock, model, report = twins(tiny("llama", device))
    ours, expected = step(model.double(), device), step(stock.double(), device)
    assert_same(ours, expected)
    assert calls(report) == {kind: (0, report.counts[kind]) for kind in ("mlp", "rope", "norm")}
    assert report.calls["attention"].fell_back == report.counts["attention"]
    assert losses(report) == (0, 1, 1)
    assert "5 x an input is torch.float64" in str(report)
