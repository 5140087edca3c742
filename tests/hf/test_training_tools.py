"""Whole patched models, the loss included, under the tools that a training script combines."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers

import fusedops
from tests.support.adapters import with_our_masks

from .models import (
    LAYERS,
    assert_all_fused,
    assert_as_accurate,
    assert_same,
    calls,
    gradients,
    losses,
    small,
    tiny,
    tokens,
    train_step,
    twins,
)
from .trainers import assert_ran_fused

GREEDY = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}


def with_lora(model):
    torch.manual_seed(4)
    config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def patched_around(change, model, patch_first):
    """A stock twin and a patched model, both changed, and the report."""
    stock = with_our_masks(change(copy.deepcopy(model)))
    report = fusedops.patch(model, strict=True) if patch_first else None
    model = change(model)
    return stock, model, report or fusedops.patch(model, strict=True)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing(lora, reentrant, patch_first, device):
    def change(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return with_lora(model) if lora else model

    stock, model, report = patched_around(change, tiny(device=device), patch_first)
    ours = train_step(model, device)
    assert any("layers.0.self_attn.q_proj" in name for name in ours)
    assert_same(ours, train_step(stock, device))
    assert (calls(report)["rope"], losses(report)) == ((2 * LAYERS, 0), (1, 0, 0))
    assert_ran_fused(report)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_generates_and_merges(patch_first, device):
    stock, model, report = patched_around(with_lora, small(device=device), patch_first)
    assert torch.equal(*(each.eval().generate(input_ids=tokens(device), **GREEDY) for each in (model, stock)))
    assert_same(*(train_step(each.merge_and_unload().requires_grad_(), device) for each in (model, stock)))
    assert losses(report) == (1, 0, 0)
    assert_all_fused(report, passes=4)


def scaled_steps(model, device):
    """The first overflows and is skipped, and the second is taken."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
    ids = tokens(device)
    for overflows in (True, False):
        before = model.lm_head.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = model(ids, labels=ids, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), torch.equal(model.lm_head.weight, before)) == (2.0**10, overflows)
    return {"loss": loss.detach(), **gradients(model)}


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_autocast_with_a_grad_scaler(model_type, device):
    stock, model, report = twins(small(model_type, device), strict=True)
    exact = train_step(copy.deepcopy(stock), device)
    assert_as_accurate(scaled_steps(model, device), scaled_steps(stock, device), exact, torch.float16)
    assert losses(report) == (2, 0, 0)
    assert_all_fused(report, passes=2)


def device_map(device, **others):
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head")
    return dict.fromkeys(names, 0 if device == "cuda" else "cpu") | others


@pytest.mark.parametrize("patch_first", [False, True])
def test_training_under_a_device_map(patch_first, device):
    def dispatch(model):
        return accelerate.dispatch_model(model, device_map(device), force_hooks=True)

    stock, model, report = patched_around(dispatch, tiny(device=device), patch_first)
    assert all(hasattr(each, "_hf_hook") for each in (model, model.lm_head, model.model.layers[0]))
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 0)
    assert_all_fused(report)


def test_a_layer_offloaded_by_from_pretrained(device, tmp_path):
    stock = tiny(device=device).eval()
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map(device, **{"model.layers.1": "disk"}), offload_folder=tmp_path / "offload"
    )
    report, ids = fusedops.patch(model), tokens(device)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    with torch.no_grad():
        assert_same(*({"loss": each(ids, labels=ids).loss} for each in (model, stock)))
    assert torch.equal(model.generate(ids, **GREEDY), stock.generate(ids, **GREEDY))
    assert losses(report) == (1, 0, 0)
    assert_all_fused(report, passes=4)


@pytest.mark.parametrize("lora", [False, True])
def test_save_pretrained_writes_the_stock_files(lora, device, tmp_path):
    model = small(device=device, tie_word_embeddings=True)
    stock, model, report = twins(with_lora(model) if lora else model, strict=True)
    files, options = [], {"save_embedding_layers": False} if lora else {}  # To decide that, PEFT may ask the hub.
    for name, each in (("ours", model), ("stock", stock)):
        train_step(each, device)
        each.save_pretrained(tmp_path / name, **options)
        # An adapter's config lists a set, in no fixed order.
        paths = [path for path in (tmp_path / name).iterdir() if path.name != "adapter_config.json"]
        files.append({path.name: path.read_bytes() for path in paths})
    assert any(name.endswith(".safetensors") for name in files[0])
    assert files[0] == files[1]
    assert_same(train_step(model, device), train_step(with_our_masks(stock), device))
    assert losses(report) == (2, 0, 0)
    assert_all_fused(report, passes=2)
