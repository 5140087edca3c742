"""The gated delta rule token by token, with its state in the dtype of q."""

import math

import torch

import fusedops
from fusedops.autograd import gated_delta_rule as adapter
from fusedops.autograd.decay_gate import DecayGateFunction
from tests.support.ops import Op, randn


def _normalized(x):
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def reference(q, k, v, g, beta, cu_seqlens=None, scale=None, normalize_qk=False, keeps_state=False):
    shape, starts, end = v.shape, [], math.inf
    if normalize_qk:
        q, k = _normalized(q), _normalized(k)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    tensors = [q * (q.shape[3] ** -0.5 if scale is None else scale), k, v, g.exp().to(v.dtype), beta.to(v.dtype)]
    if cu_seqlens is not None:
        tensors, starts = [x.flatten(0, 1)[None] for x in tensors], cu_seqlens.tolist()
        end = starts[-1]
    state = empty = v.new_zeros(len(tensors[0]), shape[2], q.shape[3], shape[3])
    rows = []
    for token, (query, key, value, decay, rate) in enumerate(zip(*(x.unbind(1) for x in tensors), strict=True)):
        state = (empty if token in starts else state) * decay[..., None, None]
        update = rate[..., None] * (value - (state * key[..., None]).sum(2))
        state = state + key[..., None] * update[:, :, None]
        rows.append((state * query[..., None]).sum(2) * (token < end))
    y = torch.stack(rows, 1).view(shape) if rows else v.clone()
    return (y, state.to(torch.promote_types(v.dtype, torch.float32))) if keeps_state else y


def terms(grads, q, k, v, g, beta, cu_seqlens=None, **options):
    """g's gradient is a sum of differences between the tokens' y.dy and v.dv, which cancel under a strong decay."""
    y = reference(q, k, v, g, beta, cu_seqlens, **options | {"keeps_state": False})
    return {"dg": (y * grads[0]).abs().sum(-1)}


def fused(q, k, v, g, beta, cu_seqlens=None, keeps_state=False, **options):
    if keeps_state:  # as `patch` calls it to fill a cache
        return adapter.apply(q, k, v, g, beta, None, options.get("normalize_qk", False), cu_seqlens, True)
    return fusedops.gated_delta_rule(q, k, v, g, beta, cu_seqlens=cu_seqlens, **options)


def sample(positions, width, dtype=torch.float32, device="cpu", *, v_width=None, sequences=2, heads=4, key_heads=2):
    """Keys are shorter than 1, so that the state stays bounded without `normalize_qk`."""
    tokens = sequences, positions
    k = _normalized(torch.randn(*tokens, key_heads, width)) * 0.9
    g, beta = -(torch.rand(*tokens, heads) ** 4), 2 * torch.rand(*tokens, heads)
    k, g, beta = (x.to(device, dtype).requires_grad_() for x in (k, g, beta))
    q, v = randn(k.shape, dtype, device), randn((*tokens, heads, v_width or width), dtype, device)
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta}


def sample_packed(positions, width, dtype=torch.float32, device="cpu", **sizes):
    """Three documents, of which one is empty."""
    inputs = sample(positions, width, dtype, device, **sizes)
    tokens = math.prod(inputs["q"].shape[:2])
    cut = int(torch.randint(tokens + 1, ()))
    return inputs | {"cu_seqlens": torch.tensor([0, cut, cut, tokens], dtype=torch.int32, device=device)}


def repeating(positions, width, dtype, device="cpu", **sizes):
    """With little decay, and one token for the middle three fifths, so that some chunks are split and some are not."""
    inputs = sample(positions, width, dtype, device, sequences=1, **sizes)
    inputs["g"].detach().div_(100)
    for name in ("q", "k", "v", "beta"):
        inputs[name].detach()[:, positions // 5 : -positions // 5] = inputs[name].detach()[:, :1]
    return inputs


GATED_DELTA_RULE = Op("gated_delta_rule", fused, reference, terms, sample)


def _decay(x, log_rate, bias):
    wide = torch.promote_types(x.dtype, torch.float32)
    return -log_rate.to(wide).exp() * torch.nn.functional.softplus(x.to(wide) + bias)


def _decay_terms(grads, x, log_rate, bias):
    slopes = log_rate.exp() * (x + bias).sigmoid()
    terms = {"dlog_rate": _decay(x, log_rate, bias), "dbias": slopes}
    return {name: (each * grads[0]).abs().flatten(0, -2).sum(0) for name, each in terms.items()}


def _sample_decay(rows, heads, dtype=torch.float32, device="cpu"):
    shapes = {"x": (2, rows, heads), "log_rate": (heads,), "bias": (heads,)}
    return {name: randn(shape, dtype, device) for name, shape in shapes.items()}


DECAY_GATE = Op(
    "decay_gate",
    DecayGateFunction.apply,
    _decay,
    _decay_terms,
    _sample_decay,
    ("log_rate", "bias"),
)
