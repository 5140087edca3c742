"""A parameter's state: making it, and taking it from a checkpoint. csrc/ops/adamw_math.h describes the bits.

    step                 fp32 [], on the parameter's device
    remainder            uint8 [*shape, 2], for a bf16 parameter
    exp_avg, exp_avg_sq  fp32 [*shape], or in their place:
    codes, scales        uint8 [*shape, 2], and fp32 [*shape[:-1], blocks in a row, 2]. Where rows are not whole
                         blocks, blocks run on over their ends, and the scales are [blocks, 2].

Each but `step` is split as its parameter is, so a checkpoint can be loaded on another number of ranks.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.optim import shards

VERSION = 1
PLAIN, CODED = ("exp_avg", "exp_avg_sq"), ("codes", "scales")
ARRAYS = ("remainder", *PLAIN, *CODED, "step")  # in the kernel's order
DTYPES = (torch.float32, torch.bfloat16)
# Norms' weights and biases take next to no memory, and sharding would cut their blocks.
LONGEST_PLAIN_VECTOR = 16384

State = dict[str, Any]


def fresh(parameter: Tensor, bits: int) -> State:
    if is_capturing(shards.local(parameter)):
        raise RuntimeError("AdamW: take a step before capturing, or every replay would start from new state")
    state = {name: _zeros(parameter, name) for name in _names(parameter, bits)}
    return {"step": torch.zeros((), dtype=torch.float32, device=shards.local(parameter).device), **state}


def loaded(parameter: Tensor, bits: int, saved: State, current: State) -> State:
    """In the form that `parameter` and `bits` call for. It shares memory with `current` at most."""
    moments = CODED if "codes" in saved else PLAIN
    if missing := [name for name in ("step", *moments) if name not in saved]:
        raise ValueError(f"AdamW: the state has no {missing[0]}, so it is not AdamW's. It has {sorted(saved)}")
    device, names = shards.local(parameter).device, _names(parameter, bits)
    if moments == CODED and not _has_whole_blocks(parameter):
        raise ValueError(f"AdamW: sharding cuts the blocks of the saved codes, for the shape {list(parameter.shape)}")

    def taken(name: str) -> Tensor:
        shape, dtype = _layout(parameter.shape, name)
        value = saved[name]
        if value.shape != shape or (value.dtype != dtype and name not in PLAIN):
            raise ValueError(
                f"AdamW: the state's {name} is {value.dtype} {list(value.shape)}, but a parameter of shape "
                f"{list(parameter.shape)} needs {dtype} {list(shape)}"
            )
        shard = shards.local_like(parameter, value, f"the state's {name}")
        if value is current.get(name) and shard.device == device:
            return saved[name]
        return shards.placed_like(parameter, torch.empty(shard.shape, dtype=dtype, device=device).copy_(shard), shape)

    sources = [taken(name) for name in moments]
    state = dict(zip(moments, sources, strict=True))
    if moments[0] not in names:
        kernel, wanted = ("adamw_expand", PLAIN) if moments == CODED else ("adamw_compress", CODED)
        state = {name: _zeros(parameter, name) for name in wanted}
        arrays = tuple(map(shards.local, (*sources, *state.values())))
        backend_of(arrays[0]).launch_each(kernel, [arrays])
    if "remainder" in names:
        state["remainder"] = taken("remainder") if "remainder" in saved else _zeros(parameter, "remainder")
    step = torch.as_tensor(shards.local(saved["step"])).to(device, torch.float32, copy=True)
    return {"step": step.reshape(()), **state}


def _names(parameter: Tensor, bits: int) -> tuple[str, ...]:
    is_short_vector = parameter.ndim < 2 and parameter.numel() <= LONGEST_PLAIN_VECTOR
    moments = CODED if bits == 8 and not is_short_vector and _has_whole_blocks(parameter) else PLAIN
    return (*moments, "remainder") if parameter.dtype == torch.bfloat16 else moments


def _has_whole_blocks(parameter: Tensor) -> bool:
    """Whether each block lies on one rank."""
    if not shards.is_dtensor(parameter):
        return True
    return (
        parameter.ndim > 0 and parameter.shape[-1] % (_C.ADAMW_BLOCK * shards.pieces_of_last_dimension(parameter)) == 0
    )


def _layout(shape: torch.Size, name: str) -> tuple[tuple[int, ...], torch.dtype]:
    if name in PLAIN:
        return tuple(shape), torch.float32
    if name != "scales":
        return (*shape, 2), torch.uint8
    if shape and shape[-1] % _C.ADAMW_BLOCK == 0:
        return (*shape[:-1], shape[-1] // _C.ADAMW_BLOCK, 2), torch.float32
    return (-(-shape.numel() // _C.ADAMW_BLOCK), 2), torch.float32


def _zeros(parameter: Tensor, name: str) -> Tensor:
    shard = shards.local(parameter)
    shape, dtype = _layout(shard.shape, name)
    zeros = torch.zeros(shape, dtype=dtype, device=shard.device)
    return shards.placed_like(parameter, zeros, _layout(parameter.shape, name)[0])
