"""Norms that write the codes of the FP8 node after them, against the same model with that join off."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb

import fusedops
from fusedops.autograd.coded_norm import CodedNorm
from fusedops.hf.layer import norm_cast
from tests.support.accuracy import assert_same_results
from tests.support.fp8_reference import RECIPES
from tests.support.memory import recorded_launches

from .models import scales_of, small, step, tokens

each = pytest.mark.parametrize


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(norm_cast, "LEAST_VALUES", 1)


def warmed(device="cpu", dtype=torch.bfloat16, model_type="llama", recipe="delayed", attention=None):
    """A model whose scales are known to be warm, its twin and its report."""
    model = small(model_type, device, dtype, attn_implementation="eager")
    if attention is not None:
        model.model.layers[0].self_attn.__class__ = attention
    report = fusedops.patch(model, fp8=RECIPES[recipe])
    twin = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as context, torch.no_grad():
        context.setattr(norm_cast, "JOINS_NORM", False)
        for one in (model, twin) * (4 if device == "cuda" else 2):
            one(tokens(device), use_cache=False).logits.cpu()
    return model, twin, report


def compare(model, twin, work):
    """Counts the kernels that the model launched."""
    with recorded_launches() as launches:
        ours = work(model)
    with pytest.MonkeyPatch.context() as context:
        context.setattr(norm_cast, "JOINS_NORM", False)
        assert_same_results(ours, work(twin))
    torch.testing.assert_close(scales_of(model), scales_of(twin), rtol=0, atol=0)
    return Counter(kernel for kernel, _ in launches)


@each(
    ("model_type", "dtype", "autocast"),
    [("llama", torch.bfloat16, False), ("llama", torch.float32, True), ("qwen2", torch.bfloat16, False)]
    + [(name, torch.bfloat16, False) for name in ("qwen3", "gemma")],
)
def test_the_same_bits_and_scales(model_type, dtype, autocast, device):
    model, twin, report = warmed(device, dtype, model_type)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            counts = compare(model, twin, lambda one: step(one, device))
        assert (counts["fp8_norm_forward"], counts["add_rms_norm_forward"], counts["fp8_cast"]) == (2, 0, 6)
        for one in (model, twin):
            one.model.layers[0].input_layernorm.weight.detach().add_(0.5)
    assert report.joins.joined["fp8_norm"] == 4


def test_frozen_projections_and_evaluation_get_no_transposed_codes(device):
    model, twin, _ = warmed(device)
    for one in (model, twin):
        one.model.layers[0].mlp.requires_grad_(False)
    assert compare(model, twin, lambda one: step(one, device))["fp8_norm_forward"] == 2
    with recorded_launches() as launches:
        step(model, device)
    step(twin, device)
    assert [given[7] is None for kernel, given in launches if kernel == "fp8_norm_forward"] == [False, True]
    with torch.inference_mode():
        assert compare(model, twin, lambda one: {"y": one(tokens(device)).logits})["fp8_norm_forward"] == 1


@each("name", ["post_attention_layernorm", "mlp", "mlp.up_proj", "input_layernorm", "self_attn", "self_attn.k_proj"])
def test_a_hook_keeps_its_norm_apart(name):
    model, twin, _ = warmed()
    for one in (model, twin):
        one.model.layers[0].get_submodule(name).register_forward_hook(lambda *_: None)
    counts = compare(model, twin, step)
    assert (counts["fp8_norm_forward"], counts["rms_norm_forward"] + counts["add_rms_norm_forward"]) == (1, 2)


@each("why", ["current", "mxfp8", "cold", "small", "checkpoint", "reentrant"])
def test_what_keeps_both_apart(why, monkeypatch):
    model, twin, _ = warmed(recipe=why if why in RECIPES else "delayed")
    if why == "small":
        monkeypatch.setattr(norm_cast, "LEAST_VALUES", 2**23)
    for one in (model, twin):
        if why == "cold":
            one.model.layers[0].self_attn.q_proj._fusedops_patch.fp8.scalings["weight"].reset()
            one.model.layers[0].mlp.gate_proj._fusedops_patch.fp8.scalings["weight"].reset()
        elif why in ("checkpoint", "reentrant"):
            one.train().gradient_checkpointing_enable({"use_reentrant": why == "reentrant"})
    assert compare(model, twin, step)["fp8_norm_forward"] == 0


@each("change", ["hook", "call"])
def test_a_reader_that_changes_after_the_norm_gets_the_values(change, device, monkeypatch):
    model, twin, _ = warmed(device)
    plan = norm_cast.plan

    def plan_and_change(reader, norm, x, *others):
        coded, first = plan(reader, norm, x, *others), next(reader[0].children())
        if change == "hook":
            first.register_forward_hook(lambda *_: None)
        else:
            first(torch.full_like(x, 50))
        return coded

    monkeypatch.setattr(norm_cast, "plan", plan_and_change)
    counts = compare(model, twin, lambda one: step(one, device))
    assert (counts["fp8_norm_forward"], counts["rms_norm_forward"]) == (2, 3)


class ReadsTwice(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        shape = (*hidden_states.shape[:2], -1, self.head_dim)
        q = self.q_proj(hidden_states).view(shape).transpose(1, 2)
        k = self.k_proj(hidden_states).view(shape).transpose(1, 2)
        v = self.v_proj(hidden_states).view(shape).transpose(1, 2)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        y = self.o_proj(torch.cat([k, v], 1).mul(q).transpose(1, 2).flatten(2))
        return y * self.q_proj(hidden_states), None


def test_a_second_read_does_not_see_a_later_write_to_the_norm():
    model, twin, _ = warmed(attention=ReadsTwice)
    for one in (model, twin):
        layer = one.model.layers[0]
        weight = layer.input_layernorm.weight.data
        layer.self_attn.o_proj.register_forward_hook(lambda _, __, y, weight=weight: (weight.add_(1), y)[1])
    assert compare(model, twin, step)["fp8_norm_forward"] == 1


def test_backward_keeps_nothing_more(monkeypatch):
    model, _, report = warmed()
    made, launch = [], CodedNorm.launch

    def watched(coded, *arguments):
        stand_in = launch(coded, *arguments)
        made.append(weakref.ref(coded.cast.codes))
        return stand_in

    monkeypatch.setattr(CodedNorm, "launch", watched)
    logits = model(tokens("cpu"), use_cache=False).logits
    assert logits.requires_grad and report.joins.joined["fp8_norm"] == 2
    assert [codes() for codes in made] == [None, None]
