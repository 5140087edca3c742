"""Attention as transformers' eager code computes it, with a dense mask."""

import math

import torch

import fusedops
from tests.support.ops import Op, randn


def visible(q, causal=False, window=None, cu_seqlens=None, key_ranges=None):
    """[sequences, 1, queries, keys]. With `cu_seqlens`, q is one sequence."""
    key = torch.arange(q.shape[1], device=q.device)
    query = key[:, None]
    seen = torch.ones(q.shape[0], len(key), len(key), dtype=torch.bool, device=q.device)
    if causal:
        seen &= key <= query
    if window is not None:
        seen &= (key - query).abs() < window
    if cu_seqlens is not None:
        document = (cu_seqlens <= query).sum(1)
        seen &= (document[:, None] == document) & (key < cu_seqlens[-1])
    if key_ranges is not None:
        first, end = key_ranges.reshape(*q.shape[:2], 2, 1).unbind(2)
        seen &= (first <= key) & (key < end)
    return seen[:, None]


def _by_head(cu_seqlens, q, *others):
    """[sequences, q's heads, positions, channels]."""
    tensors = [x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (q, *others)]
    return [(x if cu_seqlens is None else x.flatten(0, 1)[None]).transpose(1, 2) for x in tensors]


def _weights(q, k, sinks, cu_seqlens, scale=None, softcap=None, **mask):
    """The keys' weights, and last the sink's."""
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    seen = visible(q.transpose(1, 2), cu_seqlens=cu_seqlens, **mask)
    sink = scores.new_tensor(-math.inf) if sinks is None else sinks.to(scores.dtype)[:, None, None]
    sink = torch.where(seen.any(-1, keepdim=True), sink, 0).expand(*scores.shape[:3], 1)  # Or a blind query is NaN.
    scores = torch.cat([scores.masked_fill(~seen, -math.inf), sink], -1)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)


def _by_token(x, like):
    return x.transpose(1, 2).reshape(*like.shape[:2], x.shape[1], x.shape[3])


def reference(q, k, v, sinks=None, cu_seqlens=None, **options):
    queries, keys, values = _by_head(cu_seqlens, q, k, v)
    return _by_token(_weights(queries, keys, sinks, cu_seqlens, **options)[..., :-1] @ values, q)


def terms(grads, q, k, v, sinks=None, cu_seqlens=None, **options):
    """A score's gradient is a difference of two dot products, which may cancel exactly."""
    queries, keys, values, dy = _by_head(cu_seqlens, q, k, v, grads[0])
    weights, of_sink = _weights(queries, keys, sinks, cu_seqlens, **options).split([queries.shape[2], 1], -1)
    products = dy.abs() @ values.abs().mT
    deltas = (weights * products).sum(-1, keepdim=True)
    scores = weights * (products + deltas) * (options.get("scale") or q.shape[-1] ** -0.5)

    def by_key_head(x):
        return _by_token(x, q).unflatten(2, (k.shape[2], -1)).sum(3)

    return {
        "out0": _by_token(weights @ values.abs(), q),
        "dq": _by_token(scores @ keys.abs(), q),
        "dk": by_key_head(scores.mT @ queries.abs()),
        "dv": by_key_head(weights.mT @ dy.abs()),
        "dsinks": (of_sink * deltas).sum((0, 2, 3)),
    }


def fused(q, k, v, sinks=None, cu_seqlens=None, **options):
    return fusedops.attention(q, k, v, sinks=sinks, cu_seqlens=cu_seqlens, **options)


def sample(positions, width, dtype=torch.float32, device="cpu", *, v_width=None, sequences=2, heads=4, kv_heads=2):
    sizes = {"q": (heads, width), "k": (kv_heads, width), "v": (kv_heads, v_width or width)}
    return {name: randn((sequences, positions, *size), dtype, device) for name, size in sizes.items()}


def sample_packed(positions, width, dtype=torch.float32, device="cpu", **sizes):
    """With sinks, and three documents of which one is empty."""
    inputs = sample(positions, width, dtype, device, **sizes)
    tokens, heads = math.prod(inputs["q"].shape[:2]), inputs["q"].shape[2]
    cut = int(torch.randint(tokens + 1, ()))
    boundaries = torch.tensor([0, cut, cut, tokens], dtype=torch.int32, device=device)
    return inputs | {"sinks": randn(heads, dtype, device), "cu_seqlens": boundaries}


ATTENTION = Op("attention", fused, reference, terms, sample, ("sinks",))
