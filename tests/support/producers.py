"""DLPack producers that are neither NumPy nor torch, and so take the binding's `__dlpack__` path."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p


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


class _Managed(ctypes.Structure):
    """DLManagedTensorVersioned, flattened."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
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


_CAPSULE_NAME = b"dltensor_versioned"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Described:
    """A contiguous fp32 NumPy array with NULL strides, and any other field as given: what no library here exports."""

    def __init__(self, array, **fields):
        self.array = array
        fields = {"major": 1, "data": array.ctypes.data, "device_type": 1, "shape": array.shape, **fields}
        fields = {"ndim": len(fields["shape"]), "code": 2, "bits": 32, "lanes": 1, **fields}
        self.managed = _Managed(
            **{
                name: (c_int64 * len(value))(*value) if isinstance(value, tuple) else value
                for name, value in fields.items()
            }
        )

    def __dlpack_device__(self):
        return self.managed.device_type, self.managed.device_id

    def __dlpack__(self, **options):
        return _new_capsule(ctypes.addressof(self.managed), _CAPSULE_NAME, None)
