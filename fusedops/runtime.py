"""What this build holds, and where it can run."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fusedops import _C

OLDEST_CAPABILITY = 80


class Card(NamedTuple):
    name: str
    capability: int  # 90 for Hopper
    multiprocessors: int
    memory: int  # bytes


@contextmanager
def portable_kernels(enabled: bool = True) -> Iterator[None]:
    """Forces the CUDA kernels that take any shape on any card. It holds for all threads, as autograd has its own."""
    before = _C.set_portable(enabled)
    try:
        yield
    finally:
        _C.set_portable(before)


def _version(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def build_info() -> dict[str, Any]:
    runtime, driver = _C.cuda_versions() or (0, 0)
    return {
        "cuda": runtime > 0,
        "cuda_version": _version(runtime),
        "driver_cuda_version": _version(driver),
        "architectures": _C.ARCHITECTURES.split(),
        "kernels": sorted(_C.KERNELS),
    }


def cards() -> list[Card]:
    """The visible GPUs. Raises RuntimeError, with the reason, where CUDA cannot start."""
    return [Card(*card) for card in _C.cuda_cards()]


@functools.cache
def unusable_reason(device_type: str) -> str | None:
    """Why arrays on "cpu", "cuda" or another type of device cannot run the kernels; None if they can."""
    if device_type == "cpu":
        return None
    if device_type != "cuda":
        return f"there are no kernels for {device_type} devices"
    if _C.cuda_versions() is None:
        return "this build has no CUDA kernels; reinstall fusedops with nvcc on the PATH"
    try:
        found = cards()
    except RuntimeError as error:
        return str(error)
    if all(card.capability < OLDEST_CAPABILITY for card in found):
        return f"the kernels need a GPU of sm_{OLDEST_CAPABILITY} or later"
    return None
