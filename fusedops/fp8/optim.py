"""Master weights, which let any torch optimizer train FP8 parameters.

While an optimizer steps, any write to an FP8 parameter is allowed, and goes to its `Master`. Between steps the master's
values are in the optimizer's `state` too, and are saved and loaded with it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fusedops import _torch
from fusedops.fp8.master import Master
from fusedops.fp8.parameter_codes import decode, encode

STATE_KEY = "master_weight"


@torch.no_grad()
def _reconciled(stored: Tensor, parameter: Any) -> Tensor:
    """After either was loaded, in any order: the parameter wins wherever the master rounds otherwise."""
    if stored.shape != parameter.shape:
        raise ValueError(
            f"the optimizer's {STATE_KEY} has shape {list(stored.shape)}, but its FP8 parameter {list(parameter.shape)}"
        )
    stored = stored.to(parameter.device, parameter.dtype).contiguous()
    codes, scales = torch.empty_like(parameter.codes), torch.empty_like(parameter.inverse_scales)
    encode(stored, codes, scales)
    held = decode(parameter.codes, parameter.inverse_scales, parameter.dtype)
    return torch.where(decode(codes, scales, parameter.dtype) == held, stored, held)


def _trained(optimizer: Optimizer) -> Iterator[tuple[Any, Master]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(master := getattr(parameter, "_master", None), Master):
                yield parameter, master


@torch.compiler.disable
def _begin_step(optimizer: Optimizer, *arguments: Any) -> None:
    # All are looked up before any is filled, since parameters may be rows of one weight.
    trained = [(each, master, master.owned is None) for each, master in _trained(optimizer)]
    for parameter, master, follows_state in trained:
        stored = optimizer.state.get(parameter, {}).get(STATE_KEY)
        if follows_state and stored is not None and stored is not master.lent:
            master.get(parameter.codes).copy_(_reconciled(stored, parameter))
        master.stepping, master.was_written = True, False


@torch.compiler.disable
def _end_step(optimizer: Optimizer, *arguments: Any) -> None:
    # Only now, since optimizers take an empty state for the sign that they have yet to fill it.
    for parameter, master in _trained(optimizer):
        master.stepping = False
        if master.was_written or STATE_KEY in optimizer.state.get(parameter, {}):
            optimizer.state[parameter][STATE_KEY] = master.get(parameter.codes)
            if parameter.shape == master.codes.shape:
                master.lend()


@functools.cache
def watch_optimizers(tensor_type: type[Tensor]) -> None:
    """Called when the first FP8 tensor is made, so that programs without one have no hooks."""
    _torch.require(_torch.FP8_PARAMETERS)
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)
    # Or one FP8 parameter would take a whole group off the default foreach path.
    _torch.foreach_types.append(tensor_type)
