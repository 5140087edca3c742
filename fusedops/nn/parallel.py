"""Tensor parallelism for the linear layers: a rank's share of the weights, and the collectives around its GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.dlpack import NO_DTENSORS, is_dtensor_type
from fusedops.autograd.function import Function, call, first_order
from fusedops.fp8.parameter import Fp8Tensor

Group = Any  # a torch.distributed.ProcessGroup, which a build without that package lacks

MODES = ("column", "row")


class TensorParallel:
    """A "column" layer's ranks each make some outputs. A "row" layer's each take some inputs, and sum their results."""

    # How each weight was drawn while the rank was unknown: the generator's state, its device and the dtype.
    early_draws: tuple[tuple[Tensor, torch.device, torch.dtype], ...] = ()

    def __init__(self, layer: str, mode: str, size: int, sequence_parallel: bool) -> None:
        self.layer, self.mode, self.size, self.sequence_parallel = layer, mode, size, sequence_parallel
        self.group: Group = None
        self.rank = 0

    def join(self, group: Group) -> None:
        if (size := size_of(self.layer, group)) != self.size:
            raise ValueError(f"{self.layer}: tp_group has {size} ranks, but the weights were cut for {self.size}")
        self.group, self.rank = group, dist.get_rank(group)

    def share(self, name: str, count: int) -> int:
        if count % self.size:
            raise ValueError(f"{self.layer}: {name} is {count} but must be a multiple of tp_size, {self.size}")
        return count // self.size

    def draw(self, weight: Tensor, batch: int, deviation: float) -> Tensor:
        """This rank's part of a whole weight. Ranks with one seed would otherwise all start with the same values."""
        if self.group is None and not weight.is_meta:
            state = torch.cuda.get_rng_state(weight.device) if weight.is_cuda else torch.get_rng_state()
            self.early_draws += ((state, weight.device, weight.dtype),)
        return weight.copy_(self._parts(weight.shape, batch, deviation, weight.device, weight.dtype)[self.rank])

    def redraw(self, weights: Sequence[Any], batch: int, deviation: float) -> None:
        """Once the group is known: a weight that still holds rank 0's part of an early draw gets this rank's."""
        draws, self.early_draws = self.early_draws[-len(weights) :], ()
        for weight, (state, device, dtype) in zip(weights, draws if self.rank else (), strict=False):
            parts = self._parts(weight.shape, batch, deviation, device, dtype, torch.Generator(device).set_state(state))
            first, own = (parts[rank].to(weight.device, weight.dtype) for rank in (0, self.rank))
            if isinstance(weight, Fp8Tensor):
                first, own = (Fp8Tensor.quantize(x, gemms=batch, blockwise=weight.blockwise) for x in (first, own))
            if not weight.is_meta and torch.equal(weight, first):
                weight.detach().copy_(own)

    def _parts(
        self, shape: torch.Size, batch: int, deviation: float, device: Any, dtype: Any, generator: Any = None
    ) -> list[Tensor]:
        rows, inputs = shape
        whole = (batch, self.size, rows // batch, inputs) if self.mode == "column" else (rows, self.size, inputs)
        values = torch.empty(whole, dtype=dtype, device=device).normal_(0, deviation, generator=generator)
        return [part.reshape(shape) for part in values.unbind(1)]

    def mark(self, weights: Sequence[Any], biases: Sequence[Any], batch: int) -> None:
        """Megatron's attributes, by which its optimizers and checkpoints tell a shard from a copy, and join shards."""
        column = self.mode == "column"
        for shard in (*weights, *biases) if column else weights:
            if shard is not None:
                shard.tensor_model_parallel, shard.partition_dim = True, MODES.index(self.mode)
                shard.partition_stride = batch if column else 1  # Each GEMM's rows are cut on their own.

    def before(self, x: Tensor) -> Tensor:
        if self.group is None:
            raise RuntimeError(f"{self.layer}: tp_size is {self.size}, so call set_tensor_parallel_group first")
        if is_dtensor_type(type(x)):
            raise TypeError(f"{self.layer}: x is a DTensor; {NO_DTENSORS}")
        if self.sequence_parallel:
            shared = 1 if self.mode == "column" else self.size
            if x.ndim < 2 or x.shape[0] % shared:
                raise ValueError(
                    f"{self.layer}: x has shape {list(x.shape)}, but sequence_parallel needs a first dimension of "
                    f"tokens that {self.size} ranks share evenly"
                )
        return call(_Enter, x, self.group, self.sequence_parallel) if self.mode == "column" else x

    def biases(self, biases: Sequence[Tensor]) -> Sequence[Tensor]:
        """A row layer sums over ranks, so all but rank 0 add zeros. Each still gets the biases' whole gradient."""
        return call(_Zeros, *biases) if biases and self.rank and self.mode == "row" else biases

    def after(self, y: Tensor) -> Tensor:
        return call(_Leave, y, self.group, self.sequence_parallel) if self.mode == "row" else y

    # A process group can be neither copied nor saved.

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallel":
        twin = object.__new__(TensorParallel)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "group": None}


def size_of(layer: str, group: Group) -> int:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{layer}: tp_group must be a ProcessGroup that holds this rank, not {type(group).__name__}")
    return dist.get_world_size(group)


def _summed(part: Tensor, group: Group, scatter: bool) -> Tensor:
    if scatter:
        total = part.new_empty((part.shape[0] // dist.get_world_size(group), *part.shape[1:]))
        dist.reduce_scatter_tensor(total, part.contiguous(), group=group)
    else:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
    return _filled(total)


def _whole(tokens: Tensor, group: Group, gather: bool) -> Tensor:
    if not gather:
        return tokens.view_as(tokens)
    whole = tokens.new_empty((tokens.shape[0] * dist.get_world_size(group), *tokens.shape[1:]))
    dist.all_gather_into_tensor(whole, tokens.contiguous(), group=group)
    return _filled(whole)


def _filled(result: Tensor) -> Tensor:
    """Dynamo in torch 2.11 silently drops the gradient of a Function's result that a collective wrote to."""
    return result.clone() if is_dynamo_compiling() else result


class _Enter(Function):
    """Every rank uses all of x, so x's gradient is a sum over them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.sequence_parallel = group, sequence_parallel
        return _whole(x, group, sequence_parallel)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> Any:
        return first_order(ctx, (_summed(dx.detach(), ctx.group, ctx.sequence_parallel),), (dx,))


class _Leave(Function):
    """The transpose of `_Enter`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
        ctx.group, ctx.sequence_parallel = group, sequence_parallel
        return _summed(y, group, sequence_parallel)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return first_order(ctx, (_whole(dy.detach(), ctx.group, ctx.sequence_parallel),), (dy,))


class _Zeros(Function):
    @staticmethod
    def forward(ctx: Any, *biases: Tensor) -> tuple[Tensor, ...]:
        return biases[0].new_zeros((len(biases), *biases[0].shape)).unbind()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients
