"""What this build holds, and where it can run."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fusedops import _C


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for Hopper
    multiprocessors: int
    memory: int  # bytes


_portable_blocks: dict[object, bool] = {}  # those that are open, oldest first; threads close them in any order
_portable_lock = threading.Lock()


@contextmanager
def portable_kernels(enabled: bool = True) -> Iterator[None]:
    """Forces the CUDA kernels that take any shape on any GPU. It holds for all threads, as autograd has its own."""
    block = object()
    with _portable_lock:
        _C.set_portable(enabled)
        _portable_blocks[block] = bool(enabled)
    try:
        yield
    finally:
        with _portable_lock:
            del _portable_blocks[block]
            _C.set_portable(next(reversed(_portable_blocks.values()), False))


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


def gpus() -> list[Gpu]:
    """The visible GPUs. Raises RuntimeError, with the reason, where CUDA cannot start."""
    return [Gpu(*fields) for fields in _C.cuda_devices()]


@functools.cache
def unusable_reason(device_type: str, index: int | None = None) -> str | None:
    """Why arrays on "cpu", "cuda" or another type of device cannot run the kernels; None if they can.

    Without a GPU's `index`, it is None if any GPU can.
    """
    if device_type == "cpu":
        return None
    if device_type != "cuda":
        return f"there are no kernels for {device_type} devices"
    if index is not None:
        return _C.cuda_refusal(index)
    try:
        reasons = [_C.cuda_refusal(device) for device in range(max(len(gpus()), 1))]
    except RuntimeError as error:
        return str(error)
    return reasons[0] if all(reasons) else None


def driver_is_too_old() -> bool:
    """Whether there is a driver, and it is of an earlier major version than the build. This does not start CUDA."""
    runtime, driver = _C.cuda_versions() or (0, 0)
    return 0 < driver // 1000 < runtime // 1000


def cublas_lt() -> tuple[str, str] | None:
    """The version and path of the cuBLASLt that dense GEMMs use, which this opens. Without one they are slower."""
    if (found := _C.cublas_lt()) is None:
        return None
    number, path = found
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}", os.path.normpath(path)


def _cublas_folders() -> list[str]:
    """pip's come first, as a torch that is imported later must get the release that it was built with."""
    from_pip = [f"{entry or '.'}/nvidia/{package}/lib" for entry in sys.path for package in ("cu13", "cublas")]
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), "/usr/local/cuda"]
    from_toolkits = [f"{home}/{folder}" for home in homes for folder in ("lib64", "lib")]

    def existing(folders: list[str]) -> list[str]:
        return [f"{os.path.abspath(folder)}/" for folder in folders if os.path.isdir(folder) and ":" not in folder]

    return [*existing(from_pip), "", *existing(from_toolkits)]  # "" is the loader's search path


_C.cublas_lt_search(os.fsencode(":".join(_cublas_folders())))
