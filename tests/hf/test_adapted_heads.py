"""LoRA on the head, and trainable tokens, keep the fused loss."""

import copy

import peft
import pytest
import torch

from tests.support.adapters import add_second, config, pair

from .models import assert_as_accurate, assert_same, losses, small, step, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")

HEADS = {
    "lora": (False, {"target_modules": ["q_proj", "lm_head"]}),
    "lora, tied": (True, {"target_modules": ["lm_head"]}),
    "tokens": (False, {"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [5, 40, 41]}}),
    "tokens, tied": (True, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 40, 41]}),
}


def pair_with(head, device="cpu", dtype=torch.float32, **options):
    is_tied, targets = HEADS[head]
    return pair(small("gemma2", device, dtype, tie_word_embeddings=is_tied), **targets, **options)


@pytest.mark.parametrize("head", HEADS)
def test_the_loss_is_fused(head, device):
    stock, model, report = pair_with(head, device)
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 0)
    assert_same(step(model, device), step(stock, device))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("head", ["lora", "tokens, tied"])
def test_in_bf16(head, autocast, device):
    stock, model, report = pair_with(head, device, torch.bfloat16)
    exact = train_step(copy.deepcopy(stock).float(), device)
    with torch.autocast(device, torch.bfloat16, autocast):
        assert_as_accurate(train_step(model, device), train_step(stock, device), exact, torch.bfloat16)
    assert losses(report) == (1, 0, 0)


def test_dropout_on_the_head(device):
    stock, model, report = pair_with("lora, tied", device, lora_dropout=0.3)
    assert_same(train_step(model, device), train_step(stock, device))
    assert losses(report) == (1, 0, 0)


@pytest.mark.parametrize("head", ["lora", "tokens, tied"])
def test_several_disabled_and_merged_adapters(head):
    stock, model, report = pair_with(head)
    for each in (stock, model):
        each.get_base_model().model.norm.requires_grad_()
        if head == "lora":
            add_second(each, **HEADS[head][1])
    assert_same(train_step(model), train_step(stock))
    with stock.disable_adapter(), model.disable_adapter():
        assert_same(train_step(model), train_step(stock))
    stock, model = stock.merge_and_unload(), model.merge_and_unload()
    assert_same(train_step(model), train_step(stock))
    assert losses(report) == (3, 0, 0)


def test_an_idle_adapter_around_another_kind_is_called():
    model = peft.get_peft_model(small(), peft.LoHaConfig(target_modules=["lm_head"]), mixed=True)
    model.add_adapter("idle", config(target_modules=["lm_head"]))
    model.set_adapter("default")
    stock, model, report = twins(model)
    assert_same(train_step(model), train_step(stock))
    assert losses(report) == (1, 0, 1) and "base layer is a peft.tuners.loha" in str(report)


@pytest.mark.parametrize("path", ["", "base_layer", "lora_B.default"])
def test_hooks_get_real_logits(path):
    stock, model, report = pair_with("lora")
    for each in (stock, model):
        each.get_output_embeddings().get_submodule(path).register_forward_hook(lambda module, x, y: 1.5 * y)
    assert_same(train_step(model), train_step(stock))
    assert losses(report) == (1, 0, 1) and "hooks" in str(report)
