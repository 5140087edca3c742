"""A weight that holds one byte a value."""

from typing import Any

import torch
from torch import Tensor


class Fp8Tensor(Tensor):
    """A [rows, inputs] weight of `dtype`, held as E4M3 `codes` (uint8, contiguous) and `inverse_scales`.

    The rows are those of `gemms` matrices, one after another, and the scales are fp32 [gemms]. If `blockwise`, they are
    MXFP8's exponents instead: uint8 [rows, ceil(inputs / 32)]. Gradients are ordinary tensors.
    """

    codes: Tensor
    inverse_scales: Tensor

    @staticmethod
    def __new__(cls, codes: Tensor, inverse_scales: Tensor, dtype: torch.dtype) -> "Fp8Tensor":
        self = Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)
        self.codes, self.inverse_scales = codes, inverse_scales
        return self

    @staticmethod
    def quantize(values: Tensor, *, gemms: int = 1, blockwise: bool = False) -> "Fp8Tensor":
        """The nearest FP8 values. A layer's parameter is `Parameter(Fp8Tensor.quantize(initial, ...))`."""
        codes = values.new_empty(values.shape, dtype=torch.uint8)
        blocks = (values.shape[0], (values.shape[1] + 31) // 32)
        scales = codes.new_empty(blocks) if blockwise else codes.new_empty(gemms, dtype=torch.float32)
        with torch.no_grad():
            return Fp8Tensor(codes, scales, values.dtype).copy_(values)

    @property
    def blockwise(self) -> bool:
        return self.inverse_scales.ndim == 2

    def dequantize(self) -> Tensor:
        """The values as an ordinary tensor of `dtype`. Differentiable: the gradient passes straight through."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError
