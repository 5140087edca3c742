"""Calls that the attention kernel cannot serve run the model's own code, and give its results."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn

import fusedops
from fusedops.hf.attention import interface

from .attention_cases import assert_fell_back, assert_like_stock, batch_of, counts, model_on, needs_5, patched
from .models import (
    LAYERS,
    tiny,
    twins,
)


def _dense(device):
    return {"attention_mask": (torch.rand(3, 1, 12, 12) > 0.5).to(device) | torch.eye(12, dtype=bool, device=device)}


# reason: (the model, its changes, the layout, a function of the device that gives the call's changes)
FALLBACKS = {
    "it has dropout": ("eager", {"attention_dropout": 0.3}, "right", lambda _: {}),
    "its mask has gaps": ("sdpa", {}, "gaps", lambda _: {}),
    "its mask is a dense tensor": ("sdpa", {}, "full", _dense),
    "the attention weights are asked for": ("soft cap", {}, "left", lambda _: {"output_attentions": True}),
    "does not take this `novelty`": ("sdpa", {}, "right", lambda _: {"novelty": 1}),
}


@needs_5
@pytest.mark.parametrize("reason", FALLBACKS)
def test_fallbacks_match_stock_and_strict_allows_them(reason, device):
    name, changes, layout, call = FALLBACKS[reason]
    stock, model, report = twins(model_on(device, name, **changes), unpad=False, strict=True)
    assert_like_stock(model, stock, batch_of(layout, device, count_pads=True) | call(device))
    assert_fell_back(report, reason, LAYERS)


@needs_5
@pytest.mark.parametrize("how", ["argument", "config", "hook"])
def test_attention_weights_reach_whoever_reads_them(how, device):
    stock, model, report = patched(device, "eager")

    def run(each):
        seen, options = [], {"output_attentions": True} if how == "argument" else {}
        each.config.output_attentions = how == "config"
        for layer in each.model.layers if how == "hook" else ():
            layer.self_attn.register_forward_hook(lambda _, args, output: seen.append(output[1]))
        output = each(**batch_of("right", device), **options)
        return dict(enumerate(output.attentions or seen[:LAYERS]))

    assert_like_stock(model, stock, run)
    assert counts(report) == (0, LAYERS)


@needs_5
@pytest.mark.parametrize("writes", [False, True])
def test_other_code_gets_the_stock_mask(writes, device):
    stock, model, report = patched(device)

    def hook(_, args, kwargs):
        mask = kwargs["attention_mask"]
        if writes:
            mask[1, 0, 5:, 2] = False
        return (args[0] * mask.sum(-1).transpose(1, 2) / 8, *args[1:]), kwargs

    for each in (stock, model):
        each.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    assert_like_stock(model, stock, batch_of("right", device))
    assert counts(report) == (LAYERS - writes, writes)


@needs_5
@pytest.mark.parametrize("replaced", ["eager function", "its helper", "registry entry", "torch's function", "mask"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_replaced_code_is_obeyed(replaced, when, device, monkeypatch):
    model = model_on(device, "eager" if replaced in ("eager function", "its helper") else "window")
    stock, file = copy.deepcopy(model), sys.modules[type(model).__module__]
    report = fusedops.patch(model, unpad=False) if when == "after" else None
    functions, masking = file.ALL_ATTENTION_FUNCTIONS, transformers.masking_utils
    if replaced == "eager function":
        eager = file.eager_attention_forward

        def eager_attention_forward(module, q, *others, **options):
            return eager(module, q.clamp(max=2.5), *others, **options)

        monkeypatch.setattr(file, "eager_attention_forward", eager_attention_forward)
    elif replaced == "its helper":
        monkeypatch.setattr(file, "repeat_kv", lambda x, groups: x.repeat(1, groups, 1, 1))
    elif replaced == "registry entry":
        sdpa = functions["sdpa"]
        monkeypatch.setitem(functions._global_mapping, "sdpa", lambda m, q, *a, **k: sdpa(m, 2 * q, *a, **k))
    elif replaced == "torch's function":
        sdpa = nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: sdpa(2 * q, *a, **k))
    else:
        monkeypatch.setattr(masking, "sliding_window_overlay", lambda _: lambda b, h, q, k: (q - k) % 2 == 0)
    report = report or fusedops.patch(model, unpad=False)
    assert_like_stock(model, stock, batch_of("right", device))
    assert not report.calls["attention"].fused and (report.left or report.calls["attention"].fell_back)


def test_which_heads_have_a_fast_gpu_kernel():
    fast = [(8, 8), (72, 72), (264, 264), (512, 512), (192, 128), (64, 128)]
    assert all(interface.has_fast_gpu_kernel(dtype, *each) for each in fast for dtype in (torch.bfloat16, torch.half))
    assert not any(interface.has_fast_gpu_kernel(torch.bfloat16, *each) for each in [(12, 12), (12, 16), (16, 12)])
    assert not interface.has_fast_gpu_kernel(torch.float32, 64, 64)


@needs_5
@pytest.mark.cuda
def test_a_gpu_leaves_fp32_to_the_model():
    stock, model, report = twins(tiny(device="cuda"), unpad=False)
    assert_like_stock(model, stock, batch_of("right", "cuda"))
    assert_fell_back(report, "no fast kernel", LAYERS)
