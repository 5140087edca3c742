"""Llama 4's block, transformers 4's list of experts, and the choice between our kernels and the model's own code."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import fusedops
from fusedops.hf.moe import speed

from .models import MOE_CONFIGS, assert_same, calls, gradients, tiny_config, twins


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w1, self.w3 = nn.Linear(64, width, bias=False), nn.Linear(64, width, bias=False)
        self.w2, self.act_fn = nn.Linear(width, 64, bias=False), nn.GELU()

    def forward(self, x):
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class ListBlock(nn.Module):
    """Computes what transformers 4's Mixtral block does, so that the same cases run under either version."""

    def __init__(self, experts=4, width=24):
        super().__init__()
        self.top_k = 2
        self.gate = nn.Linear(64, experts, bias=False)
        self.experts = nn.ModuleList(Expert(width) for _ in range(experts))

    def weigh(self, logits):
        return functional.softmax(logits, dim=1, dtype=torch.float32)

    def forward(self, x):
        flat = x.view(-1, x.shape[-1])
        logits = self.gate(flat)
        scores, index = self.weigh(logits).topk(self.top_k)
        y = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(index == number)
            y.index_add_(0, rows, expert(flat[rows]) * scores[rows, slots, None].to(x.dtype))
        return y.view(x.shape), logits


class SigmoidListBlock(ListBlock):
    def weigh(self, logits):
        return logits.sigmoid()


class HalvedLlama4(Llama4TextMoe):
    def forward(self, x):
        y, logits = super().forward(x)
        return y / 2, logits


def llama4(owner=Llama4TextMoe, **changes):
    block = owner(tiny_config("llama4_text", **{**MOE_CONFIGS["llama4_text"], **changes}))
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.2)
    return block


def moe_step(block, device, tokens=9):
    block.zero_grad()
    x = torch.randn(1, tokens, 64, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()
    y, logits = block(x)
    (y.square().sum() + logits.square().sum()).backward()
    return {"y": y.detach(), "logits": logits.detach(), "dx": x.grad, **gradients(block)}


@pytest.mark.parametrize("changes", [{}, {"num_experts_per_tok": 3}, {"hidden_act": "gelu_pytorch_tanh"}])
def test_llama4_calls_its_router_and_shared_expert(changes, device):
    stock, block, report = twins(llama4(**changes).to(device), strict=True)
    for each in (stock, block):
        each.router.register_forward_hook(lambda module, args, output: (2 * output[0] + 0.5, output[1]))
        each.shared_expert.register_forward_hook(lambda module, args, output: 3 * output)
    assert_same(moe_step(block, device), moe_step(stock, device))
    assert calls(report) == {"mlp": (1, 0), "moe": (1, 0)}


def doubled(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)


class DoubledCall(Expert):
    def __call__(self, x):
        return 2 * super().__call__(x)


CHANGES = {
    "the experts have hooks": (llama4, lambda block: doubled(block.experts)),
    "the activation has hooks": (llama4, lambda block: doubled(block.experts.act_fn)),
    "its gate has no kernel": (llama4, lambda block: setattr(block.experts, "act_fn", nn.Mish())),
    "`router` was replaced": (llama4, lambda block: setattr(block, "router", nn.Sequential(block.router))),
    "`top_k` changed": (llama4, lambda block: setattr(block.router, "top_k", 2)),
    "`top_k` changed after": (ListBlock, lambda block: setattr(block, "top_k", 3)),
    "an expert has hooks": (ListBlock, lambda block: doubled(block.experts[2])),
    "a forward of its own": (ListBlock, lambda block: setattr(block.experts[2], "__class__", DoubledCall)),
    "an expert's activation": (ListBlock, lambda block: setattr(block.experts[3], "act_fn", nn.SiLU())),
    "a projection has": (ListBlock, lambda block: doubled(block.experts[1].w3)),
    "an expert is not like": (ListBlock, lambda block: block.experts.__setitem__(1, nn.Identity())),
    "the experts differ in size": (ListBlock, lambda block: block.experts.__setitem__(1, Expert(8))),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_patching_falls_back(reason, device):
    make, change = CHANGES[reason]
    stock, block, report = twins(make())
    for each in (stock, block):
        torch.manual_seed(3)
        change(each)
    assert_same(moe_step(block.to(device), device), moe_step(stock.to(device), device))
    assert calls(report)["moe"] == (0, 1)
    assert reason in str(report)


@pytest.mark.parametrize("make", [SigmoidListBlock, lambda: llama4(HalvedLlama4)])
def test_a_block_that_computes_something_else_is_left(make):
    report = fusedops.patch(make())
    assert report.counts["moe"] == 0
    assert [(block.kind, block.reason[:9]) for block in report.left] == [("moe", "it is not")]


def test_idle_and_frozen_experts_of_a_list(device):
    stock, block, report = twins(ListBlock(experts=6).to(device), strict=True)
    for each in (stock, block):
        each.experts[0].requires_grad_(False)
        each.experts[1].w3.requires_grad_(False)
    ours = moe_step(block, device, tokens=1)
    assert_same(ours, moe_step(stock, device, tokens=1))
    assert sum(not ours[f"experts.{number}.w2.weight"].any() for number in range(1, 6)) >= 3
    assert calls(report) == {"moe": (1, 0)}


def test_a_list_keeps_no_copy_of_its_weights_for_backward(device):
    block = ListBlock(width=256).to(device)
    fusedops.patch(block, strict=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        moe_step(block, device)
    own = {parameter.data_ptr() for parameter in block.parameters()}
    assert max(tensor.numel() for tensor in saved if tensor.data_ptr() not in own) < block.experts[0].w1.weight.numel()


def test_large_experts_of_a_list_are_called_one_by_one(device, monkeypatch):
    monkeypatch.setattr(speed, "VISIT_BYTES", 0)
    stock, block, report = twins(ListBlock().to(device))
    assert_same(moe_step(block, device), moe_step(stock, device))
    assert calls(report) == {"mlp": (4, 0), "moe": (0, 1)}
    assert "stacking the experts' weights would take longer" in str(report)


# (the GPU's major capability, dtype, rows, experts, hidden, width, keywords, whether ours is slower)
SPEEDS = [
    (9, torch.bfloat16, 16384, 8, 4096, 14336, {}, False),
    (9, torch.float16, 2, 8, 4096, 14336, {}, False),
    (9, torch.float32, 16384, 8, 4096, 14336, {}, True),
    (9, torch.bfloat16, 16384, 8, 4096, 14335, {}, True),
    (8, torch.bfloat16, 16384, 8, 4096, 14336, {}, True),
    (8, torch.float32, 72, 8, 64, 80, {}, False),
    (8, torch.bfloat16, 8192, 16, 5120, 8192, {"stock": "bmm", "stock_rows": 16 * 8192}, False),
    (9, torch.bfloat16, 2, 8, 4096, 14336, {"stock": "list"}, True),
    (9, torch.bfloat16, 32768, 128, 2048, 768, {"stock": "list"}, False),
    # Qwen3-30B's 4096 tokens, where the model would run one kernel, or a loop.
    (10, torch.bfloat16, 32768, 128, 2048, 768, {}, True),
    (10, torch.bfloat16, 32768, 128, 2048, 768, {"stock": "eager"}, False),
    (8, torch.bfloat16, 32768, 128, 2048, 768, {}, False),
    (12, torch.float16, 32768, 128, 2048, 768, {}, False),
    (8, torch.bfloat16, 32768, 128, 2048, 768, {"stock": "sonicmoe"}, True),
    (8, torch.bfloat16, 16384, 8, 4096, 14336, {"stock": "batched_mm"}, False),
]


@pytest.mark.parametrize(("major", "dtype", "rows", "experts", "hidden", "width", "keywords", "slower"), SPEEDS)
def test_where_ours_is_expected_to_be_slower(major, dtype, rows, experts, hidden, width, keywords, slower):
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    weights = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    with (
        mock.patch.object(speed, "is_hopper", lambda device: major == 9),
        mock.patch.object(speed, "capability", lambda device: (major, 0)),
        mock.patch.object(torch.Tensor, "is_cuda", True),
    ):
        assert (speed.slower_reason(rows, experts, weights, **keywords) is not None) == slower
