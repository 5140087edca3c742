"""For each result that is a sum, the sum of its terms' magnitudes: the reduction part of the accuracy test's floor.

Each function takes the incoming gradients and then the op's own arguments, in float64, and keys its answer as `run`
keys results. A result that sums nothing has no entry.
"""

import torch

from tests.support import references


def none(grads, *inputs, **options):
    return {}


def _row_mean(values):
    return values.mean(-1, keepdim=True)


def _over_rows(values):
    return values.abs().reshape(-1, values.shape[-1]).sum(0)


def _normalise(values, eps):
    scale = torch.rsqrt(_row_mean(values.square()) + eps)
    return values * scale, scale


def _norm_gradient(dnormed, normed, scale):
    """The terms of scale * (dnormed - normed * mean(dnormed * normed))."""
    return scale * (dnormed.abs() + normed.abs() * _row_mean((dnormed * normed).abs()))


def rms_norm(grads, x, weight, eps=1e-6, *, offset=0.0, weight_in_fp32=False):
    dy = torch.zeros_like(x) if grads[0] is None else grads[0]
    normed, scale = _normalise(x, eps)
    dnormed = dy if weight is None else dy * (weight + offset)
    return {"dx": _norm_gradient(dnormed, normed, scale), "dweight": _over_rows(dy * normed)}


def add_rms_norm(grads, x, residual, weight, eps=1e-6, **options):
    terms = rms_norm(grads, x + residual, weight, eps, **options)
    dx = terms["dx"] if grads[1] is None else terms["dx"] + grads[1].abs()
    return {"dx": dx, "dresidual": dx, "dweight": terms["dweight"]}


def norm_rope(grads, q, k, q_weight, k_weight, cos, sin, *, eps=1e-6, offset=0.0, weight_in_fp32=False, **options):
    dys = tuple(torch.zeros_like(x) if dy is None else dy for x, dy in zip((q, k), grads, strict=True))
    _, dnormed = torch.autograd.functional.vjp(lambda *xs: references.rope(*xs, cos, sin, **options), (q, k), dys)
    terms = {}
    for name, x, weight, dy in zip("qk", (q, k), (q_weight, k_weight), dnormed, strict=True):
        norm = rms_norm([dy], x, weight, eps, offset=offset)
        terms |= {f"d{name}": norm["dx"], f"d{name}_weight": norm["dweight"]}
    return terms


def layer_norm(grads, x, weight, bias, eps=1e-5):
    (dy,) = grads
    gain = 1.0 if weight is None else weight.abs()
    normed, scale = _normalise(x - _row_mean(x), eps)
    return {
        "out0": _row_mean(x.abs()) * scale * gain,
        "dx": _norm_gradient(dy * gain, normed, scale) + scale * _row_mean(dy.abs() * gain),
        "dweight": _over_rows(dy * normed),
        "dbias": _over_rows(dy),
    }


def poly_norm(grads, x, weight, bias, eps=1e-6):
    (dy,) = grads
    out, dx, dweight = bias.abs().reshape(()), 0, []
    for power, coefficient in zip((3, 2, 1), weight, strict=True):
        normed, scale = _normalise(x**power, eps)
        out = out + (coefficient * normed).abs()
        dx = dx + power * x.abs() ** (power - 1) * _norm_gradient(dy * coefficient, normed, scale)
        dweight.append((dy * normed).abs().sum())
    return {"out0": out, "dx": dx, "dweight": torch.stack(dweight), "dbias": dy.abs().sum()}
