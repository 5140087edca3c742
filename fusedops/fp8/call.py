"""One forward call and its backward: the casts and products that FP8 layers are composed of.

    forward:   x8 = call.cast_input(x, offsets, for_weight_gradient=...)
               w8 = call.cast_weights(weights, for_input_gradient=...)
               y = call.product(x8, w8, offsets, bias, x.dtype)
               ctx.save_for_backward(*x8.kept, *w8.kept); ctx.call = call
    backward:  dy8 = call.cast_gradient(dy, offsets, for_input_gradient=..., for_weight_gradient=...)
               dx = call.input_gradient(dy8, w_kept, offsets, inputs, dy.dtype)
               call.weight_gradient(dy8, x_kept, offsets, out)
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.fp8.recipe import Recipe

Weights = Tensor | Sequence[Tensor]  # [groups?, outputs, inputs] with any strides, or a list of [batch?, ...] ones
Kept = Sequence[Tensor | None]  # `Operand.kept`, as it comes back from `saved_tensors`


class Operand(NamedTuple):
    """A quantised matrix, or stack of them."""

    plain: Tensor | None  # for sums along a row
    transposed: Tensor | None  # for sums along a column
    inverse_scales: Tensor | None
    rows: int

    @property
    def kept(self) -> tuple[Tensor | None, Tensor | None]:
        """What backward needs of an input or a weight."""
        return self.transposed, self.inverse_scales


class Call:
    """Made by `Scaling.begin`. Each cast is for one use a call, inside an autograd Function. Offsets may be None."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def cast_input(
        self, x: Tensor, offsets: Tensor | None, *, gather: Tensor | None = None, for_weight_gradient: bool
    ) -> Operand:
        raise NotImplementedError

    def cast_weights(
        self, weights: Weights, *, is_first_microbatch: bool | None = None, for_input_gradient: bool
    ) -> Operand:
        raise NotImplementedError

    def cast_gradient(
        self,
        dy: Tensor,
        offsets: Tensor | None,
        *,
        gather: Tensor | None = None,
        for_input_gradient: bool,
        for_weight_gradient: bool,
    ) -> Operand:
        raise NotImplementedError

    def product(
        self, x: Operand, weight: Operand, offsets: Tensor | None, bias: Weights | None, dtype: torch.dtype
    ) -> Tensor:
        """[rows, outputs]. Rows past the last group are zeros."""
        raise NotImplementedError

    def input_gradient(
        self, dy: Operand, weight: Kept, offsets: Tensor | None, inputs: int, dtype: torch.dtype
    ) -> Tensor:
        """[rows, inputs]. Rows past the last group are zeros."""
        raise NotImplementedError

    def weight_gradient(
        self, dy: Operand, x: Kept, offsets: Tensor | None, out: Weights, *, accumulate: bool = False
    ) -> None:
        """Into `out`, shaped as the weights and dense in either of the last two dimensions; fp32 to `accumulate`."""
        raise NotImplementedError
