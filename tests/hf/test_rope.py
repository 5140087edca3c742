"""Which rotations are recognised, and which calls of one reach the kernel."""

import functools
import itertools

import pytest
import torch
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.ernie4_5 import modeling_ernie4_5
from transformers.models.gemma3n import modeling_gemma3n
from transformers.models.glm import modeling_glm
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama
from transformers.models.llama4 import modeling_llama4
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.phi3 import modeling_phi3
from transformers.models.qwen2_vl import modeling_qwen2_vl

import fusedops

from .models import assert_all_fused, assert_as_accurate, assert_same, calls, twins

llama = modeling_llama.apply_rotary_pos_emb
apply_rope = llama


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        outputs = forward(self, *args, **kwargs)
        return tuple(2 * output for output in (outputs if isinstance(outputs, tuple) else [outputs]))

    return wrapper


class Attention(nn.Module):
    @doubled
    def forward(self, *args, **kwargs):
        return apply_rope(*args, **kwargs)


@pytest.fixture
def attention(monkeypatch):
    def make(function=llama):
        monkeypatch.setitem(globals(), "apply_rope", function)
        return Attention()

    return make


def inputs(device, dtype=torch.float32, table_dtype=torch.float32, table=(2, 6, 16)):
    q, k = (torch.randn(2, 6, heads, 16, device=device).to(dtype).transpose(1, 2) for heads in (6, 2))
    return [q, k, *(torch.randn(table, device=device).to(table_dtype) for _ in range(2))]


def assert_equal(ours, stock):
    assert_same(dict(enumerate(ours)), dict(enumerate(stock)))
    for a, b in zip(ours, stock, strict=True):
        assert a.dtype == torch.float32 or torch.equal(a, b)


@pytest.mark.parametrize(
    ("source", "width"),
    [
        (modeling_llama, 16),
        (modeling_phi3, 8),
        (modeling_olmo2, 16),
        (modeling_cohere, 16),
        (modeling_glm, 8),
        (modeling_ernie4_5, 16),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)).rpartition("_")[2],
)
def test_variants_give_stocks_dtypes_and_bits(source, width, attention, device):
    stock, module, report = twins(attention(source.apply_rotary_pos_emb), strict=True)
    for dtypes in itertools.product([torch.float32, torch.bfloat16], repeat=2):
        arguments = inputs(device, *dtypes, table=(2, 6, width))
        assert_equal(module(*arguments), stock(*arguments))
    assert_all_fused(report, passes=4)


def last_channels(x, cos, sin):
    rotated = x[..., -cos.shape[-1] :]
    return torch.cat((x[..., : -cos.shape[-1]], llama(rotated, rotated, cos, sin)[0]), dim=-1)


def optional_k(q, k=None, cos=None, sin=None):
    return llama(q, q, cos, sin)[0] if k is None else llama(q, k, cos, sin)


def heads_third(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def as_complex(cos, sin):
    return torch.complex(cos[..., :8].float(), sin[..., :8].float())


# name: (function, its arguments from q, k, cos and sin)
OTHER_FORMS = {
    "interleaved in, halves out": (modeling_deepseek_v3.apply_rotary_pos_emb_interleave, lambda *inputs: inputs),
    "backwards": (lambda q, k, cos, sin: llama(q, k, cos, -sin), lambda *inputs: inputs),
    "complex": (modeling_llama4.apply_rotary_emb, lambda q, k, *tables: (*heads_third(q, k), as_complex(*tables))),
    "one tensor": (modeling_gemma3n.apply_rotary_pos_emb, lambda q, k, cos, sin: (q, cos, sin)),
    "sin first": (modeling_gptj.apply_rotary_pos_emb, lambda q, k, c, s: (*heads_third(q), s[..., :8], c[..., :8])),
    "last channels": (last_channels, lambda q, k, cos, sin: (q, cos[..., :6], sin[..., :6])),
    "no k": (optional_k, lambda q, k, cos, sin: (q, None, cos, sin)),
    "no batch": (
        modeling_qwen2_vl.apply_rotary_pos_emb_vision,
        lambda q, k, *tables: [each[0] for each in (*heads_third(q, k), *tables)],
    ),
}


def rotated_with_gradients(module, arrange, q, k, cos, sin):
    leaves = q.detach().requires_grad_(), k.detach().requires_grad_()
    outputs = module(*arrange(*leaves, cos, sin))
    upstream = [torch.randn(each.shape, generator=torch.Generator().manual_seed(3)).to(each) for each in outputs]
    return dict(enumerate([*outputs, *torch.autograd.grad(outputs, leaves[: len(outputs)], upstream)]))


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_give_stocks_values_and_gradients(name, attention, device):
    function, arrange = OTHER_FORMS[name]
    stock, module, report = twins(attention(function), strict=True)
    for dtype, table_dtype in itertools.product([torch.float32, torch.bfloat16], repeat=2):
        arguments = inputs(device, dtype, table_dtype)
        ours, expected = (rotated_with_gradients(each, arrange, *arguments) for each in (module, stock))
        exact = rotated_with_gradients(stock, arrange, *(each.float() for each in arguments))
        if dtype == table_dtype == torch.float32:
            assert_same(ours, expected)
        else:
            assert_as_accurate(ours, expected, exact, torch.bfloat16)
    assert_all_fused(report, passes=4)

    torch.compiler.reset()
    module.compile(fullgraph=True, backend="aot_eager")
    arguments = inputs(device)
    assert_same(*(rotated_with_gradients(each, arrange, *arguments) for each in (module, stock)))


class NormedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = modeling_llama.LlamaRMSNorm(16), modeling_llama.LlamaRMSNorm(16)

    def forward(self, q, k, cos, sin):
        q = self.q_norm(q)
        k = self.k_norm(k)
        q, k = apply_rope(q, k, cos, sin)
        return q, k


@pytest.mark.parametrize(("name", "joined"), [("backwards", 1), ("interleaved in, halves out", 0)])
def test_other_forms_after_norms(name, joined, monkeypatch, device):
    function, arrange = OTHER_FORMS[name]
    monkeypatch.setitem(globals(), "apply_rope", function)
    module = NormedAttention().to(device)
    for weight in module.parameters():
        nn.init.normal_(weight)
    stock, module, report = twins(module, strict=True)
    arguments = inputs(device)
    assert_same(*(rotated_with_gradients(each, arrange, *arguments) for each in (module, stock)))
    assert (report.joins.joined["norm_rope"], report.joins.apart["norm_rope"]) == (joined, 1 - joined)


def test_arguments(attention, device):
    stock, module, report = twins(attention(), strict=True)
    q, k, cos, sin = inputs(device, table=(1, 6, 16))
    assert_equal(module(q, k, sin=sin, cos=cos), stock(q, k, cos, sin))
    arguments = (q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    assert_equal(module(*arguments, unsqueeze_dim=2), stock(*arguments, unsqueeze_dim=2))
    assert_all_fused(report, passes=2)


def test_tables_that_require_grad_fall_back(attention, device):
    stock, module, report = twins(attention())
    q, k, cos, sin = inputs(device)
    cos.requires_grad_()
    assert_equal(*(torch.autograd.grad(m(q, k, cos, sin)[0].sum(), cos) for m in (module, stock)))
    assert report.calls["rope"].reasons == {"the tables require grad": 1}


CALLS = {
    # Stock reads [S, D] tables as one row a head, where the kernel would read one row a position.
    "2-D tables": lambda q, k, cos, sin: (q, q, cos[0], sin[0]),
    "one position for all": lambda q, k, cos, sin: (q, k, cos[:, :1], sin[:, :1]),
    "k of another dtype": lambda q, k, cos, sin: (q, k.bfloat16(), cos, sin),
    "k of another batch": lambda q, k, cos, sin: (q, k[:1], cos, sin),
    "3-D k": lambda q, k, cos, sin: (q, k[0], cos, sin),
}


@pytest.mark.parametrize("name", CALLS)
def test_calls_that_fall_back(name, attention, device):
    stock, module, report = twins(attention())
    arguments = CALLS[name](*inputs(device))
    assert_equal(module(*arguments), stock(*arguments))
    assert calls(report) == {"rope": (0, 1)}


def test_narrow_tables_still_fail_where_stock_is_not_partial(attention, device):
    _, module, _ = twins(attention())
    with pytest.raises(RuntimeError, match="must match the size"):
        module(*inputs(device, table=(2, 6, 8)))


NEAR_MISSES = {
    "half a turn further": lambda q, k, cos, sin: llama(q, k, -cos, -sin),
    "k not rotated": lambda q, k, cos, sin: (llama(q, k, cos, sin)[0], k),
    "scaled": lambda q, k, cos, sin: llama(1.001 * q, k, cos, sin),
    "detached": lambda q, k, cos, sin: llama(q, k.detach(), cos, sin),
    "the first row's positions": lambda q, k, cos, sin: llama(q, k, cos[:1], sin[:1]),
    "swapped": lambda q, k, cos, sin: llama(q, k, cos, sin)[::-1],
    "one tensor, scaled": lambda x, cos, sin: 1.001 * llama(x, x, cos, sin)[0],
    "conjugate": lambda q, k, table: modeling_llama4.apply_rotary_emb(q, k, table.conj()),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name, attention):
    report = fusedops.patch(attention(NEAR_MISSES[name]))
    assert report.counts["rope"] == 0
    assert "`apply_rope` has no kernel" in str(report)


def test_a_rotation_outside_forward_is_reported():
    class Indirect(nn.Module):
        def forward(self, *args):
            return self.rotate(*args)

        def rotate(self, *args):
            return apply_rope(*args)

    assert "it calls `apply_rope` from `rotate`" in str(fusedops.patch(Indirect()))
