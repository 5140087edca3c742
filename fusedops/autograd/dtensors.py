"""The elementwise ops, norms and RoPE on DTensors: each rank runs the op's own Function on its shard.

Loaded at the first DTensor. A dimension that the op works along is gathered first, and a pending sum is made first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Placements = tuple[Placement, ...]


def apply(call: Callable[..., Any], rule: Any, arguments: Sequence[Any]) -> Any:
    """`call` applies a Function to plain tensors, and `rule` is that Function's `Sharding`."""
    names = (*rule.activations, *rule.parameters, *rule.tables)
    tensors, options = arguments[: len(names)], arguments[len(names) :]
    mesh = _common_mesh(rule, names, tensors)
    return (_rotate if rule.tables else _map_rows)(call, rule, mesh, tensors, options)


def _common_mesh(rule: Any, names: Sequence[str], tensors: Sequence[Any]) -> DeviceMesh:
    named = list(zip(names, tensors, strict=False))
    sharded = [(name, tensor) for name, tensor in named if isinstance(tensor, DTensor)]
    first, mesh = sharded[0][0], sharded[0][1].device_mesh
    for name, tensor in named:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(f"{rule.op}: {name} is on {tensor.device_mesh} but {first} is on {mesh}")
        elif not isinstance(tensor, Tensor):
            # The kernels know which others may be left out.
            if tensor is not None or name == names[0] or (rule.tables and name not in rule.parameters):
                raise TypeError(f"{rule.op}: {name} must be a DTensor, as {first} is, not {type(tensor).__name__}")
        elif name not in rule.tables:
            raise TypeError(
                f"{rule.op}: {first} is a DTensor but {name} is a plain tensor, which may be a shard or the whole; "
                "say which with DTensor.from_local"
            )
    return mesh


def _map_rows(
    call: Callable[..., Any], rule: Any, mesh: DeviceMesh, tensors: Sequence[Any], options: Sequence[Any]
) -> Any:
    count, x = len(rule.activations), tensors[0]
    activations = [each for each in tensors[:count] if each is not None]
    # The shards of unequal shapes can be equal on some ranks, which would then go on without the others.
    if activations[-1].shape != x.shape:
        first, second = rule.activations
        raise ValueError(f"{rule.op}: {second} has shape {list(tensors[1].shape)} but {first} has {list(x.shape)}")
    packed = rule.activations == ("gate_up",)
    placements = _first_sharded(activations, range(x.ndim if rule.elementwise else x.ndim - 1))
    of_result = placements
    if packed and (paired := _paired_halves(x)) is not None:
        placements, of_result = x.placements, paired
    local = [_shard(each, placements) for each in tensors[:count]]
    outputs = call(*local, *[_whole(each, placements) for each in tensors[count:]], *options)
    if isinstance(outputs, tuple):
        return tuple([_joined(each, mesh, placements, _layout(x)) for each in outputs])
    if packed:
        layout = torch.empty((*x.shape[:-1], x.shape[-1] // 2), device="meta")
    elif rule.op == "layer_norm" and not any(options[1:]):  # without `keep_layout`
        layout = torch.empty(x.shape, device="meta")
    else:
        layout = _layout(x)
    return _joined(outputs, mesh, of_result, layout)


def _paired_halves(gate_up: DTensor) -> Placements | None:
    """The result's placements, if each rank holds its part of gate and then of up, as a packed projection leaves it."""
    mesh, last = gate_up.device_mesh, gate_up.ndim - 1
    if mesh.ndim != 1 or _dim(cut := gate_up.placements[0], gate_up.ndim) != last or type(cut) is Shard:
        return None
    halves = cut.split_factor == 2 and gate_up.shape[last] % (2 * mesh.size()) == 0  # type: ignore[attr-defined]
    return (Shard(last),) if halves else None


def _rotate(
    call: Callable[..., Any], rule: Any, mesh: DeviceMesh, tensors: Sequence[Any], options: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    q, k, *weights, cos, sin = tensors
    unsqueeze_dim = options[rule.heads_option] if len(options) > rule.heads_option else 1
    if unsqueeze_dim not in (1, 2, -3, -2):
        raise ValueError(f"{rule.op}: unsqueeze_dim is {unsqueeze_dim} but must be 1 or 2")
    heads = unsqueeze_dim % 4
    positions = 3 - heads
    _check_rotation(rule.op, q, k, cos, sin, positions)

    # One launch gives q and k the same tokens, but each may have its own share of its heads.
    tokens = _first_sharded((q, k), (0, positions))
    of_q, of_k = [
        tuple(
            [own if shared.is_replicate() else shared for shared, own in zip(tokens, _kept(x, (heads,)), strict=True)]
        )
        for x in (q, k)
    ]
    table_dims: dict[int | None, int | None] = {
        positions: cos.ndim - 2,
        0: 0 if cos.ndim == 3 and cos.shape[0] != 1 else None,
    }
    of_tables = tuple([_along(each, table_dims.get(_dim(each, 4))) for each in tokens])
    tables = [_shard(_as_dtensor(table, mesh), of_tables) for table in (cos, sin)]
    weights = [_whole(weight, placements) for weight, placements in zip(weights, (of_q, of_k), strict=False)]
    q_out, k_out = call(_shard(q, of_q), _shard(k, of_k), *weights, *tables, *options)
    return _joined(q_out, mesh, of_q, _layout(q)), _joined(k_out, mesh, of_k, _layout(k))


def _check_rotation(op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: int) -> None:
    """The sizes that sharding changes. A table's shard of one sequence, for one, would pass for every sequence's."""
    if q.ndim != 4 or k.ndim != 4 or k.shape[0] != q.shape[0] or k.shape[positions] != q.shape[positions]:
        raise ValueError(
            f"{op}: q has shape {list(q.shape)} and k {list(k.shape)}, "
            "but they must have 4 dimensions and differ only in their heads"
        )
    batch, length = q.shape[0], q.shape[positions]
    if sin.shape != cos.shape or cos.shape[:-1] not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"{op}: cos has shape {list(cos.shape)} and sin {list(sin.shape)}, but both must be whole tables, "
            f"for q's {batch} sequences (or for one) of {length} positions"
        )


def _dim(placement: Any, ndim: int) -> int | None:
    """The dimension that it shards. torch's strided shards are no `Shard`s."""
    return None if placement.is_replicate() or placement.is_partial() else placement.dim % ndim


def _along(placement: Any, dim: int | None) -> Placement:
    """The same cut, of another dimension or of none."""
    if dim is None:
        return Replicate()
    return Shard(dim) if type(placement) is Shard else type(placement)(dim, split_factor=placement.split_factor)


def _kept(tensor: DTensor, dims: Sequence[int]) -> Placements:
    """Its shards along `dims`, and otherwise the whole."""
    ndim, allowed = tensor.ndim, list(dims)
    return tuple([each if _dim(each, ndim) in allowed else Replicate() for each in tensor.placements])


def _first_sharded(tensors: Sequence[Any], dims: Sequence[int]) -> Placements:
    """A replicated companion then needs only slicing, and a partial one only a reduce-scatter."""
    for tensor in tensors:
        placements = _kept(tensor, dims)
        if not all([each.is_replicate() for each in placements]):
            break
    return placements


def _as_dtensor(table: Tensor, mesh: DeviceMesh) -> DTensor:
    return table if isinstance(table, DTensor) else DTensor.from_local(table, mesh, [Replicate()] * mesh.ndim)


def _shard(tensor: DTensor | None, placements: Placements, of_gradient: Placements | None = None) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=of_gradient)


def _whole(parameter: DTensor | None, of_rows: Placements) -> Tensor | None:
    """Where the rows are sharded, each rank finds only its own rows' part of the gradient."""
    of_gradient = tuple([each if each.is_replicate() else Partial() for each in of_rows])
    return _shard(parameter, (Replicate(),) * len(of_rows), of_gradient)


def _layout(tensor: Tensor) -> Tensor:
    """A result's global shape and strides. Those of an uneven or empty shard do not tell them."""
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))


def _joined(local: Tensor, mesh: DeviceMesh, placements: Placements, layout: Tensor) -> DTensor:
    return DTensor.from_local(local, mesh, placements, shape=layout.shape, stride=layout.stride())


def would_move(activations: Sequence[DTensor], others: Sequence[DTensor], elementwise: bool) -> bool:
    """Whether anything must be communicated, or a result be placed otherwise than the activations are."""
    x = activations[0]
    placements = _kept(x, range(x.ndim if elementwise else x.ndim - 1))
    return (
        any([each.device_mesh != x.device_mesh for each in (*activations, *others)])
        or any([each.placements != placements for each in activations])
        or not all([placement.is_replicate() for each in others for placement in each.placements])
    )
