"""Checks for ops of several kernels, which must refuse bad input before the first launch and in their own name."""

from typing import Any

from fusedops.arrays import Array


def _require_array(name: str, array: Any) -> None:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")


def require_rank(name: str, array: Array, rank: int, dimensions: str) -> None:
    if getattr(array, "ndim", None) != rank:
        _require_array(name, array)
        raise ValueError(f"{name} has shape {list(array.shape)} but must be [{dimensions}]")


def require_like(name: str, array: Array, shape: tuple[int, ...], dtype: Any, other: Array, other_name: str) -> None:
    """`array` has this shape and dtype, and is on the device of `other`."""
    if getattr(array, "shape", None) != shape:
        _require_array(name, array)
        raise ValueError(f"{name} has shape {list(array.shape)} but must be {list(shape)}")
    if array.dtype != dtype:
        wanted = f"{other_name} has" if dtype == other.dtype else "must be"
        raise TypeError(f"{name} has dtype {array.dtype} but {wanted} {dtype}")
    device, other_device = getattr(array, "device", "cpu"), getattr(other, "device", "cpu")
    if device != other_device:
        raise ValueError(f"{name} is on device {device} but {other_name} is on {other_device}")
