"""DelayedScaling over several ranks: each scale moves by the largest amax that any of them saw.

A cast's amax waits until its `fp8_autocast` or its backward pass ends, so that one collective serves all the layers.
If its scale is needed before that, it is reduced then: every cast uses the scale that one process would,
except that a cold one goes by its own rank's values.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops import _torch
from fusedops.arrays import Backend
from fusedops.arrays.torch import backend_of, is_capturing
from fusedops.fp8.delayed import DelayedState
from fusedops.fp8.recomputation import never_saved
from fusedops.ops import fp8


class _Entry(NamedTuple):
    state: DelayedState
    role: int
    amax: Tensor


# By process group and device, in the order of the casts, which all ranks share. Backward has a thread of its own.
_waiting: dict[tuple[Any, torch.device], list[_Entry]] = {}
_watched_task = -1


def defer(backend: Backend, state: DelayedState, role: int, inverse_scales: Tensor, group: Any) -> None:
    """In place of `state.advance`: queues the cast's amax, to be reduced across ranks first."""
    global _watched_task
    # An update with a history of one moves the amax into `amax`. If it is not finite, `inverse_scales` become NaN now.
    amax, unused_scales = torch.empty_like(state.scales_of[role]), torch.empty_like(state.scales_of[role])
    fp8.update_scales(backend, state.amax_of[role], amax[:, None], unused_scales, inverse_scales=inverse_scales)
    state.waiting[role] = amax
    entry = _Entry(state, role, amax)
    if is_capturing(amax):  # The capture may end before the context does, and its replays would then move no scale.
        _reduce(group, [entry])
        return
    _waiting.setdefault((group, amax.device), []).append(entry)
    if (task := _torch.backward_id()) not in (-1, _watched_task):
        _watched_task = task
        _torch.after_backward(reduce_waiting)


def settle(state: DelayedState) -> None:
    """Before a cast whose scale has yet to move."""
    if is_capturing(state.scales):
        raise RuntimeError(
            "fp8: an amax from before this CUDA graph's capture is yet to be reduced: "
            "leave the fp8_autocast of the earlier call before capturing"
        )
    reduce_waiting()


@never_saved
def reduce_waiting() -> None:
    while _waiting:
        key = next(iter(_waiting))
        _reduce(key[0], _waiting.pop(key))


def _reduce(group: Any, entries: list[_Entry]) -> None:
    joined = torch.cat([entry.amax for entry in entries])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    backend, parts = backend_of(joined), joined.split([len(entry.amax) for entry in entries])
    for (state, role, own), amax in zip(entries, parts, strict=True):
        if state.waiting.get(role) is own:  # Loading a checkpoint outdates it.
            del state.waiting[role]
            state.advance(backend, role, amax)
