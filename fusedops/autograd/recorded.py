"""Keeps a graph that `torch.export` or `make_fx` recorded from dropping a gradient.

Such a graph holds a Function's forward kernels but not its backward, so the results would pass for constants.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedops import _torch

_library = torch.library.Library("fusedops", "FRAGMENT")
_library.define("recorded_result(Tensor result, Tensor[] inputs) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_op = torch.ops.fusedops.recorded_result.default


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.has_backward = isinstance(result.grad_fn, BackwardCFunction)  # as it has while it is being recorded
        with _torch.below_autograd():
            return _op(result, list(inputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.has_backward:
            raise RuntimeError(
                "a graph from torch.export or make_fx holds only the forward kernels of fusedops, so it cannot be "
                "differentiated: train the module itself, or use torch.compile"
            )
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


_library.impl("recorded_result", lambda result, inputs: result.clone(), "CompositeExplicitAutograd")
_library.impl("recorded_result", lambda result, inputs: _Result.apply(result, *inputs), "Autograd")
torch.library.register_fake(_op, lambda result, inputs: torch.empty_like(result), lib=_library)


@torch.compiler.assume_constant_result  # Traced, it can be true under torch.compile too.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def guarded(outputs: Any, arguments: Sequence[Any]) -> Any:
    """A Function's outputs, tied to its inputs by an op that the graph keeps and whose backward raises there."""
    if isinstance(outputs, tuple):
        return tuple([guarded(each, arguments) for each in outputs])
    inputs = [each for each in arguments if isinstance(each, Tensor)]
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        return outputs
    is_constant = not outputs.requires_grad and torch.is_grad_enabled() and any([x.requires_grad for x in inputs])
    return outputs if is_constant else _op(outputs, inputs)
