"""One step's work: parameters, gradients and state as the kernels take them, in a batch of calls for each device."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fusedops.arrays.torch import PLAIN_TYPES, backend_of
from fusedops.ops import gradient_norm
from fusedops.optim import shards
from fusedops.optim.state import ARRAYS, State


class Batch:
    def __init__(self) -> None:
        # By device and by spread over ranks: each weight, gradient, state and settings.
        self.entries: dict[tuple[torch.device, Any], list[tuple[Any, ...]]] = defaultdict(list)
        self.written: list[Tensor] = []
        self.stand_ins: list[tuple[Tensor, Tensor]] = []

    def add(self, parameter: Tensor, gradient: Tensor, state: State, settings: tuple[float, ...]) -> None:
        """This runs for every parameter at every step, so the usual case makes few calls."""
        if gradient.layout is not torch.strided:
            raise TypeError(f"AdamW: a gradient has layout {gradient.layout}, but must be dense")
        weight, spread, arrays = parameter, None, tuple(map(state.get, ARRAYS))
        if type(parameter) not in PLAIN_TYPES and shards.is_dtensor(parameter):
            weight, spread = shards.local(parameter), shards.spread_of(parameter)
            gradient, arrays = shards.local_like(parameter, gradient, "a gradient"), tuple(map(shards.local, arrays))
            self.written.append(weight)
        self.written.append(parameter)
        if type(weight) not in PLAIN_TYPES or not weight.is_contiguous():
            # The kernel needs the values in memory, in the order of the state's.
            stand_in = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device).copy_(weight)
            self.stand_ins.append((weight, stand_in))
            weight = stand_in
        self.entries[weight.device, spread].append((weight, gradient.contiguous(), arrays, settings))

    def clipping(self, max_norm: float | None, loss_scale: Any, found_inf: Any) -> gradient_norm.Clipping:
        """Without `max_norm`, no gradient is read."""
        device = next(iter(self.entries))[0]
        sums = torch.empty(0, dtype=torch.float32, device=device) if max_norm is None else self._sums(device)
        scaler = [each if each is None else shards.local(each).to(device) for each in (loss_scale, found_inf)]
        return gradient_norm.clipping(backend_of(sums), sums, max_norm or math.inf, *scaler)

    def _sums(self, device: torch.device) -> Tensor:
        parts = []
        for (_, spread), entries in self.entries.items():
            backend = backend_of(entries[0][0])
            sums = gradient_norm.sums_of_squares(backend, [entry[1] for entry in entries])
            if spread is not None:
                sums = shards.summed(gradient_norm.clipping(backend, sums).total, spread)
            parts.append(sums.to(device).flatten())
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def update(self, factor: Tensor | None) -> None:
        for (device, _), entries in self.entries.items():
            own = factor if factor is None else factor.to(device)
            calls = [(weight, gradient, *arrays, own, *settings) for weight, gradient, arrays, settings in entries]
            backend_of(entries[0][0]).launch_each("adamw_step", calls)
        for weight, stand_in in self.stand_ins:
            weight.copy_(stand_in)
        # Autograd, and whatever keeps a cast of a weight, must see that it has changed.
        torch.autograd.graph.increment_version(self.written)
