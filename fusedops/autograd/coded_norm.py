"""An RMSNorm whose result exists only as FP8 codes, for layers that would do nothing but cast it."""

from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import DIRECT
from fusedops.autograd.add_rms_norm import AddRMSNormFunction
from fusedops.autograd.function import Function, call, mark_outputs
from fusedops.autograd.residual_norm import ResidualNormFunction
from fusedops.ops import fp8, rms_norm
from fusedops.ops.dense import as_matrix


class CodedNorm:
    """Takes the result's place. It is no tensor, so that nothing can read values which were never written.

    Making the codes changes no layer's state. A reader that cannot use them after all asks for `values`.
    """

    stand_in: Tensor  # has the result's shape, dtype and place in the graph, but no values
    cast: fp8.Cast
    amax: Tensor

    def __init__(self, scales: Tensor, transposed: bool, ticket: object) -> None:
        """`ticket` is for the reader, to tell whether the codes are still those that it would make."""
        self._scales, self._transposed, self.ticket = scales, transposed, ticket
        self._values: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "size", "ndim", "device"):
            return getattr(self.stand_in, name)
        raise AttributeError(f"a norm's result is held as FP8 codes, and has no `{name}`")

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor | None, formula: Any, copy: bool = False
    ) -> Tensor:
        """Fills this in, and returns x + residual, or a view of x. `formula` is eps, offset and weight_in_fp32.

        The terms must be contiguous and a multiple of 16 wide, and x must have the dtype of the sum and of the result.
        `copy` is as for `ResidualNormFunction`.
        """
        if residual is None:
            self.stand_in, summed = call(_ResidualFunction, x, weight, self, formula, copy)[:2]
        else:
            self.stand_in, summed = call(_AddFunction, x, residual, weight, self, formula)
        self._operands = summed, weight, formula
        return summed

    def launch(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, summed: Any, formula: Any) -> Tensor:
        """Returns the stand-in."""
        x2, residual, summed = [each if each is None else as_matrix(each) for each in (x, residual, summed)]
        self.cast, self.amax = fp8.norm_forward(
            DIRECT, x2, residual, weight, summed, self._scales, *formula, transposed=self._transposed
        )
        return x.new_empty_strided(x.shape, (0,) * x.ndim)

    def values(self) -> Tensor:
        if self._values is None:
            with torch.enable_grad():  # The stand-in knows whether there is a gradient.
                self._values = call(_ValuesFunction, self.stand_in, self._operands)
        return self._values


def values_of(x: Any) -> Any:
    return x.values() if type(x) is CodedNorm else x


class _AddFunction(AddRMSNormFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Any, coded: CodedNorm, formula: Any) -> Any:  # type: ignore[override]
        summed = torch.empty_like(x)
        outputs = coded.launch(x, residual, weight, summed, formula), summed
        ctx.save_for_backward(summed, weight)
        ctx.eps, ctx.offset, ctx.dtypes = formula[0], formula[1], (x.dtype, residual.dtype)
        mark_outputs(ctx, outputs, (True, x.requires_grad or residual.requires_grad))
        return outputs


class _ResidualFunction(ResidualNormFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, coded: CodedNorm, formula: Any, copy: bool) -> Any:  # type: ignore[override]
        outputs = coded.launch(x, None, weight, None, formula), x.view_as(x)
        kept = x.clone() if copy else x
        ctx.save_for_backward(kept, weight)
        ctx.eps, ctx.offset = formula[:2]
        mark_outputs(ctx, outputs, (True, True))
        return (*outputs, kept) if copy else outputs


class _ValuesFunction(Function):
    """Runs the norm again. Its gradient is the stand-in's."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, operands: Any) -> Tensor:
        summed, weight, (eps, offset, weight_in_fp32) = operands
        return rms_norm.forward.on(DIRECT, summed, weight, eps, offset=offset, weight_in_fp32=weight_in_fp32)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None
