"""Checks for ops of several kernels, which must refuse bad input before the first launch and in their own name."""

from typing import Any

from fusedops.arrays import Array, library_of

FLOATS = ("float32", "bfloat16", "float16")
INTEGERS = ("int32", "int64")


def require_array(name: str, array: Any) -> None:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")


def _require_one_library(name: str, array: Array, other: Array, other_name: str) -> None:
    """Asked only once two dtypes or devices differ, as those of two libraries do."""
    if library_of(array) != library_of(other):
        raise TypeError(f"{name} and {other_name} are arrays of different libraries")


def require_rank(name: str, array: Array, rank: int, dimensions: str) -> None:
    if getattr(array, "ndim", None) != rank:
        require_array(name, array)
        raise ValueError(f"{name} has shape {list(array.shape)} but must be [{dimensions}]")


def require_dtype(name: str, array: Array, allowed: tuple[str, ...]) -> None:
    if str(getattr(array, "dtype", None)).rpartition(".")[2] not in allowed:
        require_array(name, array)
        raise TypeError(f"{name} has dtype {array.dtype} but must be {', '.join(allowed[:-1])} or {allowed[-1]}")


def require_like(name: str, array: Array, shape: tuple[int, ...], dtype: Any, other: Array, other_name: str) -> None:
    """`array` has this shape, this dtype unless that is None, and the device of `other`."""
    if getattr(array, "shape", None) != shape:
        require_array(name, array)
        raise ValueError(f"{name} has shape {list(array.shape)} but must be {list(shape)}, to match {other_name}")
    if dtype is not None and array.dtype != dtype:
        _require_one_library(name, array, other, other_name)
        wanted = f"{other_name} has" if dtype == other.dtype else "must be"
        raise TypeError(f"{name} has dtype {array.dtype} but {wanted} {dtype}")
    device, other_device = getattr(array, "device", "cpu"), getattr(other, "device", "cpu")
    if device != other_device:
        _require_one_library(name, array, other, other_name)
        raise ValueError(f"{name} is on device {device} but {other_name} is on {other_device}")
