"""DLPack producers that are neither NumPy nor torch, and so can report what those never would."""

import ctypes
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

import torch


class Exporter:
    """Passes on a NumPy array's own capsule, which holds a reference to the array until its deleter runs."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class LegacyExporter(Exporter):
    """From before DLPack 1.0: no `max_version`, and an unversioned capsule."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class _Tensor(ctypes.Structure):
    """DLTensor, flattened."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Managed(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class _Exchange(ctypes.Structure):
    """DLPackExchangeAPI, flattened."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("prev_api", c_void_p),
        ("unused", c_void_p * 3),
        ("describe", c_void_p),
        ("current_stream", c_void_p),
    )


def _python_api(name, *types):
    return PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def _address(function):
    return ctypes.cast(function, c_void_p).value


_CAPSULE_NAME, _EXCHANGE_NAME = b"dltensor_versioned", b"dlpack_exchange_api"
_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
_capsule_is_named = _python_api("PyCapsule_IsValid", c_int, c_void_p, c_char_p)
_capsule_pointer = _python_api("PyCapsule_GetPointer", c_void_p, c_void_p, c_char_p)


@PYFUNCTYPE(None, c_void_p)
def _delete(managed):
    c_int64.from_address(_Managed.from_address(managed).manager_ctx).value -= 1


@PYFUNCTYPE(None, c_void_p)
def _drop_capsule(capsule):
    """A consumer that takes the deleter over renames the capsule."""
    if _capsule_is_named(capsule, _CAPSULE_NAME):
        _delete(_capsule_pointer(capsule, _CAPSULE_NAME))


def _true_fields(array):
    if not torch.is_tensor(array):
        return {"data": array.ctypes.data, "shape": array.shape, "code": 2, "bits": 32}
    code = {torch.bfloat16: 4, torch.uint8: 1}.get(array.dtype, 2 if array.is_floating_point() else 0)
    layout = {"data": array.data_ptr(), "shape": tuple(array.shape), "strides": array.stride()}
    return layout | {"code": code, "bits": 8 * array.itemsize}


class Described:
    """A CPU tensor, or a contiguous fp32 NumPy array with NULL strides, with any field replaced as given."""

    def __init__(self, array, *, major=1, flags=0, **fields):
        self.array = array
        self.exports = c_int64()  # those whose deleter has yet to run
        true = _true_fields(array)
        rank = len(fields.get("shape") or true["shape"])
        fields = {"device_type": 1, "lanes": 1, "ndim": rank} | true | fields
        vectors = {name: (c_int64 * len(each))(*each) for name, each in fields.items() if isinstance(each, tuple)}
        tensor = _Tensor(**fields | vectors)
        self.managed = _Managed(major, 0, ctypes.addressof(self.exports), _address(_delete), flags, tensor)

    def __dlpack_device__(self):
        return self.managed.tensor.device_type, self.managed.tensor.device_id

    def __dlpack__(self, **options):
        self.exports.value += 1
        return _new_capsule(ctypes.addressof(self.managed), _CAPSULE_NAME, _address(_drop_capsule))


@PYFUNCTYPE(c_int, ctypes.py_object, POINTER(_Tensor))
def _describe(producer, borrowed):
    borrowed[0] = producer.managed.tensor
    return 0


@PYFUNCTYPE(c_int)
def _fail_silently():
    return -1


def exchanging(*, major=1, describe=_describe, older=None):
    """A kind of `Described` with an exchange table, which knows of no stream. `older` is another such kind."""
    table = _Exchange(major, 3, older and ctypes.addressof(older.table))
    table.describe, table.current_stream = _address(describe), _address(_fail_silently)
    capsule = _new_capsule(ctypes.addressof(table), _EXCHANGE_NAME, None)
    return type("Exchanging", (Described,), {"table": table, "__dlpack_c_exchange_api__": capsule})


Exchanging = exchanging()
SilentlyFailing = exchanging(describe=_fail_silently)


class Raising(Described):
    def __init__(self, array, error):
        super().__init__(array)
        self.error = error

    def __dlpack__(self, **options):
        raise self.error("not today")


class RaisingInExchange(Raising, exchanging(describe=ctypes.pythonapi.PyObject_IsTrue)):
    """A ctypes callback cannot leave an exception set, but this C function does."""

    __bool__ = Raising.__dlpack__
