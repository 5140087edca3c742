"""The gated delta rule at Qwen3.5's sizes. "eager" is a loop over chunks in fp32, as transformers runs it."""

import torch
import torch.nn.functional as F

import fusedops
from benchmarks.building import leaf
from benchmarks.case import Case, Op
from benchmarks.targets import Time

_CHUNK = 64


def _inputs(device, tokens, key_heads, heads, width, alike=False):
    q, k, v = (leaf(device, 1, tokens, count, width) for count in (key_heads, key_heads, heads))
    if alike:
        k.detach().add_(3 * k.detach()[:, :1])
    g, beta = -0.1 * torch.rand(1, tokens, heads, device=device), torch.rand(1, tokens, heads, device=device)
    return [q, k, v, g.requires_grad_(), beta.to(v.dtype).requires_grad_()]


def _in_chunks(x):
    """[chunks, sequences, heads, tokens, channels]."""
    return F.pad(x.float(), (0, 0, 0, 0, 0, -x.shape[1] % _CHUNK)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)


def _eager(q, k, values, g, beta):
    q, k = (F.normalize(x.float(), dim=-1).repeat_interleave(values.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k, v, g, beta = map(_in_chunks, (q * q.shape[3] ** -0.5, k, values, g[..., None], beta[..., None]))
    sums = g.cumsum(-2)
    decays, from_start, to_end = (sums - sums.mT).tril().exp().tril(), sums.exp(), (sums[..., -1:, :] - sums).exp()
    system, given = (beta * decays * (k @ k.mT)).tril(-1), beta * torch.cat([v, from_start * k], -1)
    solved = torch.linalg.solve_triangular(system, given, upper=False, unitriangular=True)
    parts = *solved.split([v.shape[-1], k.shape[-1]], -1), from_start * q, decays * (q @ k.mT), to_end * k, from_start
    state, rows = v.new_zeros(*v.shape[1:3], k.shape[-1], v.shape[-1]), []
    for written, erased, queries, weights, keys, decay in zip(*parts, strict=True):
        update = written - erased @ state
        rows.append(queries @ state + weights @ update)
        state = decay[..., -1:, :] * state + keys.mT @ update
    return torch.cat(rows, 2).transpose(1, 2)[:, : values.shape[1]].to(values.dtype)


_OP = Op(
    inputs=_inputs,
    ours=lambda *inputs: fusedops.gated_delta_rule(*inputs, normalize_qk=True),
    eager=_eager,
    traffic=lambda q, k, v, g, beta: 3 * (q.nbytes + k.nbytes + g.nbytes + beta.nbytes) + 5 * v.nbytes,
    shares_inputs=True,
    cpu_sizes={"key_heads": 1, "heads": 2, "width": 32},
)
_SIZES = {"key_heads": 16, "heads": 32, "width": 128}

CASES = [
    Case("gated_delta_rule 8192", _OP, 8192, _SIZES, (Time(1.05),), without=("compile",)),
    Case("gated_delta_rule 32768", _OP, 32768, _SIZES, (Time(3.4),), without=("compile",)),
    Case("gated_delta_rule alike keys", _OP, 8192, _SIZES | {"alike": True}, without=("compile",)),
]
