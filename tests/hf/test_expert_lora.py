"""LoRA on stacked experts, dense or in four bits, against PEFT's merged weights."""

import copy

import pytest
import torch
import transformers
from peft.tuners.lora.layer import ParamWrapper

import fusedops
from tests.support.adapters import ON_EXPERTS, adapted, add_second, checkpointed, joins, pair

from .attention_cases import batch_of
from .models import (
    LAYERS,
    TRANSFORMERS_4,
    assert_as_accurate,
    assert_same,
    pickled,
    tiny_moe,
    tokens,
    train_step,
    twins,
)

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="its experts are not stacked")

KIND = "expert_lora"
MODELS = ["qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]
TARGETS = ON_EXPERTS | {"target_modules": ["o_proj"]}


def base_of(model_type, device, four_bit=False, dtype=torch.float32):
    model = tiny_moe(model_type, device, dtype)
    return fusedops.quantize_experts(model) if four_bit else model


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("model_type", MODELS)
def test_adapters_before_and_after_patching(model_type, four_bit, device):
    stock, model, report = pair(base_of(model_type, device, four_bit), **TARGETS)
    expected = train_step(stock, device)
    assert_same(train_step(model, device), expected)
    again = fusedops.patch(model, strict=True)
    assert_same(train_step(model, device), expected)
    assert joins(report, KIND) == joins(again, KIND) == (LAYERS, 0) and again.calls["moe"].fused == LAYERS


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_four_bits_without_adapters(model_type, device):
    model = base_of(model_type, device, four_bit=True).requires_grad_(False)
    model.get_input_embeddings().requires_grad_()
    stock, model, report = twins(model, strict=True)
    assert_same(train_step(model, device), train_step(stock, device))
    assert report.calls["moe"].fused == LAYERS


def test_four_bits_with_trainable_biases_are_fused_without_gradients(device):
    stock, model, report = twins(base_of("gpt_oss", device, four_bit=True), strict=True)
    with torch.no_grad():
        assert_same(*({"logits": each(tokens(device)).logits} for each in (model, stock)))
    assert report.calls["moe"].fused == LAYERS


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_in_bf16(model_type, four_bit, autocast, device):
    """Rounding must not flip a choice: one block routes alike in every run, and gpt-oss's clamps are not reached."""
    dtype = torch.float32 if autocast else torch.bfloat16
    base = base_of(model_type, device, four_bit, dtype)
    for name, parameter in base.named_parameters():
        if name.endswith("gate_up_proj_bias"):
            parameter.data /= 16
    stock, model, report = pair(base, **TARGETS)
    x = torch.randn(2, 12, 64).to(device, dtype)

    def step(model, x, autocast=autocast):
        layer, x = model.get_base_model().model.layers[0], x.clone().requires_grad_()
        block = layer.feed_forward if model_type == "llama4_text" else layer.mlp
        with torch.autocast(device, torch.bfloat16, autocast):
            y = torch.utils._pytree.tree_leaves(block(x))[0]
        y.float().square().sum().backward()
        return {"y": y, "dx": x.grad, **{name: p.grad for name, p in block.named_parameters() if p.requires_grad}}

    exact = step(copy.deepcopy(stock).float(), x.float(), False)
    assert_as_accurate(step(model, x), step(stock, x), exact, torch.bfloat16)
    assert joins(report, KIND) == (1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    stock, model, report = pair(base_of("qwen3_moe", device, four_bit=True), **TARGETS)
    checkpointed(reentrant, stock, model)
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report, KIND)[0] >= LAYERS and not report.joins.reasons


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_an_adapter_on_one_weight(name, device):
    stock, model, report = pair(base_of("qwen3_moe", device), target_modules=[], target_parameters=[f"experts.{name}"])
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report, KIND) == (LAYERS, 0)


def test_several_disabled_and_merged_adapters(device):
    stock, model, report = pair(base_of("qwen3_moe", device), **TARGETS)
    for each in (stock, model):
        add_second(each, **TARGETS)
        each.get_input_embeddings().requires_grad_()
    assert_same(train_step(model, device), train_step(stock, device))
    with stock.disable_adapter(), model.disable_adapter():
        assert_same(train_step(model, device), train_step(stock, device))
    for each in (stock, model):
        each.merge_adapter()
    assert_same(train_step(model, device), train_step(stock, device))
    assert joins(report, KIND) == (3 * LAYERS, 0)


def test_no_merged_weight_and_no_whole_gradient_is_formed():
    stock, model, report = pair(base_of("qwen3_moe", "cpu"), **TARGETS)
    experts = stock.get_base_model().model.layers[0].mlp.experts.get_base_layer()

    def allocates_a_weight(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            train_step(model)
        sizes = {event.self_cpu_memory_usage for event in profile.events()}
        return experts.gate_up_proj.nbytes in sizes or experts.down_proj.nbytes in sizes

    assert allocates_a_weight(stock) and not allocates_a_weight(model)
    assert joins(report, KIND) == (LAYERS, 0)


@pytest.mark.parametrize("four_bit", [False, True])
def test_padding_is_dropped(four_bit):
    stock, model, report = pair(base_of("qwen3_moe", "cpu", four_bit), **TARGETS)
    assert_same(*(train_step(each, **batch_of("right", "cpu")) for each in (model, stock)))
    assert report.calls["unpad"].fused == 1 and joins(report, KIND) == (LAYERS, 0), report


def steps_of_qwen3_30b(device, length=2048, **changes):
    """Two, so that the second has AdamW's state. Its layers are copies of one, as the dense model would not fit."""
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151936}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, **sizes | changes)
    with torch.device(device):
        model = fusedops.quantize_experts(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    config, layers = model.config, model.model.layers
    layers.extend([copy.deepcopy(layers[0], {id(config): config}) for _ in range(47)])
    config.num_hidden_layers = len(layers)
    model.gradient_checkpointing_enable()
    model = adapted(model, r=8, **ON_EXPERTS | {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]})
    report, ids = fusedops.patch(model), torch.randint(config.vocab_size, (1, length), device=device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    for _ in range(2):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss.isfinite() and joins(report, KIND)[0] >= 2 * 48 and not report.joins.reasons, report


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
def test_qwen3_30b_trains_in_26_gib():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    steps_of_qwen3_30b("cuda")
    assert torch.cuda.max_memory_allocated() - before < 26 * 2**30


def _hook(find):
    return lambda experts: find(experts).register_forward_hook(lambda module, x, y: 1.5 * y)


CHANGES = {
    "it has hooks": _hook(lambda experts: experts.base_layer),
    "experts have hooks": _hook(lambda experts: experts.get_base_layer()),
    "is trained": lambda experts: experts.get_base_layer().requires_grad_(),
}


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("reason", CHANGES)
def test_changes_that_run_apart(reason, model_type):
    stock, model, report = pair(base_of(model_type, "cpu"), **TARGETS)
    for each in (stock, model):
        for name, module in each.named_modules():
            if name.endswith(".experts"):
                CHANGES[reason](module)
    assert_same(train_step(model), train_step(stock))
    assert joins(report, KIND) == (0, LAYERS) and reason in str(report)


def test_another_formula_runs_apart(monkeypatch):
    stock, model, report = pair(base_of("qwen3_moe", "cpu"), **TARGETS)
    train_step(model)
    forward = ParamWrapper.forward
    monkeypatch.setattr(ParamWrapper, "forward", lambda *args, **kwargs: 1.1 * forward(*args, **kwargs))
    assert_same(train_step(model), train_step(stock))
    assert joins(report, KIND) == (LAYERS, LAYERS)


def test_a_pickled_model():
    stock, model, _ = pair(base_of("qwen3_moe", "cpu", four_bit=True), **TARGETS)
    assert_same(train_step(pickled(model)), train_step(stock))
