"""Master weights, which let any torch optimizer train FP8 parameters.

Most steps are far smaller than the gap between two FP8 values. So while an optimizer steps, whatever it reads from an
FP8 parameter or does to it goes to a copy in the parameter's dtype, which is rounded into the parameter after each
change. Between steps that copy belongs to the optimizer's `state`, and is saved, loaded and freed with it.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    _foreach_supported_types,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fusedops.fp8.parameter_codes import decode, encode

STATE_KEY = "master_weight"


class Writes:
    """Counts the changes to some codes, for all the tensors that share them. `_version` misses `.data`'s."""

    count = 0


class Master:
    """A parameter's tie to its master weight, shared with its `.data`."""

    def __init__(self, writes: Writes) -> None:
        self.writes = writes
        self.stepping = False
        self._values: Tensor | None = None
        self._count_before = 0
        self._agreed: tuple[weakref.ref[Tensor], int] | None = None  # what the codes were last rounded from, and when

    def begin_step(self, parameter: Any, stored: Tensor | None) -> None:
        if stored is not None and not self._agrees_with(stored):
            stored = _reconciled(stored, parameter)
        self.stepping, self._values, self._count_before = True, stored, self.writes.count

    def values(self, parameter: Any) -> Tensor:
        if self._values is None:
            self._values = decode(parameter.codes, parameter.inverse_scales, parameter.dtype)
        return self._values

    def end_step(self) -> Tensor | None:
        """The master weight, if the step changed it."""
        values, self._values, self.stepping = self._values, None, False
        if values is None or self.writes.count == self._count_before:
            return None
        self._agreed = weakref.ref(values), self.writes.count
        return values

    def _agrees_with(self, stored: Tensor) -> bool:
        return self._agreed is not None and self._agreed[0]() is stored and self._agreed[1] == self.writes.count


@torch.no_grad()
def _reconciled(stored: Tensor, parameter: Any) -> Tensor:
    """After either was loaded or assigned to, in any order: the parameter wins wherever the master rounds otherwise."""
    if stored.shape != parameter.shape:
        raise ValueError(
            f"the optimizer's {STATE_KEY} has shape {list(stored.shape)}, but its FP8 parameter {list(parameter.shape)}"
        )
    stored = stored.to(parameter.device, parameter.dtype).contiguous()
    codes, scales = torch.empty_like(parameter.codes), torch.empty_like(parameter.inverse_scales)
    encode(stored, codes, scales)
    held = decode(parameter.codes, parameter.inverse_scales, parameter.dtype)
    return torch.where(decode(codes, scales, parameter.dtype) == held, stored, held)


def _trained(optimizer: Optimizer) -> Iterator[tuple[Tensor, Master]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(master := getattr(parameter, "_master", None), Master):
                yield parameter, master


@torch._disable_dynamo
def _begin_step(optimizer: Optimizer, *arguments: Any) -> None:
    for parameter, master in _trained(optimizer):
        master.begin_step(parameter, optimizer.state.get(parameter, {}).get(STATE_KEY))


@torch._disable_dynamo
def _end_step(optimizer: Optimizer, *arguments: Any) -> None:
    # Only now, since optimizers take an empty state for the sign that they have yet to fill it.
    for parameter, master in _trained(optimizer):
        if (values := master.end_step()) is not None:
            optimizer.state[parameter][STATE_KEY] = values


@functools.cache
def watch_optimizers(tensor_type: type[Tensor]) -> None:
    """Called when the first FP8 tensor is made, so that programs without one have no hooks."""
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)
    # Or one FP8 parameter would take a whole group off the default foreach path.
    _foreach_supported_types.append(tensor_type)
