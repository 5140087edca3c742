"""A patch belongs to one instance, can be undone, and survives what training tools do to a model."""

import copy
import gc
import subprocess
import sys
import weakref

import accelerate.hooks
import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

import fusedops
from fusedops.hf import PatchError
from fusedops.hf.patcher import LENIENT
from tests.support.adapters import with_our_masks

from .models import (
    LAYERS,
    assert_all_fused,
    assert_same,
    attention_counts,
    calls,
    fused_nodes,
    pickled,
    step,
    tiny,
    tokens,
    twins,
)

BLOCKS = {"mlp": LAYERS, "rope": LAYERS, "norm": 2 * LAYERS + 1, "moe": 0}
COUNTS = {**BLOCKS, "loss": 1, **attention_counts()}


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def test_patch_is_local_and_reversible(device):
    model, other = tiny(device=device), tiny(device=device)
    before = step(model, device)
    names, parameters, state = attributes(model), list(model.parameters()), list(model.state_dict())
    shared = [dict(vars(owner)) for owner in (modeling_llama, *map(type, model.modules()))]

    report = fusedops.patch(model)
    assert report.counts == COUNTS
    assert fused_nodes(model, device) == sum(BLOCKS.values())
    assert fused_nodes(other, device) == 0
    assert shared == [dict(vars(owner)) for owner in (modeling_llama, *map(type, model.modules()))]
    assert list(model.state_dict()) == state
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))

    fusedops.unpatch(model)
    fusedops.unpatch(model)
    assert attributes(model) == names
    assert fused_nodes(model, device) == 0
    assert torch.equal(step(model, device)["logits"], before["logits"])
    assert_all_fused(report)


def test_patching_again_replaces_the_patch(device):
    stock, model, _ = twins(tiny(device=device))
    report = fusedops.patch(model)
    assert report.counts == COUNTS
    assert_same(step(model, device), step(stock, device))
    assert_all_fused(report)
    assert fusedops.patch(model, mlp=False, norm=False).counts == {**COUNTS, "mlp": 0, "norm": 0}
    assert fused_nodes(model, device) == LAYERS


def test_one_block(device):
    model = tiny(device=device)
    stock = copy.deepcopy(model)
    report = fusedops.patch(model.model.layers[1])
    assert report.counts == {"mlp": 1, "rope": 1, "norm": 2, "moe": 0, "loss": 0, **attention_counts(1, 0)}
    assert_same(step(model, device), step(stock, device))
    assert_all_fused(report)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(duplicate, device):
    stock, model, report = twins(tiny("gemma", device), strict=True)
    clone = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    fusedops.unpatch(model)
    assert_same(step(clone, device), step(stock, device))
    assert fused_nodes(clone, device) == sum(BLOCKS.values())
    assert calls(report) == {}
    fusedops.unpatch(clone)
    assert fused_nodes(clone, device) == 0


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled], ids=["same", "copied", "pickled"])
def test_the_models_forward_passes_for_its_method(duplicate):
    stock, model, _ = twins(tiny())
    model = duplicate(model)
    assert model.forward.__self__ is model
    assert (model.forward.__name__, model.forward.__qualname__) == ("forward", stock.forward.__qualname__)


def test_replicas_run_their_own_weights(device):
    _, model, report = twins(tiny(device=device))
    donor = tiny(device=device)
    # What torch.nn.parallel.replicate does, which itself needs GPUs.
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(replicas.items(), donor.modules(), strict=True):
        for name, child in module.named_children():
            setattr(replica, name, replicas[child])
        for name, parameter in source._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
    assert_same({"logits": replicas[model](tokens(device)).logits}, {"logits": donor(tokens(device)).logits})
    assert_all_fused(report)


def test_a_patched_model_is_freed_without_the_collector():
    model = tiny()
    report = fusedops.patch(model)
    gc.collect()
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    assert report.counts == COUNTS


@pytest.mark.parametrize("hooks_first", [False, True])
def test_accelerate_offloading(hooks_first, device):
    model = tiny().eval()
    expected = copy.deepcopy(model).to(device)(tokens(device)).logits
    report = None if hooks_first else fusedops.patch(model)
    accelerate.cpu_offload(model, torch.device(device))
    report = report or fusedops.patch(model)
    assert report.counts == COUNTS
    assert model.model.norm.weight.is_meta
    assert_same({"logits": model(tokens(device)).logits}, {"logits": expected})
    after = calls(report)
    assert (after["norm"], after["rope"]) == ((COUNTS["norm"], 0), (LAYERS, 0))

    fusedops.unpatch(model)
    assert_same({"logits": model(tokens(device)).logits}, {"logits": expected})
    assert calls(report) == after


def test_hooks_removed_after_patching(device):
    model = tiny(device=device)
    accelerate.hooks.add_hook_to_module(model.model.norm, accelerate.hooks.ModelHook())
    fusedops.patch(model)
    accelerate.hooks.remove_hook_from_module(model.model.norm)
    assert fused_nodes(model, device) == sum(BLOCKS.values())
    fusedops.unpatch(model)
    assert fused_nodes(model, device) == 0


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_lora(model_type, patch_first, device):
    def adapt(model):
        torch.manual_seed(4)
        config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    model = tiny(model_type, device)
    stock = adapt(copy.deepcopy(model))
    report = fusedops.patch(model, strict=True) if patch_first else None
    model = adapt(model)
    report = report or fusedops.patch(model, strict=True)
    ours = step(model, device)
    assert any("mlp" in name and "lora_A" in name for name in ours)
    assert_same(ours, step(with_our_masks(stock), device))
    assert report.counts == COUNTS
    assert_all_fused(report)


def test_meta_model_then_real_weights(device):
    stock = tiny(device=device)
    model = copy.deepcopy(stock).to("meta")
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        report = fusedops.patch(model, strict=True)
    model.to_empty(device=device).load_state_dict(stock.state_dict())
    model.model.rotary_emb = stock.model.rotary_emb
    assert_same(step(model, device), step(stock, device))
    assert report.counts == COUNTS
    assert_all_fused(report)


def test_patching_disturbs_nothing(device):
    model = tiny("gemma2", device, attention_dropout=0.5).eval()
    seen = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *args: seen.append(args))
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    assert fusedops.patch(model).counts["mlp"] == LAYERS
    assert torch.equal(torch.get_rng_state(), state)
    assert not seen
    assert not any(module.training for module in model.modules())
    assert all(p.grad is None and torch.equal(p, weights[name]) for name, p in model.named_parameters())


def test_a_forward_replaced_by_others_is_respected(device):
    stock, model, _ = twins(tiny(device=device))
    for norm in (model.model.norm, stock.model.norm):
        norm.forward = lambda x, inner=norm.forward: 2 * inner(x)
    report = fusedops.patch(model)
    left = [(block.name, block.reason) for block in report.left if block.kind not in LENIENT]
    assert left == [("model.norm", "something else has replaced its forward")]
    assert "unpad" in [block.kind for block in report.left]
    fusedops.unpatch(model)
    assert fused_nodes(model, device) == 0
    assert_same(step(model, device), step(stock, device))


def test_classes_and_globals_replaced_after_patching(device, monkeypatch):
    stock, model, report = twins(tiny(device=device))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: self.weight * x.tanh())
    assert_same(step(model, device), step(stock, device))
    assert calls(report) == {"mlp": (LAYERS, 0), "rope": (0, LAYERS), "norm": (0, COUNTS["norm"])}


def test_strict_changes_nothing_when_it_raises():
    model = tiny(hidden_act="mish")
    names = attributes(model)
    with pytest.raises(PatchError, match=r"2 x LlamaMLP .* its activation has no kernel: it uses `mish`"):
        fusedops.patch(model, strict=True)
    assert attributes(model) == names
    assert fusedops.patch(model, mlp=False, strict=True).counts == {**COUNTS, "mlp": 0}


def test_strict_raises_at_a_call():
    model = tiny()
    fusedops.patch(model, strict=True)
    with pytest.raises(PatchError, match=r"norm: .* torch\.float64"):
        model.double()(tokens())


@pytest.mark.parametrize("function", [fusedops.patch, fusedops.unpatch])
def test_not_a_module(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not str"):
        function("gpt2")


def test_transformers_is_not_needed():
    code = (
        "import sys; sys.modules['transformers'] = None; import torch, fusedops;"
        "print(fusedops.patch(torch.nn.LayerNorm(8)).counts['norm'])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "1\n"
