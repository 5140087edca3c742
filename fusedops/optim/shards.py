"""What the optimizer needs to know of DTensors. The kernels see only each rank's own shard."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.arrays.dlpack import is_dtensor_type


def is_dtensor(tensor: Tensor) -> bool:
    return is_dtensor_type(type(tensor))


def local(tensor: Any) -> Any:
    return _torch.local_tensor(tensor) if is_dtensor(tensor) else tensor


def placed_like(parameter: Any, shard: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A contiguous `shard` as this rank's part of a tensor of `shape` that is split as `parameter` is."""
    if not is_dtensor(parameter):
        return shard
    from torch.distributed.tensor import DTensor

    strides = torch.empty(shape, device="meta").stride()
    whole = DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=torch.Size(shape), stride=strides
    )
    return whole.to(shard.device)  # FSDP2 may keep shards on the CPU, away from their mesh's device.


def local_like(parameter: Any, tensor: Any, name: str) -> Tensor:
    """The part of `tensor` that belongs with this rank's part of `parameter`."""
    if is_dtensor(tensor) != is_dtensor(parameter):
        raise TypeError(f"AdamW: {name} is a {type(tensor).__name__}, but its parameter a {type(parameter).__name__}")
    if not is_dtensor(tensor):
        return tensor
    if tensor.placements != parameter.placements or tensor.device_mesh != parameter.device_mesh:
        tensor = tensor.redistribute(parameter.device_mesh, parameter.placements)
    return local(tensor)


def pieces_of_last_dimension(parameter: Any) -> int:
    if not is_dtensor(parameter):
        return 1
    cuts = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    last = (-1, parameter.ndim - 1)
    return math.prod(
        ranks * getattr(cut, "split_factor", 1) for cut, ranks in cuts if getattr(cut, "dim", None) in last
    )


def spread_of(parameter: Any) -> tuple[Any, ...]:
    """A DTensor's mesh, and for each of the mesh's dimensions whether its ranks hold different values."""
    return parameter.device_mesh, *(not placement.is_replicate() for placement in parameter.placements)


def summed(value: Tensor, spread: tuple[Any, ...]) -> Tensor:
    """Over the ranks that hold different values."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, *differ = spread
    return DTensor.from_local(value, mesh, [Partial() if each else Replicate() for each in differ]).full_tensor()


def is_unmarked_shard(parameter: Tensor) -> bool:
    """A plain tensor that is one rank's part of a weight, under FSDP1 or in a tensor-parallel layer."""
    marks = vars(parameter)
    return bool(marks) and any(map(marks.get, (*_torch.FSDP1_MARKS, "tensor_model_parallel")))
