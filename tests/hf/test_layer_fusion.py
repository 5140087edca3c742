"""Models whose layers are joined, against their stock twins."""

import copy
import traceback

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.models.qwen3 import modeling_qwen3

import fusedops
from fusedops.hf.core.patch import patch_of
from tests.support.adapters import with_our_masks

from .models import (
    LAYERS,
    MOE_CONFIGS,
    assert_all_fused,
    assert_as_accurate,
    assert_same,
    pickled,
    step,
    tiny,
    tiny_moe,
    tokens,
    twins,
)

ALL = ("add_norm", "residual_norm", "qkv", "norm_rope")
MODELS = {"llama": ALL[:3], "qwen2": ALL[:3], "qwen3": ALL, "qwen3_moe": ALL, "gemma3_text": ALL, "phi3": ALL[:2]}


pytestmark = pytest.mark.usefixtures("any_size_is_enough")


def each(kinds, count=LAYERS):
    return dict.fromkeys(kinds, count)


@pytest.mark.parametrize("model_type", MODELS)
def test_every_site_is_joined(model_type, device):
    stock, model, report = twins((tiny_moe if model_type in MOE_CONFIGS else tiny)(model_type, device), moe=False)
    assert report.joins.sites == each(MODELS[model_type])
    assert_same(step(model, device), step(stock, device))
    assert (report.joins.joined, report.joins.apart) == (report.joins.sites, {})
    assert report.calls["norm"].fused == report.counts["norm"]
    assert report.calls["rope"].fused == LAYERS
    assert "add_norm: 2 sites; 2 calls joined, 0 apart" in str(report)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits(autocast, device):
    model = tiny("qwen3", device, torch.float32 if autocast else torch.bfloat16)
    exact = step(copy.deepcopy(model).float(), device)
    stock, model, report = twins(model, strict=True)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_as_accurate(step(model, device), step(stock, device), exact, torch.bfloat16)
    assert report.joins.joined == each(ALL)
    assert_all_fused(report)


def test_joining_the_residual_changes_no_bit_of_forward(device):
    model = tiny("llama", device, torch.bfloat16, attn_implementation="eager")
    report = fusedops.patch(model, rope=False)
    joined = model(tokens(device)).logits
    for layer in model.model.layers:
        patch_of(layer).remove()
    assert torch.equal(model(tokens(device)).logits, joined)
    assert report.joins.joined == each(ALL[:2])


@pytest.mark.parametrize(
    ("options", "kinds"), [({"norm": False}, ["qkv"]), ({"rope": False}, ALL[:2]), ({"rope": False, "norm": False}, [])]
)
def test_switches(options, kinds):
    assert fusedops.patch(tiny("qwen3"), **options).joins.sites == each(kinds)


def doubled_by_hook(parent, name):
    getattr(parent, name).register_forward_hook(lambda module, args, y: 2 * y)


def doubled_by_forward(parent, name):
    child = getattr(parent, name)
    child.forward = lambda x, inner=child.forward: 2 * inner(x)


def wrapped(parent, name):
    setattr(parent, name, checkpoint_wrapper(getattr(parent, name)))


@pytest.mark.parametrize("change", [doubled_by_hook, doubled_by_forward, wrapped])
def test_modules_that_do_more_are_called(change, device):
    stock, model, report = twins(tiny("qwen3", device), strict=True)
    for layer in (stock.model.layers[0], model.model.layers[0]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            change(layer, name)
        for name in ("k_norm", "v_proj"):
            change(layer.self_attn, name)
    assert_same(step(model, device), step(stock, device))
    assert report.joins.joined == report.joins.apart == each(ALL, 1)


def test_norms_that_were_changed_or_unpatched(device):
    stock, model, report = twins(tiny("qwen3", device))
    fusedops.unpatch(model.model.layers[0].input_layernorm)
    for layer in (stock.model.layers[0], model.model.layers[0]):
        layer.post_attention_layernorm.variance_epsilon = layer.self_attn.q_norm.variance_epsilon = 0.5
    assert_same(step(model, device), step(stock, device))
    assert report.joins.apart == {"add_norm": 1, "residual_norm": 1, "norm_rope": 1}


def test_head_norms_of_different_formulas(device):
    model = tiny("qwen3", device)
    model.model.layers[0].self_attn.k_norm.variance_epsilon = 0.5
    stock, model, report = twins(model, strict=True)
    assert_same(step(model, device), step(stock, device))
    assert report.joins.apart == {"norm_rope": 1}
    assert_all_fused(report)


def test_lora_keeps_the_joins(device):
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
    stock, model, report = twins(peft.get_peft_model(tiny("qwen3", device), config).train(), strict=True)
    assert_same(step(model, device), step(with_our_masks(stock), device))
    joined = {**each(["add_norm", "norm_rope", "qkv"]), "lora": 7 * LAYERS}
    assert report.joins.joined == joined | {"residual_norm": LAYERS - 1}  # The first input needs no gradient.


@pytest.mark.parametrize("trained", ["k_proj.weight", "v_proj.bias", "q_norm", "input_layernorm", "embed_tokens"])
def test_frozen_parameters(trained, device):
    model = tiny("qwen3", device, attention_bias=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    stock, model, report = twins(model)
    assert_same(step(model, device), step(stock, device))
    assert report.joins.joined["qkv"] == LAYERS


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    stock, model, report = twins(tiny("qwen3", device), strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, device), step(stock, device))
    assert report.joins.joined == each(ALL, 2 * LAYERS) | {"residual_norm": LAYERS if reentrant else 2 * LAYERS}


def test_generate(device):
    stock, model, report = twins(tiny("qwen3", device).eval(), strict=True)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens(device), **options), stock.generate(tokens(device), **options))
    assert report.joins.joined == each(("add_norm", "qkv", "norm_rope"), 3 * LAYERS)


def test_a_copy_is_joined():
    stock, model, report = twins(tiny("qwen3"))
    clone = pickled(model)
    assert_same(step(clone), step(stock))
    assert patch_of(clone.model.layers[0].mlp).joins.joined == each(ALL)
    assert not report.joins.joined


def test_class_forwards_replaced_after_patching(monkeypatch):
    stock, model, report = twins(tiny("qwen3"), strict=True)
    linear, layer = torch.nn.Linear.forward, modeling_qwen3.Qwen3DecoderLayer.forward
    monkeypatch.setattr(modeling_qwen3.Qwen3DecoderLayer, "forward", lambda *args, **kw: 2 * layer(*args, **kw))
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: 0.5 * linear(self, x))
    assert_same(step(model), step(stock))
    assert report.joins.joined == each(["norm_rope"])
    assert_same(step(copy.deepcopy(model)), step(stock))


def test_a_traceback_shows_the_models_own_line():
    _, model, _ = twins(tiny("qwen3"))
    model.model.layers[0].post_attention_layernorm.register_forward_pre_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError) as error:
        model(tokens())
    frames = [frame for frame in traceback.extract_tb(error.tb) if frame.filename == modeling_qwen3.__file__]
    assert frames[-1].line == "hidden_states = self.post_attention_layernorm(hidden_states)"


def test_compiled_layers_are_joined(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    stock, model, _ = twins(tiny("qwen3", device), mlp=False, strict=True)
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(step(model, device), step(stock, device))
    torch.compiler.reset()
    (graph,) = graphs
    for op in ("add_rms_norm_forward", "norm_rope_forward", "dense_gemm"):
        assert f"fusedops.{op}" in graph
    assert "fusedops.rms_norm_backward" not in graph


@pytest.mark.cuda
def test_small_projections_stay_apart_on_a_gpu(monkeypatch):
    model = tiny("llama", "cuda")
    report = fusedops.patch(model)
    work = tokens().numel() * 64 * (64 + 32 + 32)
    for least in (2 * work, 2 * work + 1):
        monkeypatch.setattr(fusedops.nn.plain, "LEAST_GPU_WORK", least)
        model(tokens("cuda"))
    assert report.joins.joined["qkv"] == report.joins.apart["qkv"] == LAYERS


def one_node(outputs):
    return {type(each.grad_fn).__name__ for each in outputs} == {"QKVRoPEFunctionBackward"}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("used", ["qkv", "q", "k", "v"])
def test_attention_starts_with_one_node(model_type, used, device, monkeypatch):
    """Its results may be written to, and one that is not used gives its weights no gradient."""
    stock, model, report = twins(tiny(model_type, device, num_hidden_layers=1), strict=True)
    seen = []

    def attend(module, q, k, v, mask, **options):
        seen.append(one_node((q, k, v)))
        v *= 2
        chosen = [{"q": q, "k": k, "v": v}[name] for name in used]
        return sum(each.repeat(1, 4 // each.shape[1], 1, 1).sin() for each in chosen).transpose(1, 2), None

    monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    assert_same(step(model, device), step(stock, device))
    assert seen == [True, False]
    assert_all_fused(report, unless="`attend` has no kernel")
    assert report.joins.joined == each(MODELS[model_type], 1)
