"""Windows on arrays, and many calls of one kernel at once, as the binding takes them."""

import numpy as np
import pytest
import torch

from fusedops import _C
from fusedops.arrays.backend import ALL
from tests.support.accuracy import assert_same_bits
from tests.support.producers import Described, Exporter
from tests.support.refusals import assert_refused, reference_counts

SLICES = [ALL, slice(2, 5), slice(-3, None), slice(4, 99), slice(5, 2)]


def copy(source, target):
    """The arguments with which `lora_slots` copies."""
    return source, target, 99, 1.0, False


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(7, 9), (2, 7, 9)], ids=str)
def test_a_window_is_the_view(device, shape, transposed):
    source = torch.randn(*shape, 2, device=device)[..., 1]
    for rows in SLICES:
        for columns in SLICES:
            view = source[..., rows, columns].mT if transposed else source[..., rows, columns]
            read, written, expected = torch.empty_like(view), torch.zeros_like(source), torch.zeros_like(source)
            _C.lora_slots(*copy((source, rows, columns, transposed), read))
            _C.lora_slots(*copy(view, (written, rows, columns, transposed)))
            expected[..., rows, columns] = source[..., rows, columns]
            assert_same_bits(read, view)
            assert_same_bits(written, expected)


@pytest.mark.parametrize("wrap", [np.asarray, Exporter])
def test_a_window_on_an_array_that_runs_backwards(wrap):
    source, target = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1, ::-1], np.empty((2, 2), np.float32)
    _C.lora_slots(*copy((wrap(source), slice(1, 3), slice(2, 4), True), wrap(target)))
    np.testing.assert_array_equal(target, source[1:, 2:].T)


@pytest.mark.parametrize(
    ("window", "error"),
    [
        ((torch.ones(4), ALL, ALL, False), ValueError),
        ((torch.ones(1, 1, 1, 2, 2), ALL, ALL, False), ValueError),
        ((torch.ones(4, 2), slice(0, 4, 2), ALL, False), ValueError),
        ((torch.ones(2, 2), ALL, ALL, None), TypeError),
        ((torch.ones(2, 2), ALL, 1, False), TypeError),
        (((torch.ones(2, 2), ALL, ALL, False), ALL, ALL, False), TypeError),
    ],
)
def test_bad_windows(window, error):
    assert_refused(_C.lora_slots, copy(window, torch.empty(2, 2)), "terms", error)


@pytest.mark.parametrize("lie", [{"shape": (2, -2)}, {"shape": (2**62, 2**62)}, {"strides": (2**62, 1)}], ids=str)
def test_a_window_on_an_impossible_array(lie):
    window = Described(torch.ones(2, 2), **lie), slice(2), slice(2), False
    assert_refused(_C.lora_slots, copy(window, Described(torch.empty(2, 2))), "terms", ValueError)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [0, 1, 8, 21])
def test_each_call_has_its_own_shapes_and_dtypes(device, count):
    dtypes = torch.float32, torch.bfloat16, torch.float16
    sources = [torch.randn(i * i % 50 * 9, 1 + i % 5, device=device) for i in range(1, count + 1)]
    sources += [torch.empty(2**36, 0, device=device)]
    targets = [torch.empty_like(each, dtype=dtypes[i % 3]) for i, each in enumerate(sources)]
    calls = [*map(copy, sources, targets)]
    before = reference_counts([*calls, *sources, *targets])
    _C.launch_each(_C.lora_slots, calls)
    assert reference_counts([*calls, *sources, *targets]) == before
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(target, source.to(target.dtype))


def test_a_kernel_that_shares_no_launches(device):
    xs = [torch.randn(rows, 8, device=device) for rows in (3, 0, 5)]
    ys = [torch.empty_like(x) for x in xs]
    _C.launch_each(_C.gather_rows, ((x, None, None, y) for x, y in zip(xs, ys, strict=True)))
    assert all(map(torch.equal, xs, ys))


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (copy(torch.ones(3, 2), torch.empty(2, 2)), ValueError, "slots has 2 rows but terms has 3"),
        (copy(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32)), TypeError, "different libraries"),
        (copy(torch.ones(2, 2), torch.empty(2, 2))[:-1], TypeError, "takes 5 arguments but got 4"),
        (None, TypeError, "must be a tuple"),
    ],
)
def test_one_bad_call_stops_them_all(last, error, message):
    target = torch.zeros(2, 2)
    with pytest.raises(error, match=message):
        _C.launch_each(_C.lora_slots, [copy(torch.ones(2, 2), target), last])
    assert not target.any()


@pytest.mark.cuda
def test_all_calls_share_a_device():
    calls = [copy(torch.ones(2, 2, device=device), torch.empty(2, 2, device=device)) for device in ("cuda", "cpu")]
    with pytest.raises(ValueError, match="is on device cpu"):
        _C.launch_each(_C.lora_slots, calls)


@pytest.mark.parametrize("function", [_C.grouped_gemm, _C.get_portable, len, getattr(_C, min(_C.CHECKS))])
def test_only_a_kernel_without_lists(function):
    with pytest.raises(TypeError, match="needs a kernel that takes no lists"):
        _C.launch_each(function, [])


def test_a_flat_argument_takes_any_contiguous_shape_and_no_other(device):
    sums = torch.empty(1, device=device)
    for shape in ((), (6,), (1, 2, 1, 3, 1, 2)):
        _C.gradient_squares(values := torch.ones(shape, device=device), sums)
        assert sums == values.numel()
    with pytest.raises(ValueError, match=r"gradient has shape \[3, 2\] and strides \[1, 3\] but must be contiguous"):
        _C.gradient_squares(torch.ones(2, 3, device=device).T, sums)
