"""An array of our own over borrowed memory, with the views that the ops take. JAX has none: its slices are copies."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p, py_object
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusedops.arrays.backend import Backend

_READ_ONLY = 1
_VERSIONED = b"dltensor_versioned"  # A capsule keeps no copy of its name.


class _Tensor(ctypes.Structure):
    """DLTensor of csrc/binding/dlpack.h."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(POINTER(_Tensor), py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(eq=False)
class Strided:
    lender: Any  # It keeps the memory alive, and has a `stream` and an `empty(shape, dtype)`.
    source: int  # which of the lender's arrays this is a view of
    writable: bool
    dtype: Any
    packed_dtype: int  # DLDataType's four bytes
    device: tuple[int, int]  # DLPack's type and number
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @classmethod
    def over(cls, array: Any, lender: Any, source: int, writable: bool) -> "Strided":
        """Also makes the lender's stream wait for the work that is pending on `array`."""
        capsule = array.__dlpack__(stream=lender.stream)
        tensor = _open_capsule(capsule, b"dltensor").contents
        device, address = (tensor.device_type, tensor.device_id), (tensor.data or 0) + tensor.byte_offset
        strides = tuple(tensor.strides[: array.ndim]) if tensor.strides else _row_major(array.shape)
        return cls(lender, source, writable, array.dtype, tensor.dtype, device, address, array.shape, strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in dims)

    @property
    def mT(self) -> "Strided":
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    T = mT  # The ops ask it of matrices only.

    def reshape(self, *sizes: Any) -> "Strided":
        """Takes sizes, a tuple of them, or -1."""
        size = math.prod(self.shape)
        shape = (size,) if sizes == (-1,) else sizes[0] if isinstance(sizes[0], tuple) else sizes
        if not self.is_contiguous or math.prod(shape) != size:
            raise ValueError(f"shape {list(self.shape)} with strides {list(self.strides)} has no view as {list(shape)}")
        return replace(self, shape=shape, strides=_row_major(shape))

    def __getitem__(self, slices: tuple[slice, ...]) -> "Strided":
        """Takes a slice for each dimension."""
        dims = [
            (range(size)[part], stride) for part, size, stride in zip(slices, self.shape, self.strides, strict=True)
        ]
        return replace(
            self,
            address=self.address + self.dtype.itemsize * sum(kept.start * stride for kept, stride in dims),
            shape=tuple(len(kept) for kept, _ in dims),
            strides=tuple(kept.step * stride for kept, stride in dims),
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **options: Any) -> Any:
        """For the binding alone, which is done with a capsule before it lets go of its array."""
        if "_exported" not in vars(self):
            shape, strides = ((c_int64 * self.ndim)(*each) for each in (self.shape, self.strides))
            tensor = _Tensor(self.address, *self.device, self.ndim, self.packed_dtype, shape, strides, 0)
            self._exported = _Versioned(1, 0, None, None, 0 if self.writable else _READ_ONLY, tensor)
        return _new_capsule(ctypes.addressof(self._exported), _VERSIONED, None)


def _empty(like: Strided, shape: Sequence[int], dtype: Any = None) -> Strided:
    return like.lender.empty(shape, like.dtype if dtype is None else dtype)


_DTYPES = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.uint8)
BACKEND = Backend(lambda like, dtype=None: _empty(like, like.shape, dtype), _empty, *_DTYPES, immutable=True)
