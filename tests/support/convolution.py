"""The causal convolution as transformers' eager code computes it, one document at a time."""

import itertools

import torch
import torch.nn.functional as F

import fusedops
from tests.support.ops import Op, randn


def _convolve(x, weight, bias):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve in TF32.
        return F.conv1d(F.pad(x.mT, (weight.shape[1], 0)), weight[:, None], bias, groups=len(weight)).mT[:, 1:]


def reference(x, weight, bias=None, cu_seqlens=None, activation=None):
    if cu_seqlens is None:
        y = _convolve(x, weight, bias)
    else:
        row, boundaries = x.flatten(0, 1)[None], cu_seqlens.tolist()
        parts = [_convolve(row[:, a:b], weight, bias) for a, b in itertools.pairwise(boundaries) if a < b]
        y = F.pad(torch.cat(parts, 1), (0, 0, 0, row.shape[1] - boundaries[-1])).reshape(x.shape)
    return F.silu(y) if activation else y


def terms(grads, x, weight, bias=None, cu_seqlens=None, activation=None):
    """Those of the plain convolution, since SiLU's slope is at most about 1."""
    given = {"dx": x, "dweight": weight, "dbias": bias}
    leaves = {name: each.detach().abs().requires_grad_() for name, each in given.items() if each is not None}
    with torch.enable_grad():
        y = reference(*leaves.values(), cu_seqlens=cu_seqlens)
        gradients = torch.autograd.grad(y, list(leaves.values()), grads[0].abs())
    return {"out0": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def fused(x, weight, bias=None, cu_seqlens=None, activation=None):
    return fusedops.causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=cu_seqlens)


def sample(positions, width, dtype=torch.float32, device="cpu", *, sequences=2, taps=4):
    shapes = {"x": (sequences, positions, width), "weight": (width, taps), "bias": (width,)}
    return {name: randn(shape, dtype, device) for name, shape in shapes.items()}


def sample_packed(positions, width, dtype=torch.float32, device="cpu", **sizes):
    """Three documents, of which one is empty."""
    inputs = sample(positions, width, dtype, device, **sizes)
    tokens = len(inputs["x"]) * positions
    cut = int(torch.randint(tokens + 1, ()))
    return inputs | {"cu_seqlens": torch.tensor([0, cut, cut, tokens], dtype=torch.int32, device=device)}


CONVOLUTION = Op("causal_conv1d", fused, reference, terms, sample, ("weight", "bias"))
