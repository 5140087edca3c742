"""The sparse blocks in eager PyTorch, step for step as Hugging Face has them, and inputs for them."""

import torch
import torch.nn.functional as F

import fusedops
from fusedops.nn.llama4 import routed_experts as fused_routed_experts
from tests.support import references
from tests.support.ops import Op

GPT_OSS = {"activation": "quick_gelu", "layout": "interleaved", "limit": 7.0, "up_offset": 1.0}


def _each(stacked, count):
    """Indexing would make autograd fill a whole gradient for each expert."""
    return [None] * count if stacked is None else stacked.unbind()


def moe_experts(x, gate_up, down, top_k_index, top_k_weights, gate_up_bias=None, down_bias=None, **gate):
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    experts = zip(*(_each(each, len(down)) for each in (gate_up, gate_up_bias, down, down_bias)), strict=True)
    for expert, (first, first_bias, second, second_bias) in enumerate(experts):
        tokens, slots = torch.where(top_k_index == expert)
        y = F.linear(references.gated_hidden(F.linear(x[tokens], first, first_bias), **gate), second, second_bias)
        out = out.index_add(0, tokens, (y * top_k_weights[tokens, slots, None]).to(out.dtype))
    return out


def routed_experts(x, gate_up, down, top_k_index, top_k_scores, addend=None, activation="silu", **_):
    """Llama 4's, leaving out the rows that it multiplies by zero."""
    results = []
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, slots = torch.where(top_k_index == expert)
        pre = F.linear(x[tokens] * top_k_scores[tokens, slots, None], first)
        y = F.linear(references.gated_hidden(pre, activation), second)
        results.append(y.new_zeros(x.shape).index_add(0, tokens, y))
    routed = torch.stack(results).sum(0).to(results[0].dtype)
    return routed if addend is None else (addend + routed).to(addend.dtype)


def _terms(grads, x, gate_up, down, index, weights, gate_up_bias, down_bias, gate, *, scales_input):
    """For each result, the magnitudes of the terms of the last sums that make it."""
    (dout,) = grads
    terms = {"out0": torch.zeros_like(x), "dx": torch.zeros_like(x), "dweights": torch.zeros_like(weights)}
    stacked = {name: [] for name in ("dgate_up", "ddown", "dgate_up_bias", "ddown_bias")}
    for expert in range(len(down)):
        tokens, slots = torch.where(index == expert)
        first, second, weight = gate_up[expert], down[expert], weights[tokens, slots, None]
        inputs, dy = (x[tokens] * weight, dout[tokens]) if scales_input else (x[tokens], dout[tokens] * weight)
        pre = F.linear(inputs, first, None if gate_up_bias is None else gate_up_bias[expert])
        with torch.enable_grad():
            hidden = references.gated_hidden(pre.requires_grad_(), **gate)
        dpre = torch.autograd.grad(hidden, pre, dy @ second)[0].abs()
        y = F.linear(hidden.abs(), second.abs(), None if down_bias is None else down_bias[expert].abs())
        dinputs = dpre @ first.abs()
        terms["out0"].index_add_(0, tokens, y if scales_input else y * weight.abs())
        terms["dx"].index_add_(0, tokens, dinputs * weight.abs() if scales_input else dinputs)
        terms["dweights"][tokens, slots] = (dinputs * x[tokens] if scales_input else y * dout[tokens]).abs().sum(1)
        sums = (dpre.T @ inputs.abs(), dy.abs().T @ hidden.abs(), dpre.sum(0), dy.abs().sum(0))
        for each, value in zip(stacked.values(), sums, strict=True):
            each.append(value)
    dweights = terms.pop("dweights")
    terms |= {name: torch.stack(each) for name, each in stacked.items()}
    return terms | {"dtop_k_weights": dweights, "dtop_k_scores": dweights}


def _moe_terms(grads, x, gate_up, down, index, weights, gate_up_bias=None, down_bias=None, **gate):
    return _terms(grads, x, gate_up, down, index, weights, gate_up_bias, down_bias, gate, scales_input=False)


def _routed_terms(grads, x, gate_up, down, index, scores, addend=None, activation="silu", **_):
    return _terms(grads, x, gate_up, down, index, scores, None, None, {"activation": activation}, scales_input=True)


def _fused_moe(x, gate_up, down, top_k_index, top_k_weights, gate_up_bias=None, down_bias=None, **gate):
    return fusedops.moe_experts(
        x, gate_up, down, top_k_index, top_k_weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **gate
    )


def _fused_routed(x, gate_up, down, top_k_index, top_k_scores, addend=None, **options):
    return fused_routed_experts(x, gate_up, down, top_k_index, top_k_scores, addend=addend, **options)


def _trainable(tensor, dtype, device):
    return tensor.to(device, dtype).requires_grad_()


def sample_moe(
    tokens, hidden, dtype=torch.float32, device="cpu", *, width=None, experts=4, k=2, bias=False, gated=True
):
    """Weights are scaled to keep activations near 1. Routing weights are the renormalised top of a softmax."""
    width = width or hidden
    outputs = width * (1 + gated)
    top, index = torch.randn(tokens, experts).softmax(-1).topk(k)
    values = {
        "x": torch.randn(tokens, hidden),
        "gate_up": torch.randn(experts, outputs, hidden) / hidden**0.5,
        "down": torch.randn(experts, hidden, width) / width**0.5,
        "top_k_index": index,
        "top_k_weights": top / top.sum(-1, keepdim=True),
    }
    if bias:
        values |= {"gate_up_bias": torch.randn(experts, outputs), "down_bias": torch.randn(experts, hidden)}
    return {name: t.to(device) if t is index else _trainable(t, dtype, device) for name, t in values.items()}


def transposed(inputs):
    """With the weights stored inputs first, as Llama 4 and gpt-oss have them."""
    flipped = {name: inputs[name].detach().mT.contiguous().mT.requires_grad_() for name in ("gate_up", "down")}
    return inputs | flipped


def sample_routed(tokens, hidden, dtype=torch.float32, device="cpu", **sizes):
    inputs = transposed(sample_moe(tokens, hidden, dtype, device, **sizes))
    inputs["top_k_scores"] = _trainable(torch.randn(inputs.pop("top_k_weights").shape).sigmoid(), dtype, device)
    return inputs | {"addend": _trainable(torch.randn(tokens, hidden), dtype, device)}


MOE = Op("moe_experts", _fused_moe, moe_experts, _moe_terms, sample_moe, ("gate_up", "down"))
ROUTED = Op("routed_experts", _fused_routed, routed_experts, _routed_terms, sample_routed, ("gate_up", "down"))
