"""Activations, RoPE and the norms."""

from functools import partial

import torch
import torch.nn.functional as F

import fusedops
from benchmarks.building import leaf, liger, liger_swiglu
from benchmarks.case import Case, Op, Variant
from benchmarks.targets import OfCeiling, Speedup
from tests.support import references


def _rows(activations, parameters=0):
    """Inputs for an op on so many [tokens, width] tensors and [width] parameters."""

    def inputs(device, tokens, width):
        shapes = [(tokens, width)] * activations + [(width,)] * parameters
        return [leaf(device, *shape) for shape in shapes]

    return inputs


def _rope_inputs(device, tokens, batch, q_heads, k_heads, head_dim):
    seq = tokens // batch
    q, k = (leaf(device, batch, seq, heads, head_dim).detach().transpose(1, 2) for heads in (q_heads, k_heads))
    tables = references.rope_tables(torch.arange(seq, device=device)[None], head_dim, torch.bfloat16)
    return [q.requires_grad_(), k.requires_grad_(), *tables]


def _norm_rope_inputs(device, tokens, head_dim, **sizes):
    q, k, cos, sin = _rope_inputs(device, tokens, head_dim=head_dim, **sizes)
    return [q, k, leaf(device, head_dim), leaf(device, head_dim), cos, sin]


def _norm_then_rope(norm, rope):
    """In Qwen3's order: the norms come before the transposition, so their rows are contiguous."""

    def call(q, k, q_weight, k_weight, cos, sin):
        normed = (norm(x.transpose(1, 2), weight).transpose(1, 2) for x, weight in ((q, q_weight), (k, k_weight)))
        return rope(*normed, cos, sin)

    return call


def _passes(count):
    """Traffic of so many passes over tensors the size of the first input."""
    return lambda first, *rest: count * first.nbytes


SWIGLU = Op(
    inputs=_rows(2),
    ours=fusedops.swiglu,
    eager=references.swiglu,
    traffic=_passes(8),
    liger=liger_swiglu,
)
PACKED_SWIGLU = Op(
    inputs=_rows(1),
    ours=fusedops.packed_gated_activation,
    eager=references.packed_gated_activation,
    traffic=_passes(4),
    liger=lambda gate_up: liger("swiglu", "LigerSiLUMulFunction")(*gate_up.chunk(2, dim=-1)),
)
GEGLU = Op(
    inputs=_rows(2),
    ours=partial(fusedops.gated_activation, activation="gelu_tanh"),
    eager=lambda gate, up: references.gated_activation(gate, up, "gelu_tanh"),
    traffic=_passes(8),
    liger=lambda gate, up: liger("geglu", "LigerGELUMulFunction")(gate, up),
)
ROPE = Op(
    inputs=_rope_inputs,
    ours=fusedops.rope,
    eager=references.rope,
    traffic=lambda q, k, cos, sin: 4 * (q.nbytes + k.nbytes),
    liger=lambda *inputs: liger("rope", "LigerRopeFunction")(*inputs),
)
RMS_NORM = Op(
    inputs=_rows(1, 1),
    ours=fusedops.rms_norm,
    eager=references.rms_norm,
    traffic=_passes(5),
    native=lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    liger=lambda x, weight: liger("rms_norm", "LigerRMSNormFunction")(x, weight, 1e-6),
)
NORM_ROPE = Op(
    inputs=_norm_rope_inputs,
    ours=fusedops.norm_rope,
    eager=_norm_then_rope(references.rms_norm, references.rope),
    traffic=lambda q, k, *rest: 5 * (q.nbytes + k.nbytes),
    liger=_norm_then_rope(RMS_NORM.liger, ROPE.liger),
    variants={"two-ops": Variant(_norm_then_rope(fusedops.rms_norm, fusedops.rope))},
)
ADD_RMS_NORM = Op(
    inputs=_rows(2, 1),
    ours=fusedops.add_rms_norm,
    eager=references.add_rms_norm,
    traffic=_passes(8),
    liger=lambda *inputs: liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction")(*inputs, 1e-6),
)
LAYER_NORM = Op(
    inputs=_rows(1, 2),
    ours=fusedops.layer_norm,
    eager=references.layer_norm,  # This is F.layer_norm already, so there is no native entry.
    traffic=_passes(5),
    liger=lambda *inputs: liger("layer_norm", "LigerLayerNormFunction")(*inputs, 1e-5),
)
POLY_NORM = Op(
    inputs=lambda device, tokens, width: [leaf(device, tokens, width), leaf(device, 3), leaf(device)],
    ours=fusedops.poly_norm,
    eager=references.poly_norm,
    traffic=_passes(5),
    liger=lambda *inputs: liger("poly_norm", "LigerPolyNormFunction")(*inputs, 1e-6),
)
CAUSAL_CONV1D = Op(
    inputs=lambda device, tokens, width: [leaf(device, 1, tokens, width), leaf(device, width, 4)],
    ours=partial(fusedops.causal_conv1d, activation="silu"),
    eager=lambda x, weight: F.silu(F.conv1d(x.mT, weight[:, None], padding=3, groups=len(weight))[..., :-3]).mT,
    traffic=_passes(5),
)

_LLAMA_HEADS = {"q_heads": 32, "k_heads": 8, "head_dim": 128}
_QWEN3 = {"batch": 8, "head_dim": 128}
_TINY = (Speedup(1.5, over="liger"), Speedup(0.85))

CASES = [
    Case("swiglu 16384x14336", SWIGLU, 16384, {"width": 14336}, (OfCeiling(0.97),)),
    Case("rope 8x8192", ROPE, 8 * 8192, {"batch": 8, **_LLAMA_HEADS}, (OfCeiling(0.95),)),
    Case("rms_norm 65536x4096", RMS_NORM, 65536, {"width": 4096}, (OfCeiling(0.95),)),
    Case("rms_norm 2097152x128", RMS_NORM, 2097152, {"width": 128}, (OfCeiling(0.95),)),
    Case("poly_norm 32768x8192", POLY_NORM, 32768, {"width": 8192}, (OfCeiling(0.93),)),
    Case("causal_conv1d 32768x8192", CAUSAL_CONV1D, 32768, {"width": 8192}, (OfCeiling(0.9),)),
    Case("norm_rope 8x16384 16+8", NORM_ROPE, 8 * 16384, {"q_heads": 16, "k_heads": 8, **_QWEN3}),
    Case("norm_rope 8x16384 32+4", NORM_ROPE, 8 * 16384, {"q_heads": 32, "k_heads": 4, **_QWEN3}),
    Case("tiny swiglu 8x1024", SWIGLU, 8, {"width": 1024}, _TINY, host_bound=True),
    Case("tiny rope 1x8", ROPE, 8, {"batch": 1, **_LLAMA_HEADS}, _TINY, host_bound=True),
    Case("tiny rms_norm 8x4096", RMS_NORM, 8, {"width": 4096}, _TINY, host_bound=True),
    Case("layer_norm 65536x4096", LAYER_NORM, 65536, {"width": 4096}),
    Case("add_rms_norm 65536x4096", ADD_RMS_NORM, 65536, {"width": 4096}),
    Case("packed swiglu 16384x28672", PACKED_SWIGLU, 16384, {"width": 28672}),
    Case("geglu 16384x14336", GEGLU, 16384, {"width": 14336}),
]
