"""FP8 scales in a trainer's checkpoint: `fp8.state_dict` of each model, in a file for each rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedops.hf.core import patch_of


def save(models: dict[str, nn.Module], folder: str, args: Any) -> None:
    from fusedops import fp8

    for model, path in _files(models, folder, args):
        torch.save(fp8.state_dict(model), path)


def load(models: dict[str, nn.Module], folder: str, args: Any) -> None:
    """A run without FP8, or on another number of ranks, has left none. The scales then come from the first batch."""
    from fusedops import fp8

    for model, path in _files(models, folder, args):
        if path.exists():
            try:
                fp8.load_state_dict(model, torch.load(path, "cpu", weights_only=True))
            except Exception as error:
                raise ValueError(f"cannot resume from {path}: {error}. Remove it to start with new scales") from error


@contextmanager
def kept(models: dict[str, nn.Module]) -> Iterator[None]:
    from fusedops import fp8

    saved = [(model, fp8.state_dict(model)) for model in filter(_is_in_fp8, models.values())]
    try:
        yield
    finally:
        for model, state in saved:
            fp8.load_state_dict(model, state)


def _files(models: dict[str, nn.Module], folder: str, args: Any) -> Iterator[tuple[nn.Module, Path]]:
    for name, model in models.items():
        if _is_in_fp8(model):
            yield model, Path(folder, f"fp8_{name}_{args.process_index}_of_{args.world_size}.pt")


def _is_in_fp8(model: nn.Module) -> bool:
    return any(getattr(patch_of(each), "fp8", None) is not None for each in model.modules())
