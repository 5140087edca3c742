"""The raw kernels check every argument against their tables. `_valid_calls` must reach each of them."""

import contextlib
import dataclasses
import functools

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C
from fusedops.autograd.backend import DIRECT
from fusedops.ops import fp8, gate_pass, routing
from fusedops.ops.products import Gate
from tests.support.accuracy import run
from tests.support.memory import recorded_launches
from tests.support.ops import OPS, random_grads
from tests.support.producers import Exporter, LegacyExporter
from tests.support.product_checks import PRODUCT_KERNELS
from tests.support.product_draws import ProductDraw
from tests.support.refusals import assert_refused, reference_counts

INPUTS, OUTPUTS = ("in", "optional_in", "list_in", "optional_list_in"), ("out", "optional_out", "list_out")
PRODUCERS = {"numpy": lambda array: array, "torch": torch.from_numpy, "dlpack": Exporter, "legacy": LegacyExporter}

UPDATING = ("fp8_cast", "fp8_cast_weight", "fp8_update_scales")  # They read some of their outputs.

each_kernel = pytest.mark.parametrize("kernel", sorted(_C.KERNELS))
each_producer = pytest.mark.parametrize("wrap", PRODUCERS.values(), ids=PRODUCERS)


def _route_and_combine():
    x, weights = torch.randn(9, 8), torch.randn(9, 2)
    with_partials = dataclasses.replace(DIRECT, traced=True)
    routed = routing.route(with_partials, torch.randint(4, (9, 2)), weights, 4, needs_slots=True)
    rows = routing.gather_rows(DIRECT, x, routed.token_of_row, routed.scales)
    routing.combine(DIRECT, rows, routed.row_of_slot, routed.scales, torch.empty_like(x), addend=x)
    # Without dscales, for which no width is wrong.
    routing.weight_gradient(DIRECT, weights, routed.row_of_slot, None, x, x[:4], routed.offsets)


def _pass_through_a_gate():
    pre, gate = torch.randn(9, 16), Gate(layout="interleaved")
    gate_pass.backward(DIRECT, gate_pass.forward(DIRECT, pre, None, gate), pre, None, gate)


def _add_up_splits():
    offsets = torch.empty(3, dtype=torch.int32)
    DIRECT.kernels.split_offsets(torch.tensor([2, 3, 4]), offsets, 9)
    DIRECT.kernels.host_split_offsets([2, 3, 4], offsets, 9)


def _cast_and_multiply_fp8():
    x, weight, offsets = torch.randn(9, 16), torch.randn(2, 32, 16), torch.tensor([4, 9])
    scales, amax = torch.ones(2), torch.zeros(2)
    rows = fp8.cast(DIRECT, x, offsets, scales, amax, gather=torch.arange(9), transposed=True)
    codes, _, inverse_scales = fp8.cast_weight(DIRECT, weight, scales, amax, transposed=True)
    fp8.update_scales(DIRECT, amax[None], torch.zeros(1, 2, 4), scales[None], inverse_scales=inverse_scales[None])
    fp8.arrange_codes(DIRECT, codes, inverse_scales, transposed=True)
    fp8.dequantize(DIRECT, codes, inverse_scales, torch.float32)
    fp8.product(DIRECT, rows.codes, rows.inverse_scales, codes, inverse_scales, offsets, x.dtype, torch.randn(2, 32))
    fp8.weight_gradient(DIRECT, *rows[1:], *rows[1:], offsets, 9, torch.empty(2, 16, 16))
    # Without offsets, for which no length is wrong.
    fp8.round_blocks(DIRECT, x, None, x.dtype, gather=torch.arange(9), along_columns=True)
    fp8.round_weight_blocks(DIRECT, weight, x.dtype, along_columns=True)
    fp8.dequantize_blocks(DIRECT, *fp8.quantize_blocks(DIRECT, x), x.dtype)


def _take_losses():
    """With no padding and no ignored token, every element of every output is written."""
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 8), (64, 8), (64,)))
    labels, logged = torch.randint(8, (9,)), {"return_entropy": True, "return_predicted": True}
    fusedops.cross_entropy(hidden, labels, **logged)[0].backward()
    for chunk_tokens in (None, 3):
        fusedops.linear_cross_entropy(hidden, weight, labels, bias, chunk_tokens=chunk_tokens, **logged)[0].backward()


def _product_call(kernel):
    """Every row of every output is written."""
    fixed = dict.fromkeys(("gathered", "biased", "scaled", "separate", "all_outputs"), True)
    fixed |= dict.fromkeys(("scattered", "accumulate", "bad_indices", "workspace"), False)
    sizes = {"sizes": (4, 5), "rest": 0, "inputs": 8, "outputs": 16}
    call = getattr(ProductDraw(0, "cpu", **fixed, **sizes, dtype=torch.float32, layout="halves"), kernel)()
    arguments = [call[name] for name, *_ in _C.KERNELS[kernel]]
    arguments = [arg.contiguous() if torch.is_tensor(arg) else arg for arg in arguments]
    getattr(_C, kernel)(*arguments)
    return arguments


@functools.cache
def _valid_calls():
    with recorded_launches() as launches:
        for op in OPS:
            inputs = op.sample(9, 8)
            run(op.fused, inputs, random_grads(op, inputs))
        _route_and_combine()
        _cast_and_multiply_fp8()
        _add_up_splits()
        _pass_through_a_gate()
        _take_losses()
        DIRECT.kernels.lora_slots(torch.randn(9, 8), torch.empty(9, 2), 2, 0.5, False)
    return dict(launches) | {kernel: _product_call(kernel) for kernel in PRODUCT_KERNELS}


def valid_arguments(kernel):
    """Those of a real call, as fresh NumPy arrays. Outputs hold their right answers."""
    return [arg.detach().numpy().copy() if torch.is_tensor(arg) else arg for arg in _valid_calls()[kernel]]


def positions(kernel, roles):
    """Of the arguments that the valid call gives."""
    rows = zip(_C.KERNELS[kernel], _valid_calls()[kernel], strict=True)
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
    if kernel in UPDATING:
        getattr(_C, kernel)(*expected)
    else:
        for index, _ in positions(kernel, OUTPUTS):
            arguments[index].fill(np.nan if arguments[index].dtype.kind == "f" else 249)
    given = wrapped(arguments, wrap)
    before = reference_counts(given)
    assert getattr(_C, kernel)(*given) is None
    assert reference_counts(given) == before
    for (name, *_), actual, wanted in zip(_C.KERNELS[kernel], arguments, expected, strict=True):
        if name != "partials":  # Working memory, of which a kernel uses what it needs.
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

    of_any_length = ["logits"] if kernel == "cross_entropy_forward" else ["history"]
    assert_each_refused(kernel, wrap, INPUTS + OUTPUTS, spoil, ValueError, but=of_any_length)


@each_kernel
@each_producer
@pytest.mark.parametrize("dtype", ["float64", "int32", "uint8", "bool", "complex64"])
def test_unsupported_dtype(kernel, wrap, dtype):
    def spoil(array):
        is_right = array.dtype.kind == np.dtype(dtype).kind != "f"
        return np.ones(array.shape, "float32" if is_right else dtype)

    assert_each_refused(kernel, wrap, INPUTS + OUTPUTS, spoil, TypeError)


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
    assert_each_refused(kernel, Exporter, ("in", "out", "list_in", "list_out"), lambda array: None, TypeError)


@each_kernel
def test_leaving_out_an_optional_array_is_safe(kernel):
    for index, _ in positions(kernel, ("optional_in", "optional_out", "optional_list_in")):
        arguments = valid_arguments(kernel)
        arguments[index] = None
        with contextlib.suppress(ValueError):  # Some come only in pairs.
            getattr(_C, kernel)(*arguments)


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
