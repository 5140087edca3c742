"""Our reading of DLPack: the structs' layout, and the corners of the format."""

import gc
import os
import shlex
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from fusedops import _C
from tests.support.producers import Described, Exchanging, Exporter, Raising, RaisingInExchange, exchanging
from tests.support.refusals import assert_refused

FIELDS = {
    "DLPackVersion": "major minor",
    "DLDevice": "device_type device_id",
    "DLDataType": "code bits lanes",
    "DLTensor": "data device ndim dtype shape strides byte_offset",
    "DLManagedTensor": "dl_tensor manager_ctx deleter",
    "DLManagedTensorVersioned": "version manager_ctx deleter flags dl_tensor",
    "DLPackExchangeAPIHeader": "version prev_api",
    "DLPackExchangeAPI": "header managed_tensor_allocator managed_tensor_from_py_object_no_sync "
    "managed_tensor_to_py_object_no_sync dltensor_from_py_object_no_sync current_work_stream",
}
CONSTANTS = {
    "DL_MAJOR_VERSION": "DLPACK_MAJOR_VERSION",
    "DL_CPU": "kDLCPU",
    "DL_CUDA": "kDLCUDA",
    "DL_CUDA_HOST": "kDLCUDAHost",
    "DL_CUDA_MANAGED": "kDLCUDAManaged",
    "DL_INT": "kDLInt",
    "DL_UINT": "kDLUInt",
    "DL_FLOAT": "kDLFloat",
    "DL_BFLOAT": "kDLBfloat",
    "DL_COMPLEX": "kDLComplex",
    "DL_BOOL": "kDLBool",
    "DL_READ_ONLY": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "DL_IS_COPIED": "DLPACK_FLAG_BITMASK_IS_COPIED",
}


def evaluate_in_c(header, expressions, program):
    prints = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions)
    source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main(void) {{ {prints} }}\n'
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-x", "c", "-", "-o", program], input=source, text=True, check=True)
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()


def test_structs_and_constants_match_the_header_that_torch_ships(tmp_path):
    layout = [f"sizeof({struct})" for struct in FIELDS]
    for struct, fields in FIELDS.items():
        for field in fields.split():
            layout += [f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})"]
    names = [*layout, *CONSTANTS]
    ours = evaluate_in_c(Path(__file__).parents[1] / "csrc/binding/dlpack.h", names, tmp_path / "ours")
    their_header = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    theirs = evaluate_in_c(their_header, [*layout, *CONSTANTS.values()], tmp_path / "theirs")
    assert dict(zip(names, ours, strict=True)) == dict(zip(names, theirs, strict=True))


@pytest.fixture
def x():
    return np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def copy(gate, y):
    """The ReLU of positive values shows exactly what the binding read."""
    _C.gated_activation_forward(gate, None, y, "relu")


def read(producer, shape):
    y = np.full(shape, np.nan, np.float32)
    copy(producer, Described(y))
    return y


def test_null_strides_mean_row_major(x):
    np.testing.assert_array_equal(read(Described(x), x.shape), x)


def test_strides_count_elements(x):
    np.testing.assert_array_equal(read(Described(x, shape=(4, 3), strides=(1, 4)), (4, 3)), x.T)


def test_negative_strides(x):
    np.testing.assert_array_equal(read(Exporter(x[::-1, ::-2]), (3, 2)), x[::-1, ::-2])


def test_byte_offset_is_added(x):
    np.testing.assert_array_equal(read(Described(x, shape=(2, 4), byte_offset=16), (2, 4)), x[1:])


def test_the_stride_of_a_single_element_is_ignored(x):
    producer = Described(x, shape=(3, 1, 4), strides=(4, -(2**62), 1))
    np.testing.assert_array_equal(read(producer, (3, 1, 4)), x[:, None])


def test_an_empty_array_may_have_no_memory(x):
    assert read(Described(x, shape=(0, 4), data=None), (0, 4)).size == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"major": 2},
        {"device_type": 8},
        {"lanes": 4},
        {"code": 10, "bits": 8},
        {"data": None},
        {"byte_offset": 1},
        {"byte_offset": 2**63},
        {"ndim": -1},
        {"shape": (-3, 4)},
        {"shape": (2**40, 2**40)},
    ],
    ids=str,
)
def test_descriptions_that_cannot_be_served(x, fields):
    assert_refused(copy, [Described(x, **fields), Described(np.empty_like(x))], "gate")


@pytest.mark.parametrize("flags", [1, 2], ids=["read_only", "copied"])
def test_an_output_whose_writes_would_not_count(x, flags):
    assert_refused(copy, [Described(x), Described(np.empty_like(x), flags=flags)], "y", ValueError)


@pytest.mark.parametrize("raising", [Raising, RaisingInExchange])
def test_a_producer_s_refusal_is_passed_on_with_the_argument_s_name(x, raising):
    assert "not today" in assert_refused(copy, [raising(x, BufferError), x], "gate", ValueError)
    for error in (MemoryError, KeyboardInterrupt):
        with pytest.raises(error, match=r"^not today$"):
            copy(raising(x, error), x)


@pytest.mark.parametrize(
    ("kind", "by_table"),
    [(Exchanging, True), (exchanging(major=2, older=Exchanging), True), (exchanging(major=2), False)],
    ids=["known", "newer_with_a_known_one", "newer"],
)
def test_only_an_exchange_table_of_a_known_version_is_used(x, kind, by_table):
    y = np.zeros_like(x)
    output = kind(y, major=2 if by_table else 1)  # `__dlpack__` would be refused for its version.
    copy(kind(x), output)
    np.testing.assert_array_equal(y, x)


def test_a_library_that_gives_no_stream(x):
    on_gpu = [Exchanging(array, device_type=2) for array in (x, np.empty_like(x))]
    assert "no stream" in assert_refused(copy, on_gpu, "gate", ValueError)


def test_types_made_on_the_fly_are_not_kept_for_ever(x):
    def used_type():
        kind = type("Passing", (Exporter,), {})
        np.testing.assert_array_equal(read(kind(x), x.shape), x)
        return weakref.ref(kind)

    types = [used_type() for _ in range(1000)]
    gc.collect()
    assert sum(each() is not None for each in types) <= 256


def test_a_producer_that_gives_no_capsule(x):
    class Confused(Exporter):
        def __dlpack__(self, **options):
            return self.array

    assert_refused(copy, [Confused(x), Exporter(np.empty_like(x))], "gate", TypeError)
