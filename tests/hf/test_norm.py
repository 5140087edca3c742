"""Which norms are recognised, as which variant, and when a patched one steps aside."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import fusedops

from .models import assert_all_fused, assert_as_accurate, assert_same, block_step, calls, twins

WIDTH = 96
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def normed(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Weightless(nn.Module):
    def forward(self, x):
        return normed(x.float(), 1e-5).type_as(x)


class PolyNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.ones(3) / 3), nn.Parameter(torch.ones(())), 1e-6

    def forward(self, x):
        return sum(self.weight[i] * normed(x ** (3 - i), self.eps) for i in range(3)) + self.bias


class CustomNorm(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight, self.body = nn.Parameter(torch.ones(WIDTH)), body

    def forward(self, x, **options):
        y = self.body(self, x.float()).to(x.dtype) * self.weight
        return y * options["gate"] if options else y


RMS_NORMS = {
    "cast, then weight": lambda: LlamaRMSNorm(WIDTH),
    "weight in fp32": lambda: Olmo2RMSNorm(WIDTH),
    "1 + weight": lambda: GemmaRMSNorm(WIDTH),
    "no weight": Weightless,
}
OTHERS = {
    "nn.RMSNorm": lambda: nn.RMSNorm(WIDTH, eps=1e-5),
    "nn.LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "no bias": lambda: nn.LayerNorm(WIDTH, bias=False),
    "no parameters": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "mean subtracted": lambda: CohereLayerNorm(WIDTH),
    "poly": PolyNorm,
}
NEAR_MISSES = {
    "eps outside the root": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "an eps not known": lambda m, x: normed(x, 2e-6),
    "a sum": lambda m, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "dimension 1": lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    "unbiased": lambda m, x: (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6),
    "groups": lambda m, x: normed(x.unflatten(-1, (2, -1))).flatten(-2),
    "a distant clamp": lambda m, x: normed(x.clamp(max=1e9)),
    "a detach": lambda m, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6),
    "dropout": lambda m, x: F.dropout(normed(x), 1e-9, m.training),
    "only in training": lambda m, x: normed(x) if m.training else x,
    "a branch on the shape": lambda m, x: normed(x) if x.shape[0] < 10000 else x,
    "a multiplier": lambda m, x: 1.001 * normed(x),
    "in place": lambda m, x: x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
}


def randomised(norm, device):
    for parameter in norm.parameters():
        nn.init.normal_(parameter, 0.5, 0.5)
    return norm.to(device)


def assert_rounds_alike(ours, stock):
    """Another variant would differ in about a quarter of the elements."""
    assert ours.dtype == stock.dtype
    assert torch.isclose(ours.float(), stock.float(), rtol=1e-5, atol=1e-7).float().mean() > 0.99


@pytest.mark.parametrize("name", [*RMS_NORMS, *OTHERS])
def test_variants(name, device):
    stock, norm, report = twins(randomised({**RMS_NORMS, **OTHERS}[name](), device), strict=True)
    x = (1 + torch.randn(3, 7, WIDTH, device=device)).bfloat16()
    assert_same(block_step(norm, x.float()), block_step(stock, x.float()))
    stock, norm = stock.bfloat16(), norm.bfloat16()
    exact = block_step(copy.deepcopy(stock).float(), x.float())
    assert_as_accurate(block_step(norm, x), block_step(stock, x), exact, torch.bfloat16)
    assert_all_fused(report, passes=2)


@pytest.mark.parametrize("name", RMS_NORMS)
def test_rms_norms_round_as_stock_in_every_mix_of_dtypes(name, device):
    stock, norm, report = twins(randomised(RMS_NORMS[name](), device), strict=True)
    for x_dtype, weight_dtype, autocast in itertools.product(DTYPES, DTYPES, (False, True)):
        x = torch.randn(64, WIDTH, device=device).to(x_dtype)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert_rounds_alike(norm.to(weight_dtype)(x), stock.to(weight_dtype)(x))
    assert_all_fused(report, passes=18)


@pytest.mark.parametrize("name", ["nn.LayerNorm", "mean subtracted", "poly"])
def test_other_norms_keep_their_dtype_under_autocast(name, device):
    stock, norm, report = twins(randomised(OTHERS[name](), device), strict=True)
    x = torch.randn(64, WIDTH, device=device).bfloat16()
    exact = {"y": stock(x.float())}
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate({"y": norm(x)}, {"y": stock(x)}, exact, torch.bfloat16)
    assert_all_fused(report)


def test_a_mix_of_dtypes_that_no_kernel_matches_falls_back(device):
    # T5 casts to the weight's dtype, not the input's.
    stock, norm, report = twins(randomised(T5LayerNorm(WIDTH), device).bfloat16())
    x = torch.randn(64, WIDTH, device=device)
    for dtype in (torch.bfloat16, torch.float32):
        assert_rounds_alike(norm(x.to(dtype)), stock(x.to(dtype)))
    assert calls(report) == {"norm": (1, 1)}


def test_each_instance_keeps_its_eps(device):
    norms = nn.ModuleList(LlamaRMSNorm(WIDTH, eps) for eps in (1e-6, 3e-4, 0.0, 1e-6))
    stock, norms, report = twins(norms.to(device), strict=True)
    x = 1e-3 * torch.randn(4, WIDTH, device=device)
    for ours, theirs in zip(norms, stock, strict=True):
        assert_same(block_step(ours, x), block_step(theirs, x))
    assert calls(report) == {"norm": (4, 0)}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name):
    norms = nn.ModuleList([CustomNorm(lambda m, x: normed(x)), CustomNorm(NEAR_MISSES[name])])
    report = fusedops.patch(norms)
    assert report.counts["norm"] == 1
    assert [(block.kind, block.name) for block in report.left] == [("norm", "1")]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm((4, 8)),
        lambda: nn.LayerNorm((4, 8), elementwise_affine=False),
        lambda: nn.GroupNorm(1, 8),
        lambda: nn.BatchNorm1d(8),
        lambda: nn.utils.parametrize.register_parametrization(nn.LayerNorm(8), "weight", nn.Softplus()),
    ],
)
def test_other_kinds_of_norm_are_left(make):
    report = fusedops.patch(make())
    assert (report.counts["norm"], len(report.left)) == (0, 1)


def test_the_librarys_own_modules_are_not_reported():
    assert not fusedops.patch(fusedops.nn.RMSNorm(8), strict=True).counts["norm"]


def test_calls_that_fall_back(device):
    stock, norm, report = twins(randomised(CustomNorm(lambda m, x: normed(x)), device))
    x = torch.randn(4, WIDTH, device=device)
    assert torch.equal(norm(x, gate=x), stock(x, gate=x))
    assert torch.equal(norm(x[:, :1]), stock(x[:, :1]))  # broadcasts against the weight
    assert torch.equal(torch.vmap(norm)(x), torch.vmap(stock)(x))
    stock.body = norm.body = lambda m, x: x
    assert torch.equal(norm(x), stock(x))
    assert calls(report) == {"norm": (0, 4)}
    assert len(report.calls["norm"].reasons) == 4


def test_a_bias_added_after_patching(device):
    stock, norm, report = twins(nn.LayerNorm(WIDTH, bias=False, device=device))
    stock.bias = norm.bias = nn.Parameter(torch.randn(WIDTH, device=device))
    x = torch.randn(4, WIDTH, device=device)
    assert torch.equal(norm(x), stock(x))
    assert report.calls["norm"].reasons == {"`bias` changed after patching": 1}


def test_a_device_with_no_kernels():
    _, norm, report = twins(LlamaRMSNorm(WIDTH).to("meta"))
    assert norm(torch.empty(2, WIDTH, device="meta")).is_meta
    assert calls(report) == {"norm": (0, 1)}


@pytest.mark.parametrize("name", [*RMS_NORMS, *OTHERS])
def test_a_transposed_input_gives_a_result_laid_out_as_stocks(name, device):
    """Idefics 3 calls `view` on it."""
    stock, module, report = twins((RMS_NORMS | OTHERS)[name]().to(device))
    for x in torch.randn(5, 3, WIDTH, device=device).transpose(0, 1), torch.randn(3, WIDTH, 5, device=device).mT:
        assert module(x).is_contiguous() or not stock(x).is_contiguous()
    assert_all_fused(report, passes=2)


def test_a_hand_written_layer_norm_keeps_its_input_s_layout(device):
    stock, module, report = twins(CohereLayerNorm(WIDTH).to(device))
    x = torch.randn(5, 3, WIDTH, device=device).transpose(0, 1)
    assert module(x).stride() == stock(x).stride() == x.stride()
    assert_all_fused(report)
