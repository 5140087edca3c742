"""`patch(model, fp8=recipe)`: what runs in FP8, what does not, and what it works with."""

import copy
import functools

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import fusedops
from fusedops.hf import PatchError
from fusedops.hf.core.patch import patch_of
from tests.support.accuracy import assert_same_results
from tests.support.fp8_reference import RECIPES, Reference, assert_expected, each_recipe
from tests.support.memory import recorded_launches

from .models import (
    FP8_MODELS,
    LAYERS,
    TRANSFORMERS_4,
    assert_same,
    attention_counts,
    calls,
    fp8_model,
    pickled,
    scales_of,
    step,
    tiny,
    tokens,
    twins,
)

CURRENT, DELAYED = RECIPES["current"], RECIPES["delayed"]
# (projections that are called, FP8 expert blocks) in a layer. transformers 4's gpt-oss has no interface to its experts.
BLOCKS = {"llama": (7, 0), "mixtral": (4, 1), "gpt_oss": (4, int(not TRANSFORMERS_4)), "llama4_text": (7, 1)}

each = pytest.mark.parametrize
each_model = each("model_type", FP8_MODELS)


def fp8_products(work):
    with recorded_launches() as launches:
        work()
    return sum(kernel in ("fp8_gemm", "fp8_weight_gradient") for kernel, _ in launches)


def assert_near(ours, stock):
    """E5M2 rounds a gradient by up to an eighth; a wrong scale, layout or gate would be off by most of it."""
    assert ours.keys() == stock.keys()
    assert abs(ours["loss"] - stock["loss"]) <= 0.02 * stock["loss"]
    assert not torch.equal(ours["logits"], stock["logits"])
    for name, expected in stock.items():
        assert ours[name].dtype == expected.dtype, name
        assert (ours[name] - expected).float().norm() <= 0.3 * expected.float().norm(), name


@each_model
def test_every_projection_and_expert_runs_in_fp8(model_type, device):
    model = fp8_model(model_type, device, torch.bfloat16)
    names, parameters = list(model.state_dict()), list(model.parameters())
    report = fusedops.patch(model, fp8=DELAYED)
    projections, experts = BLOCKS[model_type]
    assert fp8_products(lambda: step(model, device)) == LAYERS * (3 * projections + 6 * experts)
    assert calls(report)["fp8"] == (LAYERS * (projections + experts), 0)
    assert not [block for block in report.left if block.kind == "fp8"]
    assert list(model.state_dict()) == names
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@each_model
@each_recipe
def test_results_stay_near_stock(recipe, model_type, device):
    """Every token goes to every expert, since one that changed its choice would change by all of its value."""
    options = {} if model_type == "llama" else {"num_experts_per_tok": 4}
    stock, model, _ = twins(fp8_model(model_type, device, initializer_range=0.02, **options), fp8=recipe)
    assert_near(step(model, device), step(stock, device))


@each_model
def test_the_first_delayed_step_is_as_good_as_current_scalings(model_type, device):
    """A scale of 1 would clip the outliers that trained models have, and flush a large batch's gradients to zero."""
    options = {} if model_type == "llama" else {"num_experts_per_tok": 4}
    stock = fp8_model(model_type, device, initializer_range=0.02, **options)
    with torch.no_grad():
        for layer in stock.model.layers:
            layer.input_layernorm.weight[0] *= 1000
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
                projection.weight[:, 0] /= 1000
    results = []
    for recipe in (DELAYED, CURRENT):
        report = fusedops.patch(model := copy.deepcopy(stock), fp8=recipe)
        results.append(step(model, device, num_items_in_batch=2**19))
        assert report.calls["fp8"].fused == report.counts["fp8"] > 0
    assert_same_results(*results)
    assert_near(results[0], step(stock, device, num_items_in_batch=2**19))


@each_recipe
def test_a_projection_matches_the_reference(recipe, device):
    model = tiny("qwen2", device, torch.bfloat16)
    fusedops.patch(model, fp8=recipe)
    projection, reference = model.model.layers[0].self_attn.k_proj, Reference(recipe)
    for _ in range(2):
        x = torch.randn(2, 9, 64).to(projection.weight).requires_grad_()
        y = projection(x)
        dy = torch.randn_like(y)
        ours = y, *torch.autograd.grad(y, (x, projection.weight, projection.bias), dy)
        expected = reference.step(x, [projection.weight.detach()], projection.bias, [18], dy)
        for name, result in zip(("y", "dx", "dweight", "dbias"), ours, strict=True):
            assert_expected(result, expected[name], name)


@each("model_type", [*FP8_MODELS, "qwen2_moe", "deepseek_v3"])
def test_the_head_and_the_routers_stay(model_type):
    model = fp8_model(model_type)
    report = fusedops.patch(model, fp8=CURRENT)
    kept = {block.name: block.reason for block in report.kept}
    stay = [
        (name, module)
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in ("lm_head", "gate", "router", "shared_expert_gate")
    ]
    assert len(stay) == 1 + LAYERS * {"llama": 0, "qwen2_moe": 2}.get(model_type, 1)
    for name, module in stay:
        assert patch_of(module).fp8 is None if name == "lm_head" else "forward" not in vars(module)
        if isinstance(module, torch.nn.Linear):
            assert ("head" if name == "lm_head" else "router") in kept.pop(name)
    assert all("experts are not patched" in reason for reason in kept.values())
    assert "fp8: 1 x Linear (lm_head): it is the model's head" in str(report)


def test_the_report():
    model = tiny()
    report = fusedops.patch(model, fp8=DELAYED, strict=True)
    assert report.counts == {
        "mlp": LAYERS,
        "rope": LAYERS,
        "norm": 2 * LAYERS + 1,
        "moe": 0,
        "loss": 1,
        "fp8": 7 * LAYERS,
        **attention_counts(),
    }
    with pytest.raises(PatchError, match=r"fp8: strict=True.*float64"):
        model.model.layers[0].self_attn.q_proj.double()(torch.ones(64, dtype=torch.float64))
    assert "fp8" not in fusedops.patch(model).counts
    with pytest.raises(TypeError, match="patch: fp8 must be a DelayedScaling"):
        fusedops.patch(model, fp8=True)


def test_what_cannot_run_in_fp8_is_explained():
    model = tiny("gpt2")
    report = fusedops.patch(model, mlp=False, fp8=CURRENT)
    assert report.counts["fp8"] == 0
    assert "fp8: 8 x Conv1D (transformer.h.0.attn.c_attn, ...): its forward is not" in str(report)
    with pytest.raises(PatchError, match="Conv1D"):
        fusedops.patch(model, mlp=False, fp8=CURRENT, strict=True)

    model = fp8_model("llama4_text")
    assert "Llama4TextMoe" in {block.type_name for block in fusedops.patch(model, moe=False, fp8=CURRENT).kept}
    report = fusedops.patch(model, fp8=CURRENT)
    model.model.layers[0].feed_forward.experts.register_forward_hook(lambda *_: None)
    step(model)
    assert dict(report.calls["fp8"].reasons) == {"the experts have hooks, or a forward of their own": 1}


@each_model
def test_unpatch(model_type, device):
    stock, model, _ = twins(fp8_model(model_type, device), fp8=DELAYED)
    step(model, device)
    fusedops.unpatch(model)
    assert [set(vars(module)) for module in model.model.modules()] == [
        set(vars(module)) for module in stock.model.modules()
    ]
    assert fp8_products(lambda: step(model, device)) == 0
    assert torch.equal(step(model, device)["logits"], step(stock, device)["logits"])


@each_model
@each("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_scales_of_its_own(duplicate, model_type, device):
    model = fp8_model(model_type, device, torch.bfloat16)
    fusedops.patch(model, fp8=DELAYED)
    step(model, device)
    clone = duplicate(model)
    expected = step(model, device)
    assert_same_results(step(clone, device), expected)


@each_model
@each("how", ["reentrant", "non-reentrant", "wrapped"])
def test_checkpointing_gives_the_same_bits(how, model_type, device):
    model = fp8_model(model_type, device, torch.bfloat16)
    fusedops.patch(model, fp8=DELAYED)
    checkpointed = copy.deepcopy(model)
    if how == "wrapped":
        blocks = {block for layer in checkpointed.model.layers for block in layer.children()}
        apply_activation_checkpointing(checkpointed, check_fn=lambda block: "Attention" in type(block).__name__)
        assert blocks != {block for layer in checkpointed.model.layers for block in layer.children()}
    else:
        checkpointed.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    for _ in range(3):
        expected = step(model, device)
        assert_same_results(dict(zip(expected, step(checkpointed, device).values(), strict=True)), expected)
    torch.testing.assert_close(*(scales_of(each) for each in (checkpointed, model)), rtol=0, atol=0)


@each("lora_first", [False, True])
def test_lora(lora_first, device):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = tiny(device=device, initializer_range=0.02)
    if not lora_first:
        report = fusedops.patch(model, fp8=CURRENT)
    model = peft.get_peft_model(model, config)
    if lora_first:
        report = fusedops.patch(model, fp8=CURRENT)
        assert sum("adapter" in block.reason for block in report.kept) == 4 * LAYERS
    stock = copy.deepcopy(model)
    fusedops.unpatch(stock)
    with recorded_launches() as launches:
        ours = step(model, device)
    assert_near(ours, step(stock, device))
    assert calls(report)["fp8"] == (7 * LAYERS, 0)
    assert "fp8_weight_gradient" not in dict(launches)


def test_hooks_see_and_change_a_projection(device):
    model, seen = tiny(device=device), []
    fusedops.patch(model, fp8=CURRENT)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.register_forward_hook(lambda module, inputs, output: output.mul_(0))
    mlp.down_proj.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    assert fp8_products(lambda: step(model, device)) == 21 * LAYERS
    assert len(seen) == 1
    assert not seen[0].any()


@pytest.mark.skipif(not TRANSFORMERS_4, reason="transformers 5 has no lists of experts")
def test_listed_experts_that_must_be_called_stay_in_fp8(device):
    model = fp8_model("mixtral", device, num_experts_per_tok=4)
    report = fusedops.patch(model, fp8=CURRENT)
    model.model.layers[0].block_sparse_moe.experts[1].w2.register_forward_hook(lambda *_: None)
    assert fp8_products(lambda: step(model, device)) == 3 * (4 * LAYERS + 3 * 4) + 6
    assert calls(report)["moe"] == (1, 1)
    assert report.calls["fp8"].fell_back == 0


@pytest.mark.skipif(not TRANSFORMERS_4, reason="transformers 5 has no lists of experts")
def test_listed_experts_follow_a_replaced_linear_forward(monkeypatch):
    stock, model, _ = twins(fp8_model("mixtral"), fp8=CURRENT)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: 1.5 * x @ self.weight.T)
    assert_same(step(model), step(stock))


@each_model
def test_autocast_and_generation(model_type, device):
    stock, model, report = twins(fp8_model(model_type, device, initializer_range=0.02), fp8=CURRENT)
    with torch.autocast(device, torch.bfloat16):
        ours, expected = (each(tokens(device), labels=tokens(device)).loss for each in (model, stock))
    ours.backward()
    assert abs(ours - expected) <= 0.02 * expected
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    generate = functools.partial(model.eval().generate, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert generate(tokens(device)).shape == (2, 14)
    assert report.calls["fp8"].fell_back == 0
