"""Every public op and module, as one table for the tests of torch.compile, opcheck and CUDA graphs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fusedops import fp8, nn
from fusedops.arrays.torch import DIRECT
from fusedops.autograd import lora
from fusedops.fp8.experts import fp8_experts
from fusedops.kernel_config import CANDIDATES
from fusedops.ops import four_bit
from fusedops.ops.gemm import Gate
from fusedops.ops.lora import Adapter, Layer
from tests.support import attention, convolution, divergence, gated_delta_rule, head, layers
from tests.support.accuracy import as_tuple
from tests.support.fp8_reference import RECIPES
from tests.support.linear_ops import GROUPED_LINEAR, LINEAR, MLPS, force_epilogue
from tests.support.losses import ALL_OPTIONS, CROSS_ENTROPY
from tests.support.moe_references import GPT_OSS, MOE, ROUTED, sample_moe, sample_routed, transposed
from tests.support.ops import OPS, randn

GROUPS = 4
_LOGGED = {"return_entropy": True, "return_predicted": True}
_DISTILLED = {"beta": 1.0, "return_entropy": True, **divergence.ALL_OPTIONS}


@dataclass(frozen=True)
class Case:
    name: str  # The public name, then any variant after a "-".
    make: Callable  # (width) -> a function or a module
    sample: Callable  # (tokens, width, dtype, device) -> {argument name: tensor}, in positional order
    recipe: fp8.Recipe | None = None  # for fp8_autocast
    epilogue: bool = False  # the gated MLPs' path
    needs_warm_up: bool = False  # before a capture
    compiles: bool = True

    def choose_paths(self, monkeypatch):
        """The same kernels at any size, on any device."""
        force_epilogue(monkeypatch, self.epilogue)
        monkeypatch.setattr(nn.plain, "LEAST_GPU_WORK", 0)

    def build(self, width, dtype, device):
        """The same each time."""
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(1)
            built = self.make(width)
        if not isinstance(built, torch.nn.Module):
            return built
        built.to(device, dtype)
        for weight in layers.named(built, "weight").values() if getattr(built, "fuse_wgrad_accumulation", 0) else ():
            weight.main_grad = torch.ones(weight.shape, device=device)
        return built

    def context(self):
        return contextlib.nullcontext() if self.recipe is None else fp8.fp8_autocast(fp8_recipe=self.recipe)

    def draw(self, tokens, width, dtype, device):
        """(inputs, a gradient for each output)."""
        inputs = self.sample(tokens, width, dtype, device)
        with torch.no_grad(), self.context():
            outputs = as_tuple(self.build(width, dtype, device)(*inputs.values()))
        return inputs, [torch.randn(output.shape).to(output) for output in outputs]

    def step(self, built, inputs, grads, through=None):
        """The outputs and gradients of `built`, or of `through`, which calls it."""
        leaves = {name: each.detach().requires_grad_(each.requires_grad) for name, each in inputs.items()}
        with self.context():
            outputs = as_tuple((through or built)(*leaves.values()))
        if isinstance(built, torch.nn.Module):
            leaves |= dict(built.named_parameters())
        trainable = {f"d{name}": each for name, each in leaves.items() if each.requires_grad}
        ys, dys = zip(*[(y, dy) for y, dy in zip(outputs, grads, strict=True) if y.requires_grad], strict=True)
        gradients = torch.autograd.grad(ys, list(trainable.values()), dys, allow_unused=True)
        results = {f"out{index}": output.detach() for index, output in enumerate(outputs)}
        return results | {name: each for name, each in zip(trainable, gradients, strict=True) if each is not None}


def state_of(built):
    """What steps leave behind: FP8 scales and main_grads."""
    if not isinstance(built, torch.nn.Module):
        return {}
    state = {name: each for name, each in built.state_dict().items() if "fp8." in name}
    return state | {name: each.main_grad for name, each in built.named_parameters() if hasattr(each, "main_grad")}


def _one_group(sample):
    """The CPU's delta rule is slow."""
    return partial(sample, heads=2, key_heads=1, v_width=16)


def _function(name, op, sample=None, epilogue=False, **options):
    return Case(name, lambda width: partial(op.fused, **options), sample or op.sample, epilogue=epilogue)


def _rows(tokens, width, dtype, device):
    return {"x": randn((tokens, width), dtype, device)}


def _batch(tokens, width, dtype, device):
    return {"x": randn((2, tokens, width), dtype, device)}


def _split_rows(tokens, width, dtype, device):
    ends = torch.randint(tokens + 1, (GROUPS - 2,)).sort().values
    splits = torch.cat([ends[:1], ends, torch.tensor([tokens])]).diff(prepend=torch.tensor([0]))
    return _rows(tokens, width, dtype, device) | {"m_splits": splits[torch.randperm(GROUPS)].to(device)}


def _routed_rows(*arguments):
    inputs = sample_moe(*arguments, experts=GROUPS)
    return {name: inputs[name] for name in ("x", "top_k_index", "top_k_weights")}


def _batch_of_logits(tokens, width, dtype, device):
    logits, labels = CROSS_ENTROPY.sample(2 * tokens, width, dtype, device).values()
    return {"logits": logits.detach().view(2, tokens, width).requires_grad_(), "labels": labels.view(2, tokens)}


def _head(tokens, width, dtype, device):
    return head.sample(tokens, width, 203, dtype, device, ignored=0.1 + 0.6 * torch.rand(()).item())


def _frozen_head(*arguments):
    return head.trained_only(_head(*arguments), ["hidden"])


def _two_heads(tokens, width, dtype, device):
    return divergence.sample(tokens, width, 203, dtype, device, masked=0.1 + 0.6 * torch.rand(()).item())


def _gpt_oss(*arguments):
    return transposed(sample_moe(*arguments, bias=True))


def _adapted(tokens, width, dtype, device):
    x, weight, bias = LINEAR.sample(tokens, width, dtype, device).values()
    adapter = {"a": randn((8, width), device=device), "b": randn((len(weight), 8), device=device)}
    return {"x": x, "weight": weight.detach(), "bias": bias.detach(), **adapter}


def _lora(x, weight, bias, a, b):
    return lora.project(x, [Layer(weight, bias, [Adapter(a, b, 0.5)])])


def _qlora(x, weight, bias, a, b):
    """With a dropout that drops all, and so the same whatever the seed."""
    adapters = [Adapter(a, b, 0.5), Adapter(a, b, 0.5, 1.0)]
    return lora.project(x, [Layer(four_bit.encoded(DIRECT, weight), bias, adapters)])


def _configured(module, **options):
    def make(width):
        sizes = {"hidden_size": width, "intermediate_size": width + 8, "num_local_experts": GROUPS}
        return module(SimpleNamespace(**sizes, num_experts_per_tok=1, initializer_range=0.1), **options)

    return make


def _layer(name, kind, recipe=None, fp8_weights=False, **options):
    def make(width):
        with fp8.fp8_model_init(fp8_weights, recipe):
            return layers.build(kind, width, width + 16, gemms=GROUPS, **options)

    delayed = recipe is not None and recipe.delayed()
    return Case(name, make, _batch if kind == "linear" else _split_rows, recipe, needs_warm_up=delayed)


class _Fp8Experts(torch.nn.Module):
    """What a patched block does with `fp8_experts`."""

    def __init__(self, recipe, extras, **options):
        super().__init__()
        self.up, self.down = fp8.ScaledModule(GROUPS), fp8.ScaledModule(GROUPS)
        self.recipe, self.extras, self.options = recipe, extras, options

    def forward(self, *inputs):
        options = self.options | dict(zip(self.extras, inputs[5:], strict=True))
        return fp8_experts(*inputs[:5], (self.up.scaling, self.down.scaling), self.recipe, **options)


def _fp8_experts(recipe, sample, *extras, **options):
    def make(width):
        return _Fp8Experts(RECIPES[recipe], extras, **options)

    return Case(f"fp8_experts-{recipe}", make, sample, needs_warm_up=RECIPES[recipe].delayed())


_LLAMA4_OPTIONS = {"overlap_router_shared": True, "permute_x": True, "autotune": True}

CASES = [
    *(_function(getattr(op.fused, "func", op.fused).__name__, op) for op in (*OPS, LINEAR, GROUPED_LINEAR)),
    *(_function(op.name + "-epilogue" * path, op, epilogue=path) for op in MLPS for path in (False, True)),
    _function("moe_experts", MOE),
    _function("moe_experts-gpt_oss", MOE, _gpt_oss, **GPT_OSS),
    _function("routed_experts", ROUTED),
    _function("attention", attention.ATTENTION, causal=True, window=30),
    _function("attention-packed", attention.ATTENTION, attention.sample_packed, window=5, softcap=20.0),
    _function("causal_conv1d", convolution.CONVOLUTION, convolution.sample_packed, activation="silu"),
    _function(
        "gated_delta_rule",
        gated_delta_rule.GATED_DELTA_RULE,
        _one_group(gated_delta_rule.sample_packed),
        normalize_qk=True,
    ),
    _function(
        "gated_delta_rule-state",
        gated_delta_rule.GATED_DELTA_RULE,
        _one_group(gated_delta_rule.sample),
        keeps_state=True,
    ),
    _function("decay_gate", gated_delta_rule.DECAY_GATE),
    _function("cross_entropy", CROSS_ENTROPY),
    _function("cross_entropy-all", CROSS_ENTROPY, _batch_of_logits, reduction="none", **ALL_OPTIONS, **_LOGGED),
    _function("linear_cross_entropy", head.LOSS, _head),
    _function("linear_cross_entropy-chunks", head.LOSS, _head, chunk_tokens=16, **ALL_OPTIONS, **_LOGGED),
    _function("linear_cross_entropy-unreduced", head.LOSS, _head, reduction="none"),
    _function("linear_divergence", divergence.DIVERGENCE, _two_heads),
    _function("linear_divergence-chunks", divergence.DIVERGENCE, _two_heads, chunk_tokens=16, **_DISTILLED),
    _function("token_log_probs-frozen", head.LOG_PROBS, _frozen_head),
    _function("token_log_probs", head.LOG_PROBS, _head, chunk_tokens=16, softcap=20.0, return_entropy=True),
    Case("lora", lambda width: _lora, _adapted, compiles=False),  # Compiled models call PEFT's own layer.
    Case("lora-four_bit", lambda width: _qlora, _adapted, compiles=False),
    Case("RMSNorm", nn.RMSNorm, _batch),
    Case("LayerNorm", nn.LayerNorm, _batch),
    Case("PolyNorm", lambda width: nn.PolyNorm(), _batch),
    Case("SwiGLUMLP", _configured(nn.SwiGLUMLP), _batch, epilogue=True),
    Case("PackedSwiGLUMLP", _configured(nn.PackedSwiGLUMLP), _batch),
    Case("BlockSparseTop2MLP", _configured(nn.BlockSparseTop2MLP), _rows),
    Case("Experts", _configured(nn.Experts), _routed_rows),
    # The router is torch's, whose cuBLAS cannot start under capture.
    Case(
        "Llama4MoE",
        _configured(nn.Llama4MoE, **_LLAMA4_OPTIONS, kernel_config_fwd=CANDIDATES[1]),
        _batch,
        needs_warm_up=True,
    ),
    _layer("Linear", "linear"),
    _layer("GroupedLinear", "grouped"),
    _layer("BatchedLinear", "batched"),
    *(_layer(f"Linear-{name}", "linear", recipe) for name, recipe in RECIPES.items()),
    *(_layer(f"BatchedLinear-{name}", "batched", recipe) for name, recipe in RECIPES.items()),
    _layer("GroupedLinear-delayed-main_grad", "grouped", RECIPES["delayed"], fuse_wgrad_accumulation=True),
    _layer("BatchedLinear-current-fp8_weights", "batched", RECIPES["current"], fp8_weights=True),
    _layer("Linear-mxfp8-fp8_weights", "linear", RECIPES["mxfp8"], fp8_weights=True),
    _fp8_experts("delayed", _gpt_oss, "gate_up_bias", "down_bias", gate=Gate(**GPT_OSS)),
    _fp8_experts("current", sample_routed, "addend", scales_input=True),
    _fp8_experts("mxfp8", sample_moe),
]


def cases(*names):
    """A mark that runs a test on the named cases, or on all."""
    by_name = {case.name: case for case in CASES}
    return pytest.mark.parametrize("case", [by_name[name] for name in names or by_name], ids=lambda case: case.name)
