"""Finds the blocks that compute FP8's values without gaining its speed."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fusedops import runtime
from fusedops.arrays.torch import capability
from fusedops.hf.core import patch_of
from fusedops.hf.report import Left
from fusedops.ops import fp8

_ADA, _HOPPER = (8, 9), (9, 0)  # The first has the first FP8 tensor cores.


class SlowBlocks:
    """Iterates over them on the devices that they are on now. It keeps no model alive."""

    def __init__(self) -> None:
        self.blocks: list[tuple[str, weakref.ref[nn.Module]]] = []

    def watch(self, name: str, module: nn.Module) -> None:
        if (patch := patch_of(module)) is not None and patch.fp8 is not None:
            self.blocks.append((name, weakref.ref(module)))

    def __iter__(self) -> Iterator[Left]:
        for name, reference in self.blocks:
            if (module := reference()) is None or (patch := patch_of(module)) is None or patch.fp8 is None:
                continue
            weight = next(module.parameters(), getattr(module, "weight", None))  # FSDP1 leaves only the attribute.
            values = module.in_features * module.out_features if isinstance(module, nn.Linear) else None
            if weight is not None and (reason := obstacle(patch.fp8.recipe, weight.device, values)):
                yield Left("fp8", name, type(module).__name__, reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def obstacle(recipe: Any, device: torch.device, values: int | None) -> str | None:
    """Why FP8 is emulated for a dense weight of so many `values`, or with None for experts."""
    if recipe.mxfp8():
        return "MXFP8 is emulated on every device"
    if device.type != "cuda":
        return "it is not on a GPU"
    if (generation := capability(device)) == _HOPPER:
        return None
    if generation < _ADA:
        return "this GPU has no FP8 tensor cores"
    if values is None:
        return "experts are emulated on GPUs other than Hopper"
    if runtime.cublas_lt() is None:
        return "this GPU needs cuBLASLt for FP8, which was not found"
    return "its weight is too small for cuBLASLt, which this GPU needs" if values < fp8.LEAST_CUBLAS_WEIGHT else None
