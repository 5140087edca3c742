"""A linear layer of DTensors that column or row parallelism has placed, as a GEMM of each rank's shards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _results(x: DTensor, weight: DTensor) -> list[tuple[Placement, Placement] | None]:
    """For each dimension of the mesh: the placements of y and of x's gradient, or None if x would have to move."""
    whole, features = Replicate(), Shard(x.ndim - 1)
    known: dict[tuple[Placement, Placement], tuple[Placement, Placement]] = {
        (whole, whole): (whole, whole),
        (whole, Shard(0)): (features, Partial()),
        (features, Shard(1)): (Partial(), features),
    }
    return [known.get(pair) for pair in zip(x.placements, weight.placements, strict=True)]


def is_local_gemm(x: Any, weight: DTensor, biases: Sequence[Any]) -> bool:
    mesh = weight.device_mesh
    if not all(isinstance(each, DTensor) and each.device_mesh == mesh for each in (x, *biases)):
        return False
    if x.shape[-1:] != weight.shape[1:]:
        return False
    of_bias = tuple(each if each == Shard(0) else Replicate() for each in weight.placements)
    return all(_results(x, weight)) and all(bias.placements == of_bias for bias in biases)


def local_gemm(
    multiply: Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor],
    x: DTensor,
    weight: DTensor,
    biases: Sequence[DTensor],
) -> Tensor:
    """`multiply(x, weight, biases)`, where `is_local_gemm`."""
    of_y, of_dx = zip(*filter(None, _results(x, weight)), strict=True)
    summed = Partial() in of_y  # Then each rank's GEMM would add the bias again.
    local = multiply(
        x.to_local(grad_placements=of_dx), weight.to_local(), [] if summed else [bias.to_local() for bias in biases]
    )
    layout = torch.empty((*x.shape[:-1], weight.shape[0]), device="meta")
    y = DTensor.from_local(local, x.device_mesh, of_y, shape=layout.shape, stride=layout.stride())
    return y + biases[0].to(y.dtype) if summed and biases else y
