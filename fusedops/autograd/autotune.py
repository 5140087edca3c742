"""Chooses the Hopper GEMM's tile configuration by timing the candidates, once for each bucket of shapes.

Every configuration gives the same bits, so a launch can be repeated on its real arguments to time it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops.arrays import Backend
from fusedops.arrays.torch import is_capturing, runs_hopper_kernels
from fusedops.kernel_config import CANDIDATES, DEFAULT, KernelConfig

_ROUNDS = 3
_UNSET = astuple(DEFAULT)
# These kernels' arguments end with a configuration's fields, and then the TF32 flag.
_TILED = frozenset(name for name, table in _C.KERNELS.items() if any(row[0] == "tile_columns" for row in table))

chosen: dict[tuple[Any, ...], KernelConfig] = {}


def tuning(backend: Backend) -> Backend:
    """`backend`, with GEMMs that choose their configuration where it is left at its default."""
    return backend if backend.traced else replace(backend, kernels=_TuningKernels(backend.kernels))


class _TuningKernels:
    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., None]:
        kernel = getattr(self._kernels, name)
        return functools.partial(_launch_tuned, name, kernel) if name in _TILED else kernel


def _launch_tuned(name: str, kernel: Callable[..., None], *arguments: Any) -> None:
    operands, tf32 = arguments[:-4], arguments[-1]
    if arguments[-4:-1] != _UNSET or not _has_tiles(operands[0]):
        return kernel(*arguments)

    def launch(config: KernelConfig) -> None:
        kernel(*operands, config.tile_columns, config.cluster, config.band, tf32)

    key = (name, operands[0].device, *map(_bucket, operands))
    if key not in chosen and not is_capturing(operands[0]):
        chosen[key] = _fastest(launch, operands[0].device)
    return launch(chosen.get(key, DEFAULT))


def _bucket(operand: Any) -> Any:
    """Weights count exactly, and rows to the next power of two."""
    if not isinstance(operand, Tensor):
        return operand
    if operand.ndim == 3:
        return operand.dtype, operand.shape, operand.stride()
    return operand.dtype, (operand.shape[0] - 1).bit_length(), operand.shape[1:]


def _has_tiles(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2 and x.numel() > 0 and runs_hopper_kernels(x.device)


def _fastest(launch: Callable[[KernelConfig], None], device: torch.device) -> KernelConfig:
    """By each candidate's best time. They take turns, since a GPU slows down as it warms."""
    best = dict.fromkeys(CANDIDATES, math.inf)
    turns = CANDIDATES * _ROUNDS
    for config, time in zip(turns, _milliseconds(launch, turns, device), strict=True):
        best[config] = min(best[config], time)
    return min(best, key=best.__getitem__)


def _milliseconds(
    launch: Callable[[KernelConfig], None], configs: Sequence[KernelConfig], device: torch.device
) -> list[float]:
    stream = torch.cuda.current_stream(device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(configs) + 1)]
    launch(DEFAULT)  # Keeps the GPU busy while the host gets ahead of it.
    marks[0].record(stream)
    for config, mark in zip(configs, marks[1:], strict=True):
        launch(config)
        mark.record(stream)
    marks[-1].synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
