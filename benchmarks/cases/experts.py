"""moe_experts. "eager" is Hugging Face's default, grouped_mm, and "bmm" is its batched_mm, which it decodes with."""

from dataclasses import replace

import torch

import fusedops
from benchmarks.building import holding, leaf, liger, parameter
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Memory, Speedup


def _inputs(device, tokens, hidden, inner, experts, top, dtype=torch.bfloat16, skewed=False):
    logits = torch.randn(tokens, experts, device=device)
    if skewed:  # As Zipf's law: the first expert sees nearly every token, and the last ones nearly none.
        logits -= torch.arange(1, experts + 1, device=device).log()
    chosen, index = logits.topk(top)
    return [
        leaf(device, tokens, hidden, dtype=dtype),
        parameter(device, experts, 2 * inner, hidden, dtype=dtype),
        parameter(device, experts, hidden, inner, dtype=dtype),
        index,
        chosen.softmax(-1).to(dtype).requires_grad_(),
    ]


def mixtral_experts(gate_up, down, implementation):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    experts, hidden, inner = down.shape
    config = MixtralConfig(
        num_local_experts=experts, hidden_size=hidden, intermediate_size=inner, experts_implementation=implementation
    )
    return holding({"gate_up_proj": gate_up, "down_proj": down}, MixtralExperts, config)


def _hugging_face(implementation):
    def build(x, gate_up, down, index, weights):
        module = mixtral_experts(gate_up, down, implementation)
        return lambda x, gate_up, down, index, weights: module(x, index, weights)

    return Built(build)


def _liger(x, gate_up, down, index, weights):
    return liger("fused_moe", "LigerFusedMoEFunction")(x, gate_up, down, index.int(), weights)


def _forward_traffic(x, gate_up, down, index, weights):
    """Only the experts that have a token are read."""
    busy = 1 - (1 - index.shape[1] / len(down)) ** len(x)
    return 2 * x.nbytes + busy * (gate_up.nbytes + down.nbytes)


def _forward_flops(x, gate_up, down, index, weights):
    return 6 * index.numel() * down[0].numel()


def _ours(*inputs):
    return fusedops.moe_experts(*inputs)


EXPERTS = Op(
    inputs=_inputs,
    ours=_ours,
    eager=_hugging_face("grouped_mm"),
    traffic=lambda x, gate_up, down, *rest: 2 * _forward_traffic(x, gate_up, down, *rest) + 3 * down.nbytes,
    flops=lambda *inputs: 3 * _forward_flops(*inputs),
    liger=_liger,
    variants={"portable": Variant(_ours, fusedops.portable_kernels)},
    only_if_named=("liger",),
    shares_inputs=True,
    cpu_sizes={"hidden": 32, "inner": 16, "experts": 16},
)
DECODE = replace(EXPERTS, trains=False, bmm=_hugging_face("batched_mm"), traffic=_forward_traffic, flops=_forward_flops)

MIXTRAL = {"hidden": 4096, "inner": 14336, "experts": 8, "top": 2}
_QWEN3 = {"hidden": 2048, "inner": 768, "experts": 128, "top": 8}
_FINE = {"hidden": 1536, "inner": 256, "experts": 128, "top": 8}


def _against_default(name, tokens, op=EXPERTS, without=(), **sizes):
    """At Qwen3's shape: where a target is missed, `patch` would slow a model down."""
    targets = (Speedup(1.0, over="eager"),)
    without = ("compile", "liger", *without)
    return Case(f"experts {name}", op, tokens, _QWEN3 | sizes, targets, host_bound=tokens <= 256, without=without)


CASES = [
    Case("experts mixtral", EXPERTS, 8192, MIXTRAL, (Speedup(1.1), Memory(1.05))),
    Case("experts qwen3", EXPERTS, 16384, _QWEN3, (Speedup(1.5), Memory(1.05))),
    Case("experts fine-grained", EXPERTS, 24576, _FINE, (Speedup(1.8), Memory(1.05))),
    Case("experts skewed", EXPERTS, 16384, {**_QWEN3, "skewed": True}, without=("portable",)),
    Case("experts busy qwen3", EXPERTS, 16384, _QWEN3, without=("portable",), crowded=True),
    Case("experts busy mixtral", EXPERTS, 8192, MIXTRAL, without=("portable",), crowded=True),
    *(_against_default(f"tokens {tokens}", tokens) for tokens in (1, 16, 256, 4096)),
    *(_against_default(f"decode {tokens}", tokens, DECODE) for tokens in (1, 16)),
    _against_default("decode 256", 256, DECODE, without=("bmm",)),  # That copies a weight for each slot: 18 GiB.
    _against_default("fp16", 4096, dtype=torch.float16),
    _against_default("fp32", 4096, without=("portable",), dtype=torch.float32),
    _against_default("fp32 wide", 2048, without=("portable",), dtype=torch.float32, inner=4096, experts=8, top=2),
]
