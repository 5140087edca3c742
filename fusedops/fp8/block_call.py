"""MXFP8: operands are rounded to its values, in blocks along each GEMM's K, and multiplied in the call's dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import backend_of
from fusedops.fp8.call import Call, Kept, Operand, Weights
from fusedops.fp8.delayed import format_of
from fusedops.ops import fp8, gemm


class BlockCall(Call):
    def _cast_rows(
        self, role: int, matrix: Tensor, offsets: Tensor | None, gather: Tensor | None, plain: bool, transposed: bool
    ) -> Operand:
        backend, format = backend_of(matrix), format_of(self.recipe.fp8_format, role)
        matrix = backend.dense_rows(matrix)
        rounded = fp8.round_blocks(
            backend, matrix, offsets, self.dtype, format, gather=gather, along_rows=plain, along_columns=transposed
        )
        return Operand(*rounded, None, (matrix if gather is None else gather).shape[0])

    def _cast_weights(self, weights: Sequence[Tensor], plain: bool, transposed: bool, cached: bool) -> Operand:
        values = self._values_of(weights)
        rounded = fp8.round_weight_blocks(
            backend_of(values[0]), values, self.dtype, along_rows=plain, along_columns=transposed
        )
        return Operand(*rounded, None, values[0].shape[-2])

    def gemm(self, x: Operand, weight: Operand, offsets: Tensor | None, bias: Weights | None) -> Tensor:
        return _multiply(x, weight.plain, offsets, bias, self.dtype)

    def input_gradient(self, dy: Operand, weight: Kept, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _multiply(dy, weight[0].mT, offsets, None, dtype)

    def weight_gradient(
        self, dy: Operand, x: Kept, offsets: Tensor | None, out: Weights, *, accumulate: bool = False
    ) -> None:
        gemm.weight_gradient(backend_of(x[0]), dy.transposed, x[0], offsets, out, accumulate=accumulate)


def _multiply(x: Operand, weight: Any, offsets: Tensor | None, bias: Weights | None, dtype: torch.dtype) -> Tensor:
    y = gemm.grouped(backend_of(weight), x.plain, weight, offsets, bias, zero_rest=True)
    # Dynamo gives zero gradients to a Function whose result comes from a cast that does nothing.
    return y if y.dtype == dtype else y.to(dtype)
