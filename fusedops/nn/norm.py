"""Norms over the last dimension."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.autograd.function import fp32_under_cuda_autocast, snapshot
from fusedops.functional.elementwise import layer_norm, poly_norm, rms_norm


def _as_autocast_saves(x: Tensor, weight: Any, bias: Any) -> Any:
    """Under CUDA's autocast an eager norm saves fp32 casts, so the caller may write to the 16-bit originals."""
    tensors = x, weight, bias
    if fp32_under_cuda_autocast(x) is None:
        return tensors
    return [each if getattr(each, "dtype", None) == torch.float32 else snapshot(each, *tensors) for each in tensors]


class RMSNorm(nn.Module):
    """As LlamaRMSNorm; with `offset=1.0, weight_in_fp32=True`, as GemmaRMSNorm."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        *,
        offset: float = 0.0,
        weight_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.eps, self.offset, self.weight_in_fp32 = eps, offset, weight_in_fp32
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1.0 - self.offset)

    def forward(self, hidden_states: Tensor) -> Tensor:
        # Those modules save x only if it is fp32 and needs a gradient, and their weight only if they use it as it is.
        x, weight = hidden_states, self.weight
        if x.dtype != torch.float32 or not x.requires_grad:
            x = snapshot(x, weight)
        if self.offset or self.weight_in_fp32 or not hidden_states.requires_grad:
            weight = snapshot(weight, x)
        return rms_norm(x, weight, self.eps, offset=self.offset, weight_in_fp32=self.weight_in_fp32)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.eps}, offset={self.offset}, weight_in_fp32={self.weight_in_fp32}"


class LayerNorm(nn.LayerNorm):
    """torch's LayerNorm, over one dimension. Being its subclass keeps trainers from decaying its weights."""

    def __init__(
        self,
        hidden_size: int | tuple[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape: Any = hidden_size
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        if len(self.normalized_shape) != 1:
            raise ValueError(f"LayerNorm: hidden_size is {hidden_size} but must be one dimension")

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None and input.shape[-1:] != self.normalized_shape:
            raise ValueError(
                f"LayerNorm: x has shape {list(input.shape)} but must have {self.normalized_shape[0]} columns"
            )
        x, weight, bias = _as_autocast_saves(input, self.weight, self.bias)
        return layer_norm(x, weight, bias, self.eps)


class PolyNorm(nn.Module):
    """The PolyNorm activation, with three learned weights and a bias."""

    def __init__(self, eps: float = 1e-6, *, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty((), device=device, dtype=dtype))
        self.eps = eps
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.ones_(self.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight, bias = _as_autocast_saves(hidden_states, self.weight, self.bias)
        return poly_norm(x, weight, bias, self.eps)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
