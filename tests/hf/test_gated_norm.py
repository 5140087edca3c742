"""RMSNorms with a gate: which are recognised, and when a patched one steps aside."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

import fusedops

from .models import assert_all_fused, assert_as_accurate, assert_same, calls, gradients, pickled, twins

WIDTH = 96


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight, self.body, self.groups = nn.Parameter(torch.ones(WIDTH)), body, 3

    def forward(self, x, gate):
        return self.body(self, x.float(), gate.float()).to(x.dtype)


def groups_then_gate(module, x, gate):
    return module.weight * normed(x.view(*x.shape[:-1], module.groups, -1)).flatten(-2) * F.gelu(gate)


NORMS = {
    "norm, then gate": lambda: Qwen3NextRMSNormGated(WIDTH),
    "gate, then norm": lambda: Zamba2RMSNormGated(WIDTH, WIDTH),
    "gate, then groups": lambda: Zamba2RMSNormGated(WIDTH, WIDTH // 4),
    "groups, then gate": lambda: Custom(groups_then_gate),
}


def make(name, device):
    module = NORMS[name]()
    nn.init.normal_(module.weight, 1, 0.3)
    return module.to(device)


def inputs(device, batch=(4, 16)):
    """The gate is a slice of a wider projection, as in the models."""
    return torch.randn(*batch, WIDTH, device=device), torch.randn(*batch, 2 * WIDTH, device=device)[..., WIDTH:]


def step(module, x, gate):
    module.zero_grad()
    x, gate = x.detach().requires_grad_(), gate.detach().requires_grad_()
    y = module(x, gate=gate)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return {"y": y.detach(), "dx": x.grad, "dgate": gate.grad, **gradients(module)}


@pytest.mark.parametrize("name", NORMS)
def test_values_gradients_and_dtypes_match_stock(name, device):
    stock, module, report = twins(make(name, device), strict=True)
    for batch in (7,), (1, 1), (2, 3, 2):
        x, gate = inputs(device, batch)
        assert_same(step(module, x, gate), step(stock, x, gate))
    x, gate = inputs(device)
    for x_dtype, gate_dtype, weight_dtype in itertools.product([torch.float32, torch.bfloat16], repeat=3):
        stock, module = stock.to(weight_dtype), module.to(weight_dtype)
        given = x.to(x_dtype), gate.to(gate_dtype)
        exact = step(copy.deepcopy(stock).float(), *(each.float() for each in given))
        for enabled in False, True:
            with torch.autocast(device, torch.bfloat16, enabled):
                assert_as_accurate(step(module, *given), step(stock, *given), exact, torch.bfloat16)
    assert_all_fused(report, passes=3 + 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("needed", list(itertools.product([True, False], repeat=3))[:-1])
def test_norming_again_in_backward_gives_the_two_ops_bits(dtype, needed, device):
    _, module, report = twins(make("norm, then gate", device).to(dtype))
    x, gate = (each.to(dtype) for each in inputs(device))
    leaves = [each.requires_grad_() for each, flag in zip((x, gate, module.weight), needed, strict=True) if flag]
    module.weight.requires_grad_(needed[2])
    y, dy = module(x, gate), torch.randn_like(x)
    expected = fusedops.gated_activation(gate, fusedops.rms_norm(x, module.weight, weight_in_fp32=True), "silu")
    ours = torch.autograd.grad(y, leaves, dy, create_graph=True)
    torch.testing.assert_close((y, *ours), (expected, *torch.autograd.grad(expected, leaves, dy)), rtol=0, atol=0)
    for gradient in ours:
        with pytest.raises(RuntimeError, match="second derivative"):
            gradient.sum().backward()
    assert_all_fused(report)


def test_a_gated_input_past_fp16s_range(device):
    stock, module, report = twins(make("gate, then norm", device).half())
    x = torch.full((2, WIDTH), 1000.0, device=device, dtype=torch.float16)
    torch.testing.assert_close(module(x, x), stock.weight.expand(2, -1))
    assert_all_fused(report)


def test_calls_that_fall_back(device):
    stock, module, report = twins(make("gate, then norm", device))
    x, gate = inputs(device)
    for arguments in (x,), (x, None), (x, gate[:1]), (x[0, 0], gate[0, 0]), (x.double(), gate):
        assert torch.equal(module(*arguments), stock(*arguments))
    stock.group_size = module.group_size = WIDTH // 2
    assert torch.equal(module(x, gate), stock(x, gate))
    assert calls(report) == {"norm": (0, 6)}


NEAR_MISSES = {
    "a sum": lambda m, x, gate: m.weight * normed(x + gate),
    "no activation": lambda m, x, gate: m.weight * normed(x) * gate,
    "1 + weight": lambda m, x, gate: (1 + m.weight) * normed(x) * F.silu(gate),
    "a detached gate": lambda m, x, gate: m.weight * normed(x) * F.silu(gate.detach()),
    "a distant clamp": lambda m, x, gate: m.weight * normed(x) * F.silu(gate.clamp(max=1e4)),
    "long sequences": lambda m, x, gate: m.weight * normed(x) * F.silu(gate) * (2 if x.shape[-2] > 999 else 1),
    "evaluation": lambda m, x, gate: m.weight * normed(x) * F.silu(gate) * (1 if m.training else 2),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name):
    assert fusedops.patch(Custom(NEAR_MISSES[name])).counts["norm"] == 0


@pytest.mark.parametrize("name", ["norm, then gate", "gate, then groups"])
def test_compiled_and_pickled(name, device):
    torch.compiler.reset()
    stock, module, _ = twins(make(name, device), strict=True)
    module = pickled(module)
    module.compile(fullgraph=True, backend="aot_eager")
    for tokens in 5, 9:
        x, gate = inputs(device, (2, tokens))
        assert_same(step(module, x, gate), step(stock, x, gate))
