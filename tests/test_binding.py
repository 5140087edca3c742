"""The raw kernels check every argument against their tables."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from fusedops import _C
from tests.support.kernel_calls import IN_PLACE, INPUTS, OUTPUTS, each_kernel, valid_calls
from tests.support.producers import Exporter, LegacyExporter
from tests.support.refusals import assert_refused, reference_counts

PRODUCERS = {"numpy": lambda array: array, "torch": torch.from_numpy, "dlpack": Exporter, "legacy": LegacyExporter}
# They read some of their outputs.
UPDATING = ("fp8_cast", "fp8_cast_weight", "fp8_gate_forward", "fp8_gate_backward", "fp8_update_scales")

each_producer = pytest.mark.parametrize("wrap", PRODUCERS.values(), ids=PRODUCERS)


def valid_arguments(kernel):
    """Those of a real call, as fresh NumPy arrays. Outputs hold their right answers."""
    return [arg.detach().numpy().copy() if torch.is_tensor(arg) else arg for arg in valid_calls()[kernel]]


def positions(kernel, roles):
    """Of the arguments that the valid call gives."""
    rows = zip(_C.KERNELS[kernel], valid_calls()[kernel], strict=True)
    return [(index, row[0]) for index, (row, value) in enumerate(rows) if row[1] in roles and value is not None]


def wrapped(arguments, wrap):
    return [wrap(arg) if isinstance(arg, np.ndarray) else arg for arg in arguments]


def assert_each_refused(kernel, wrap, roles, spoil, errors, but=()):
    """Spoils each argument with one of `roles` in turn. No output may change, since nothing may be launched."""
    for index, name in positions(kernel, roles):
        if name in but:
            continue
        arguments = valid_arguments(kernel)
        outputs = [arguments[position] for position, _ in positions(kernel, OUTPUTS)]
        for output in outputs:
            output.fill(7)
        arguments[index] = spoil(arguments[index])
        assert_refused(getattr(_C, kernel), wrapped(arguments, wrap), name, errors)
        assert all((output == 7).all() for output in outputs)


@each_kernel
@each_producer
def test_every_producer_gets_the_same_answer_and_no_leak(kernel, wrap):
    arguments, expected = valid_arguments(kernel), valid_arguments(kernel)
    if kernel in UPDATING or positions(kernel, IN_PLACE):
        getattr(_C, kernel)(*expected)
    else:
        for index, _ in positions(kernel, OUTPUTS):
            arguments[index].fill(np.nan if arguments[index].dtype.kind == "f" else 249)
    given = wrapped(arguments, wrap)
    before = reference_counts(given)
    assert getattr(_C, kernel)(*given) is None
    assert reference_counts(given) == before
    for (name, *_), actual, wanted in zip(_C.KERNELS[kernel], arguments, expected, strict=True):
        if name not in ("partials", "scratch"):  # Working memory, of which a kernel uses what it needs.
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


@each_kernel
@each_producer
@pytest.mark.parametrize(
    "reshape",
    [lambda shape: (*shape[:-1], sum(shape[-1:]) + 3), lambda shape: (2, 2, *shape)],
    ids=["wider", "more_dimensions"],
)
def test_wrong_shape(kernel, wrap, reshape):
    def spoil(array):
        return np.ones(reshape(array.shape), array.dtype)

    of_any_length = {
        "cross_entropy_forward": ["logits"],
        "attention_mask": [],
        "causal_conv1d_forward": ["weight", "cu_seqlens"],
        "causal_conv1d_backward": ["cu_seqlens"],
        "four_bit_decode": ["codes", "scales", "scale_codes", "values"],
        "gradient_factor": ["sums"],
        "gradient_squares": ["gradient"],
        "nf4_encode": ["codes", "scales", "values"],
    }.get(kernel, ["history", "bounds"])
    assert_each_refused(kernel, wrap, INPUTS + OUTPUTS, spoil, ValueError, but=of_any_length)


@each_kernel
@each_producer
@pytest.mark.parametrize("dtype", ["float64", "int32", "uint8", "bool", "complex64"])
def test_unsupported_dtype(kernel, wrap, dtype):
    def spoil(array):
        is_right = array.dtype.kind == np.dtype(dtype).kind != "f"
        return np.ones(array.shape, "float32" if is_right else dtype)

    masks = [name for name, _, letter, _ in _C.KERNELS[kernel] if letter == "m" and dtype == "bool"]
    assert_each_refused(kernel, wrap, INPUTS + OUTPUTS, spoil, TypeError, but=masks)


@each_kernel
def test_dtypes_that_must_agree(kernel):
    letters = [row[2] for row in _C.KERNELS[kernel]]
    for index, name in positions(kernel, INPUTS + OUTPUTS):
        if letters[index] == "f" or letters.count(letters[index]) > 1:
            arguments = valid_arguments(kernel)
            arguments[index] = np.ones_like(arguments[index], np.float16)
            assert "float16" in assert_refused(getattr(_C, kernel), arguments, name, TypeError)


@each_kernel
@pytest.mark.parametrize("producer", ["numpy", "dlpack"])
def test_read_only_arrays_serve_as_inputs_but_not_as_outputs(kernel, producer):
    def read_only(array):
        array.flags.writeable = False
        return array

    assert_each_refused(kernel, PRODUCERS[producer], OUTPUTS, read_only, ValueError)
    arguments = valid_arguments(kernel)
    for index, _ in positions(kernel, INPUTS):
        read_only(arguments[index])
    getattr(_C, kernel)(*wrapped(arguments, PRODUCERS[producer]))


@each_kernel
def test_outputs_that_cannot_be_written_as_they_are(kernel):
    for index, name in positions(kernel, OUTPUTS):
        arguments = wrapped(valid_arguments(kernel), torch.from_numpy)
        output = arguments[index]
        spoiled = [torch._neg_view(output)] + [output.new_zeros(()).expand_as(output)] * (output.numel() > 1)
        for arguments[index] in spoiled:
            assert_refused(getattr(_C, kernel), arguments, name, ValueError)


@each_kernel
@pytest.mark.parametrize("value", [[1.0], "text", 3.0, object()], ids=lambda value: type(value).__name__)
def test_not_an_array(kernel, value):
    assert_each_refused(kernel, Exporter, INPUTS + OUTPUTS, lambda array: value, TypeError)


@each_kernel
def test_none_for_a_required_array(kernel):
    assert_each_refused(kernel, Exporter, ("in", "out", "in_out", "list_in", "list_out"), lambda array: None, TypeError)


@each_kernel
def test_an_optional_array_may_be_left_out_unless_another_needs_it(kernel):
    arrays = {name for _, name in positions(kernel, INPUTS + OUTPUTS)}
    for index, _ in positions(kernel, ("optional_in", "optional_out", "optional_in_out", "optional_list_in")):
        arguments = valid_arguments(kernel)
        arguments[index] = None
        try:
            getattr(_C, kernel)(*arguments)
        except ValueError as error:
            assert arrays.intersection(str(error).split())


@each_kernel
def test_wrong_scalars(kernel):
    assert_each_refused(kernel, Exporter, ("real", "integer", "integers", "choice"), lambda value: None, TypeError)
    assert_each_refused(kernel, Exporter, ("real", "integer"), lambda value: "1", TypeError)
    assert_each_refused(kernel, Exporter, ("real", "integer"), lambda value: 10**400, ValueError)
    assert_each_refused(kernel, Exporter, ("choice",), lambda value: value[:-1], ValueError)


@each_kernel
def test_wrong_number_of_arguments(kernel):
    arguments = valid_arguments(kernel)
    for given in ([], arguments[:-1], [*arguments, 0]):
        assert_refused(getattr(_C, kernel), given, kernel, TypeError)


@each_kernel
def test_numpy_arrays_that_c_cannot_read(kernel):
    def misaligned(array):
        return np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)

    numpy, roles = PRODUCERS["numpy"], INPUTS + OUTPUTS
    of_bytes = [name for name, _, letter, _ in _C.KERNELS[kernel] if letter == "b"]
    assert_each_refused(kernel, numpy, roles, misaligned, ValueError, but=of_bytes)
    assert_each_refused(kernel, numpy, roles, lambda a: a.astype(a.dtype.newbyteorder()), TypeError, but=of_bytes)


def _has_several_arrays(kernel):
    return sum(role in INPUTS + OUTPUTS for _, role, _, _ in _C.KERNELS[kernel]) > 1


@pytest.mark.parametrize(
    ("kernel", "other"),
    [(kernel, "meta") for kernel in sorted(_C.KERNELS)]
    + [
        pytest.param(kernel, "cuda", marks=pytest.mark.cuda)
        for kernel in sorted(filter(_has_several_arrays, _C.KERNELS))
    ],
)
def test_one_array_on_another_device(kernel, other):
    def move(array):
        return torch.from_numpy(array).to(other)

    assert_each_refused(kernel, torch.from_numpy, INPUTS + OUTPUTS, move, (ValueError, TypeError))


def test_the_stub_lists_the_exported_sizes():
    stub = Path(_C.__file__).with_name("_C.pyi").read_text()
    exported = {name for name, value in vars(_C).items() if isinstance(value, int)}
    assert exported == set(re.findall(r"^(\w+): int$", stub, re.M))
