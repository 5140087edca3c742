"""Every op in eager PyTorch, rounding where Hugging Face's modules round.

The signatures are those of the fusedops functions. Given float64 tensors nothing is narrowed, so one function serves as
the exact result, as the eager yardstick of the accuracy test, and as the benchmarks' eager and compiled contenders.
"""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def widen(x):
    """To fp32, unless it is wider already."""
    return x if x is None or x.dtype == torch.float64 else x.float()


def clamp(x, low, high):
    """A value on a bound keeps its gradient, as in torch 2.11. In torch 2.16 it loses it."""
    kept = x.detach().clamp(low, high)
    return torch.where(kept == x, x, kept)


def gated_activation(gate, up, activation):
    activated = ACTIVATIONS[activation](gate)
    return activated if up is None else activated * up


def packed_gated_activation(gate_up, activation="silu"):
    return gated_activation(*gate_up.chunk(2, dim=-1), activation)


def swiglu(gate, up):
    return gated_activation(gate, up, "silu")


def gated_hidden(pre, activation="silu", layout="halves", limit=math.inf, up_offset=0.0):
    """What an expert makes of its pre-activations."""
    if layout == "ungated":
        return gated_activation(pre, None, activation)
    gate, up = pre.chunk(2, dim=-1) if layout == "halves" else (pre[..., ::2], pre[..., 1::2])
    gate, up = clamp(gate, None, limit), clamp(up, -limit, limit)
    return gated_activation(gate, up + up_offset, activation)


def gated_mlp(x, gate_weight, up_weight, down_weight, *, activation="silu"):
    return F.linear(gated_activation(F.linear(x, gate_weight), F.linear(x, up_weight), activation), down_weight)


def packed_gated_mlp(x, gate_up_weight, down_weight, *, activation="silu"):
    return F.linear(packed_gated_activation(F.linear(x, gate_up_weight), activation), down_weight)


def grouped_linear(x, weight, offsets, bias=None):
    ends = offsets.tolist()
    *groups, rest = x.tensor_split(ends)
    biases = [None] * len(ends) if bias is None else bias
    y = torch.cat([F.linear(*operands) for operands in zip(groups, weight, biases, strict=True)])
    return F.pad(y, (0, 0, 0, len(rest))) if len(rest) else y


def gathered(rows, index):
    """rows[index], with zeros for an index outside them. With no index, all the rows."""
    if index is None:
        return rows
    inside = (index >= 0) & (index < len(rows))
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[torch.where(inside, index, len(rows)).long()]


def rope_tables(positions, width, dtype, *, interleaved=False):
    """cos and sin, [*positions.shape, width], for a base of 10000."""
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    angles = positions[..., None] * 10000.0**-exponents
    angles = angles.repeat_interleave(2, dim=-1) if interleaved else torch.cat((angles, angles), dim=-1)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _quarter_turn(x, interleaved):
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rope(q, k, cos, sin, *, unsqueeze_dim=1, interleaved=False, compute_in_fp32=False):
    head_dim = q.shape[-1]
    rotary = min(cos.shape[-1], head_dim - head_dim % 2)
    if cos.shape[-1] > head_dim and not interleaved:  # An odd head: column i serves both channels of pair i.
        cos, sin = (t[..., : rotary // 2].tile(2) for t in (cos, sin))
    cos, sin = ((t if t.ndim == 3 else t[None])[..., :rotary].unsqueeze(unsqueeze_dim) for t in (cos, sin))

    def rotate(x):
        part = x if rotary == head_dim else x[..., :rotary]
        if compute_in_fp32:
            part = widen(part)
        out = part * cos + _quarter_turn(part, interleaved) * sin
        if compute_in_fp32:
            out = out.to(x.dtype)
        return out if rotary == head_dim else torch.cat((out, x[..., rotary:].to(out.dtype)), dim=-1)

    return rotate(q), rotate(k)


def rms_norm(x, weight, eps=1e-6, *, offset=0.0, weight_in_fp32=False):
    wide = widen(x)
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if weight_in_fp32:
        return (normed * (widen(weight) + offset)).to(x.dtype)
    return (weight + offset if offset else weight) * normed.to(x.dtype)


def add_rms_norm(x, residual, weight, eps=1e-6, **options):
    summed = x + residual
    return rms_norm(summed, weight, eps, **options), summed


def norm_rope(q, k, q_weight, k_weight, cos, sin, *, eps=1e-6, offset=0.0, weight_in_fp32=False, **options):
    norm = {"eps": eps, "offset": offset, "weight_in_fp32": weight_in_fp32}
    return rope(rms_norm(q, q_weight, **norm), rms_norm(k, k_weight, **norm), cos, sin, **options)


def layer_norm(x, weight, bias, eps=1e-5):
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # Not every PyTorch kernel takes a bias alone.
    uniform = all(p is None or p.dtype == x.dtype for p in (weight, bias))
    if uniform or (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return F.layer_norm(widen(x), x.shape[-1:], widen(weight), widen(bias), eps).to(x.dtype)


def poly_norm(x, weight, bias, eps=1e-6):
    def normed(u):
        return u / torch.sqrt(u.pow(2).mean(-1, keepdim=True) + eps)

    return weight[0] * normed(x**3) + weight[1] * normed(x**2) + weight[2] * normed(x) + bias.reshape(())
