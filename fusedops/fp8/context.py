"""Whether FP8 is on. Like torch's autocast, the contexts nest and hold for one thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from fusedops.fp8 import reduction, traced
from fusedops.fp8.recipe import Recipe, recipe_or_default


class _Settings(threading.local):
    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.group: Any = None
        self.parameter_recipe: Recipe | None = None


_settings = _Settings()


@contextmanager
def fp8_autocast(enabled: bool = True, fp8_recipe: Recipe | None = None, fp8_group: Any = None) -> Iterator[None]:
    """Runs the GEMMs of fusedops' linear layers in FP8. Their backward follows, wherever it is called.

    The ranks of `fp8_group`, a ProcessGroup, share their delayed scales, and must make the same calls.
    """
    recipe = recipe_or_default("fp8_autocast: fp8_recipe", fp8_recipe)
    if fp8_group is not None and not (dist.is_available() and isinstance(fp8_group, dist.ProcessGroup)):
        kind = type(fp8_group).__name__
        raise TypeError(f"fp8_autocast: fp8_group must be a ProcessGroup that holds this rank, not {kind}")
    before, outermost = (_settings.recipe, _settings.group), enabled and _settings.recipe is None
    _settings.recipe, _settings.group = (recipe, fp8_group) if enabled else (None, None)
    try:
        yield
        if outermost and not is_dynamo_compiling():
            reduction.reduce_waiting()
        elif outermost and dist.is_available() and dist.is_initialized():  # A lone process is spared the op.
            traced.reduce_op(torch.empty(0, device="cpu"))
    finally:
        _settings.recipe, _settings.group = before


@contextmanager
def fp8_model_init(enabled: bool = True, recipe: Recipe | None = None) -> Iterator[None]:
    """Linear layers built inside hold their weights in FP8."""
    recipe = recipe_or_default("fp8_model_init: recipe", recipe)
    before, _settings.parameter_recipe = _settings.parameter_recipe, recipe if enabled else None
    try:
        yield
    finally:
        _settings.parameter_recipe = before


def autocast_recipe() -> Recipe | None:
    return _settings.recipe


def autocast_group() -> Any:
    return _settings.group


def model_init_recipe() -> Recipe | None:
    return _settings.parameter_recipe


def reset() -> None:
    """Turns both contexts off on this thread. Scales belong to the layers, and stay."""
    _settings.recipe = _settings.group = _settings.parameter_recipe = None


def is_fp8_available(return_reason: bool = True) -> bool | tuple[bool, str]:
    """Always: every device that fusedops runs on computes FP8's values, though only Hopper gains speed."""
    return (True, "") if return_reason else True


def is_mxfp8_available(return_reason: bool = True) -> bool | tuple[bool, str]:
    """Always: every device that fusedops runs on computes MXFP8's values, though none gains speed."""
    return is_fp8_available(return_reason)
