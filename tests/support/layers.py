"""The linear layers as the tests see them, and their reference: a loop of `F.linear`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from fusedops import nn
from tests.support.accuracy import assert_accurate, run

SPLITS = (131, 0, 1, 140, 28, 0)

each_kind = pytest.mark.parametrize("kind", ["linear", "grouped", "batched"])


def build(kind, inputs=64, outputs=72, dtype=torch.bfloat16, device="cpu", gemms=6, **options):
    """With random biases, and with main_grads of ones if it is to use them."""
    options |= {"params_dtype": dtype, "device": device}
    if kind == "linear":
        layer = nn.Linear(inputs, outputs, **options)
    elif kind == "grouped":
        layer = nn.GroupedLinear(gemms, inputs, outputs, **options)
    else:
        layer = nn.BatchedLinear(gemms, inputs, outputs, batch_count=2, **options)
    for bias in named(layer, "bias").values():
        bias.detach().normal_()
    for weight in named(layer, "weight").values() if layer.fuse_wgrad_accumulation else ():
        weight.main_grad = torch.ones(weight.shape, device=device)
    return layer


def named(layer, prefix):
    return {name: each for name, each in layer.named_parameters() if name.startswith(prefix)}


def sample(layer, *leading, dtype=None):
    """(x, dy), by default with rows for SPLITS."""
    weight = next(layer.parameters())
    leading, like = leading or (sum(SPLITS),), {"dtype": dtype or weight.dtype, "device": weight.device}
    return torch.randn(*leading, layer.in_features, **like).requires_grad_(), torch.randn(
        *leading, layer.out_features, **like
    )


def forward(layer, x, splits=SPLITS, **options):
    return (
        layer(x, **options)
        if isinstance(getattr(layer, "_orig_mod", layer), nn.Linear)
        else layer(x, splits, **options)
    )


def step(layer, x, dy, splits=SPLITS, context=contextlib.nullcontext, **options):
    """The output and every gradient that is not None, named as `run` names them."""
    layer.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    with context():
        y = forward(layer, x, splits, **options)
    y.backward(dy)
    leaves = {"x": x} | dict(getattr(layer, "_orig_mod", layer).named_parameters())
    return {"out0": y.detach()} | {f"d{name}": each.grad for name, each in leaves.items() if each.grad is not None}


def reference(layer, x, dy, splits=SPLITS, convert=lambda tensor: tensor, context=contextlib.nullcontext):
    """`step`, in torch, of what `convert` makes of each tensor."""
    count, given = len(named(layer, "weight")), {"x": x} | named(layer, "weight") | named(layer, "bias")

    def loop(x, *parameters):
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        parts = [rows] if isinstance(layer, nn.Linear) else rows.split(list(splits))
        blocks = [block for each in parameters for block in each.chunk(len(parts) // count)]
        weights, biases = blocks[: len(parts)], blocks[len(parts) :] or [None] * len(parts)
        y = torch.cat([F.linear(*operands) for operands in zip(parts, weights, biases, strict=True)])
        return y.view(*x.shape[:-1], y.shape[1])

    inputs = {name: convert(each.detach()).requires_grad_(each.requires_grad) for name, each in given.items()}
    return run(loop, inputs, [convert(dy)], context=context)


def exact_and_terms(*arguments):
    return (reference(*arguments, convert) for convert in (torch.Tensor.double, lambda tensor: tensor.double().abs()))


def check(layer, x, dy, splits=SPLITS, context=contextlib.nullcontext):
    ours = step(layer, x, dy, splits, context)
    eager = reference(layer, x, dy, splits, context=context)
    exact, terms = exact_and_terms(layer, x, dy, splits)
    assert ours.keys() == eager.keys()
    for name in ours:
        assert_accurate(ours[name], eager[name], exact[name], terms[name], name=name)
    return ours


def assert_main_grads(layer, x, dy, start, times):
    eager = reference(layer, x, dy, SPLITS, torch.Tensor.float)
    exact, terms = exact_and_terms(layer, x, dy, SPLITS)
    for name, weight in named(layer, "weight").items():
        if weight.requires_grad:
            assert_accurate(weight.main_grad, *(start + times * each[f"d{name}"] for each in (eager, exact, terms)))
