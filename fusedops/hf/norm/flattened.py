"""FSDP1 flattens a norm's parameters between calls, and only the wrapper around it knows their shapes."""

import torch
from torch import nn

from fusedops import _torch
from fusedops.hf.core import ProbeCache


def note_shapes(module: nn.Module, cache: ProbeCache) -> None:
    """If it is such a wrapper. `patch` meets those before the modules within them."""
    for owner, name, shape, dtype in _torch.flattened_parameters(module):
        _noted(owner, cache)[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def as_in_a_call(module: nn.Module, cache: ProbeCache) -> nn.Module:
    """`module`, or a copy to probe whose parameters have their own shapes."""
    if not (whole := _noted(module, cache)):
        return module
    copy = object.__new__(type(module))
    vars(copy).update({name: value for name, value in vars(module).items() if name not in whole})
    copy._parameters = {**module._parameters, **whole}
    return copy


def _noted(module: nn.Module, cache: ProbeCache) -> dict[str, nn.Parameter]:
    return cache.once(("flattened", module), dict)
