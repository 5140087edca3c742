"""Naming an activation from what it computes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fusedops.functional.elementwise import gated_activation
from fusedops.hf.core import probe
from fusedops.hf.core.inputs import DTYPES
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.ops.gated_activation import ACTIVATIONS

OPERATIONS = probe.ARITHMETIC | probe.POWERS | {"silu", "gelu", "relu", "sigmoid", "tanh", "erf"}


def restricted(function: Callable[[Tensor], Tensor], mode: probe.OnlyOperations, x: Tensor) -> Tensor:
    x = x.clone()  # it may work in place
    with mode:
        return function(x)


def name_function(function: Callable[[Tensor], Tensor]) -> str:
    """Which of `ACTIVATIONS` gives `function`'s values, gradient and 16-bit roundings."""
    stock = functools.partial(restricted, function, probe.OnlyOperations(OPERATIONS | probe.CASTS))
    x = probe.noise((6, 512), 0) * torch.tensor([0.1, 1, 2, 4, 10, 40], dtype=torch.float32)[:, None]
    expected = probe.with_gradients(stock, x)
    for name in ACTIVATIONS:
        ours = functools.partial(gated_activation, up=None, activation=name)
        if probe.close(probe.with_gradients(ours, x), expected):
            if all(probe.rounds_alike(ours(x.to(dtype)), stock(x.to(dtype))) for dtype in DTYPES):
                return name
            raise UnrecognisedError(f"it is {name}, but rounds differently in 16 bits")
    raise UnrecognisedError(f"it is none of {', '.join(ACTIVATIONS)}")


def name_module(module: nn.Module) -> tuple[str, set[str]]:
    """The activation that `module` computes, and the settings on which that depends."""
    read: set[str] = set()
    return probe.in_both_modes(lambda training: name_function(probe.stock_forward(module, {}, read, training))), read
