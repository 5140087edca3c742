"""Llama 4's MoE block. "eager" is Hugging Face's, and "native" sorts the tokens for `torch._grouped_mm`."""

import torch

import fusedops
from benchmarks.building import holding, leaf, parameter
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Speedup
from tests.support import references

_NAMES = (
    "router.weight",
    "experts.gate_up_proj",
    "experts.down_proj",
    *(f"shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")),
)


def _inputs(device, tokens, hidden, inner, experts):
    routed = (experts, hidden), (experts, hidden, 2 * inner), (experts, inner, hidden)
    shared = (inner, hidden), (inner, hidden), (hidden, inner)
    return [leaf(device, tokens, hidden), *(parameter(device, *shape) for shape in (*routed, *shared))]


def _block(*, ours, **options):
    def build(x, *parameters):
        from transformers.models.llama4.modeling_llama4 import Llama4TextConfig, Llama4TextMoe

        experts, inner, hidden = parameters[2].shape
        config = Llama4TextConfig(num_local_experts=experts, hidden_size=hidden, intermediate_size=inner)
        module_class = fusedops.nn.Llama4MoE if ours else Llama4TextMoe
        module = holding(dict(zip(_NAMES, parameters, strict=True)), module_class, config, **options)
        return lambda x, *parameters: module(x)[0]

    return Built(build)


def _sorted(x, router, gate_up, down, *shared):
    """Top 1, with no host synchronisation."""
    top, index = (x @ router.T).topk(1)
    ids, order = index.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(len(router), device=x.device), right=True, out_int32=True)
    rows = (x * top.float().sigmoid().to(x.dtype)).index_select(0, order)
    hidden = references.packed_gated_activation(torch._grouped_mm(rows, gate_up, ends))
    return references.gated_mlp(x, *shared).index_add(0, order, torch._grouped_mm(hidden, down, ends))


LLAMA4 = Op(
    inputs=_inputs,
    ours=_block(ours=True),
    eager=_block(ours=False),
    traffic=lambda x, *parameters: 5 * x.nbytes + 3 * sum(each.nbytes for each in parameters),
    flops=lambda x, *parameters: 36 * len(x) * parameters[-1].numel(),
    native=_sorted,
    variants={"tuned": Variant(_block(ours=True, overlap_router_shared=True, autotune=True))},
    shares_inputs=True,
    cpu_sizes={"hidden": 32, "inner": 64},
)

_SCOUT = {"hidden": 5120, "inner": 8192, "experts": 16}

CASES = [
    Case("llama4 1024 tokens", LLAMA4, 1024, _SCOUT, (Speedup(1.2),), without=("compile",)),
    Case("llama4 8192 tokens", LLAMA4, 8192, _SCOUT, (Speedup(1.15),), without=("compile",)),
]
