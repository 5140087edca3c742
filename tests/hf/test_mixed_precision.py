"""fp32 weights under autocast: the passes between our ops that are gone, and who must still see fp32."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import sdpa_attention

from fusedops.autograd.dense import linear
from tests.support.accuracy import assert_same_bits

from .models import TRANSFORMERS_4, assert_all_fused, assert_as_accurate, small, step, tiny_moe, tokens, twins

pytestmark = pytest.mark.usefixtures("any_size_is_enough")
needs_our_attention = pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")


def mixed_step(model, device, dtype=torch.bfloat16):
    with torch.autocast(device, dtype):
        return step(model, device)


def assert_as_stock(model, stock, device, dtype=torch.bfloat16):
    exact = step(copy.deepcopy(stock).double(), device)
    assert_as_accurate(mixed_step(model, device, dtype), mixed_step(stock, device, dtype), exact, dtype)


def is_within_add(event):
    """The CPU's add casts its operands first."""
    parent = event.cpu_parent
    return parent is not None and (parent.name == "aten::add" or is_within_add(parent))


def passes_of_layer(model, device):
    """The casts and adds that torch runs for one layer, forward and backward: (of activations, of matrices)."""
    layer, given = model.model.layers[0], {}
    with layer.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
        model.model(tokens(device), use_cache=False)
    x = torch.randn(2, 12, 64, device=device, requires_grad=True)
    model.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        with torch.autocast(device, torch.bfloat16):
            y = layer(x, **given)
        y.backward(torch.ones_like(y))
    names = ("aten::_to_copy", "aten::add", "aten::add_")
    events = [each for each in profile.events() if each.name in names and not is_within_add(each)]
    found = [(each.name[6:], len(each.input_shapes[0])) for each in events]
    return sorted(name for name, rank in found if rank > 2), [name for name, rank in found if rank == 2]


@needs_our_attention
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_a_layer_casts_its_weights_once_and_only_its_last_add_is_left(model_type, device):
    _, model, _ = twins(small(model_type, device), strict=True)
    assert passes_of_layer(model, device) == (["_to_copy", "add"], ["_to_copy"] * 7)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        *[(name, torch.bfloat16) for name in ("llama", "qwen2", "qwen3", "gemma3_text", "phi3")],
        ("qwen3", torch.float16),
    ],
)
def test_accuracy(model_type, dtype, kernel_device):
    stock, model, report = twins(small(model_type, kernel_device), strict=True)
    assert_as_stock(model, stock, kernel_device, dtype)
    assert_all_fused(report)
    assert report.joins.joined == report.joins.sites


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text"])
def test_narrowing_changes_no_bit_of_forward(model_type, kernel_device):
    _, model, _ = twins(small(model_type, kernel_device), strict=True)
    ids, layer = tokens(kernel_device), model.model.layers[0]
    with torch.autocast(kernel_device, torch.bfloat16):
        narrow = model.model(ids, use_cache=False).last_hidden_state
        for block in (layer.self_attn, layer.mlp):
            block.register_forward_pre_hook(lambda *args: None)
        # A cache keeps the rotation in fp32. On a GPU, that kernel need not fuse the same multiply and add.
        assert_same_bits(narrow, model.model(ids, use_cache=kernel_device == "cpu").last_hidden_state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_no_bit(reentrant, device):
    _, model, _ = twins(small("qwen3", device), strict=True)
    expected = mixed_step(model, device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, result in mixed_step(model, device).items():
        assert_same_bits(result, expected[name], name=name)


@pytest.mark.parametrize("name", ["self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "post_attention_layernorm"])
def test_a_hook_sees_fp32(name, device):
    stock, model, _ = twins(small("llama", device), strict=True)
    seen = []

    def hook(module, args, kwargs, y):
        seen.append(y.dtype if "norm" in name else (args[0] if args else kwargs["hidden_states"]).dtype)

    model.model.layers[0].get_submodule(name).register_forward_hook(hook, with_kwargs=True)
    assert_as_stock(model, stock, device)
    assert seen == [torch.float32]


def test_a_router_sees_fp32(device):
    _, model, report = twins(tiny_moe("qwen3_moe", device, num_hidden_layers=1))
    seen = []
    model.model.layers[0].mlp.gate.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    mixed_step(model, device)
    assert seen == [torch.float32] and report.joins.joined["add_norm"] == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_a_cache_gets_the_stock_dtypes(model_type, device):
    stock, model, _ = twins(small(model_type, device), strict=True)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (each(tokens(device), use_cache=True).past_key_values.layers[0] for each in (model, stock))
    assert (ours.keys.dtype, ours.values.dtype) == (torch.float32, theirs.values.dtype)


@pytest.mark.parametrize("replaced", ["the model's", "torch's"])
def test_another_attention_function_sees_fp32(replaced, device, monkeypatch):
    _, model, _ = twins(small("llama", device))
    functions, seen = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping, []
    inner = nn.functional.scaled_dot_product_attention if replaced == "torch's" else functions["sdpa"]

    def spy(*args, **kwargs):
        seen.append(args[1].dtype)
        return inner(*args, **kwargs)

    if replaced == "torch's":
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", spy)
    else:
        monkeypatch.setitem(functions, "sdpa", spy)
    mixed_step(model, device)
    assert seen[-1] == torch.float32


@pytest.mark.skipif(not hasattr(sdpa_attention, "create_position_bias_mask"), reason="SDPA takes no position bias")
def test_a_position_bias_is_masked_as_for_fp32_keys(device):
    _, model, _ = twins(small("llama", device))
    spy = mock.patch.object(sdpa_attention, "create_position_bias_mask", wraps=sdpa_attention.create_position_bias_mask)
    with spy as create, torch.autocast(device, torch.bfloat16):
        model.model(tokens(device), use_cache=False, position_bias=torch.zeros(2, 4, 12, 12, device=device))
    assert create.call_args.args[-1].dtype == torch.float32


class Parallel(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        residual = x
        x = self.input_layernorm(x)
        y = self.mlp(x)
        self.seen = x.dtype
        return residual + y


class Curious(transformers.models.llama.modeling_llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        q, k, v = self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)
        q, k = (each.unflatten(2, (-1, 16)).transpose(1, 2) for each in (q, k))
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        self.seen = hidden_states.dtype
        return self.o_proj(q.transpose(1, 2).flatten(2)) + k.mean() + v.mean(), None


apply_rotary_pos_emb = transformers.models.llama.modeling_llama.apply_rotary_pos_emb


@pytest.mark.parametrize(("name", "owner"), [("", Parallel), ("self_attn", Curious)])
def test_model_code_that_reads_a_norm_sees_fp32(name, owner, device):
    model = small("llama", device)
    block = model.model.layers[0].get_submodule(name)
    block.__class__ = owner
    stock, model, report = twins(model)
    assert_as_stock(model, stock, device)
    assert block.seen == torch.float32 and report.joins.joined["residual_norm"] == 1


def test_a_weight_may_change_before_backward_and_has_no_second_derivative(device):
    x, weight = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    with torch.autocast(device, torch.bfloat16):
        y, expected = linear(x, weight), weight.detach().bfloat16().float().sum(0).bfloat16().float()
    weight.detach().zero_()
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same_bits(dx[0], expected)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(dx.sum() + weight.sum(), weight)


def test_fp16_gradients_overflow_as_the_stock_ones_do(device):
    x, weight = torch.full((8, 8), 300.0, device=device), torch.zeros(8, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        linear(x, weight).backward(x.half())
    assert weight.grad.isinf().all()
