"""Patched models under FSDP1, against the stock model under the same wrapping."""

import functools

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import fusedops
from tests.hf.models import assert_same, gradients, small, tiny_moe

from .zero import CALLS, assert_fused, batch_at

pytestmark = pytest.mark.ranks(2)


def with_lora():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    return peft.get_peft_model(small(), config)


MODELS = {
    "llama": small,
    "tied": lambda: small("qwen3", tie_word_embeddings=True),
    "capped": lambda: small("gemma2", tie_word_embeddings=False, final_logit_softcapping=3.0),
    "experts": lambda: tiny_moe("deepseek_v3", num_hidden_layers=1),
    "lora": with_lora,
}
UNITS = {
    "layers": lambda module: hasattr(module, "self_attn"),
    "head": lambda module: hasattr(module, "self_attn") or getattr(module, "out_features", 0) == 96,
    "projections": lambda module: hasattr(module, "self_attn") or type(module) is nn.Linear,
    # As PEFT's own policy has it
    "adapters": lambda module: (
        hasattr(module, "self_attn") or (type(module) is nn.Linear and module.weight.requires_grad)
    ),
}


def trained(name, units, original_parameters, reentrant, patch):
    torch.manual_seed(0)
    model = MODELS[name]()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report = fusedops.patch(model, strict=True) if patch == "before" else None
    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=UNITS[units])
    wrapped = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=model.device, use_orig_params=original_parameters
    )
    report = fusedops.patch(wrapped, strict=True) if patch == "after" else report
    optimizer, results = torch.optim.SGD(wrapped.parameters(), lr=0.05), {}
    for step in range(CALLS):
        output = wrapped(**batch_at(step))
        output.loss.backward()
        results[step, "loss"] = output.loss.detach()
        if step % 2:
            results |= {(step, key): each.clone() for key, each in gradients(wrapped).items()}
            optimizer.step()
            optimizer.zero_grad()
    return results | ({} if dist.get_rank() else {"late logits": output.logits.detach()}), report


@pytest.mark.parametrize(
    ("name", "units", "original_parameters", "reentrant", "patch"),
    [
        ("llama", "layers", False, None, "after"),
        ("llama", "projections", True, None, "after"),
        ("llama", "head", False, True, "before"),
        ("tied", "layers", True, False, "after"),
        ("capped", "head", False, None, "after"),
        ("experts", "layers", False, None, "after"),
        ("experts", "head", True, False, "before"),
        ("lora", "adapters", False, None, "before"),
        ("lora", "layers", True, None, "after"),
    ],
)
def test_training(name, units, original_parameters, reentrant, patch):
    expected, _ = trained(name, units, original_parameters, reentrant, None)
    ours, report = trained(name, units, original_parameters, reentrant, patch)
    assert_same(ours, expected)
    assert_fused(report, built=0 if dist.get_rank() else 1)
