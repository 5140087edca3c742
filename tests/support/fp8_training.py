"""A small model of FP8 layers, and everything that a few steps of it produce."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from fusedops import fp8, nn

WIDTH, SPLITS = 64, [70, 0, 130, 9]
REENTRANT, NOT_REENTRANT = (partial(checkpoint, use_reentrant=flag) for flag in (True, False))


class Model(torch.nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, device=device)
        self.second = nn.BatchedLinear(len(SPLITS), WIDTH, WIDTH, device=device)

    def forward(self, x, first=None):
        return self.second(self.first(x, first).tanh(), SPLITS, first).sin()


def batch(seed, device):
    """Magnitudes differ from batch to batch, so that a scale from the wrong call shows."""
    values = torch.randn(sum(SPLITS), WIDTH, generator=torch.Generator().manual_seed(seed))
    return (values * (1 + seed * 7 % 5)).to(device).requires_grad_()


def call_directly(function, *arguments):
    return function(*arguments)


def one_call(model, x, wrap):
    return wrap(model, x)


def train(model, recipe, steps, wrap=call_directly, forward=one_call):
    """`forward(model, x, wrap)` runs under FP8, and backward outside it."""
    results, device = {}, model.first.weight.device
    for step in steps:
        x = batch(step, device)
        with fp8.fp8_autocast(fp8_recipe=recipe):
            y = forward(model, x, wrap)
        y.backward(batch(step + 101, device).detach())
        results |= {f"y{step}": y.detach(), f"dx{step}": x.grad}
        for name, parameter in model.named_parameters():
            results[f"d{name}{step}"], parameter.grad = parameter.grad, None
            parameter.data.sub_(results[f"d{name}{step}"], alpha=1e-4)
    return results | {name: value.clone() for name, value in model.state_dict().items()}
