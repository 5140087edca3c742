"""Lists of arrays and of integers, as the raw kernels take them."""

import itertools

import pytest
import torch

from fusedops import _C
from fusedops.arrays.torch import DIRECT, DISPATCHED
from fusedops.ops import gemm
from tests.support.accuracy import assert_same_bits
from tests.support.producers import Exporter, LegacyExporter
from tests.support.refusals import assert_refused, reference_counts


def scattered(stack, batch, gap):
    """Copies of its parts, out of order in one buffer, each `gap` elements after the end of another."""
    parts = stack.split(batch)
    buffer = stack.new_zeros(len(parts), parts[0].numel() + gap)
    rows = (buffer[(index + 1) % len(parts), gap:] for index in range(len(parts)))
    return [row.view(part.shape).copy_(part) for row, part in zip(rows, parts, strict=True)]


def operands(device="cpu", dtype=torch.float32):
    x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in ((150, 24), (6, 40, 24), (6, 40)))
    return x, weight, torch.tensor([3, 3, 133, 134, 140, 150]).to(device), bias


@pytest.mark.sanitize
@pytest.mark.parametrize("backend", [DIRECT, DISPATCHED], ids=["direct", "dispatched"])
@pytest.mark.parametrize(("batch", "gap"), [(1, 0), (2, 8), (3, 1), (6, 0)])
def test_a_list_stands_for_its_stack(kernel_device, backend, batch, gap):
    x, weight, offsets, bias = operands(kernel_device, torch.bfloat16)
    # Small whole numbers have the same sums on every kernel, whichever the alignment selects.
    x, weight, bias = (each.round() for each in (x, weight, bias))
    y = gemm.grouped(DIRECT, x, weight, offsets, bias)
    dx = gemm.grouped(DIRECT, y, weight.mT, offsets)
    dweight = gemm.weight_gradient(DIRECT, y, x, offsets, torch.empty_like(weight))
    weights, biases, out = (scattered(each, batch, gap) for each in (weight, bias, weight))
    assert torch.equal(gemm.grouped(backend, x, weights, offsets, biases), y)
    rows = [each.flatten(0, 1) for each in weights]
    assert torch.equal(gemm.grouped(backend, y, (rows, batch, True), offsets, out=torch.empty_like(x)), dx)
    gemm.weight_gradient(backend, y, x, offsets, out)
    assert torch.equal(torch.cat(out), dweight)


@pytest.mark.parametrize("backend", [DIRECT, DISPATCHED], ids=["direct", "dispatched"])
@pytest.mark.parametrize("batch", [1, 6])
def test_a_list_takes_a_stacked_update(kernel_device, backend, batch):
    x, weight, offsets, _ = operands(kernel_device, torch.bfloat16)
    x, weight = x.round(), weight.round()  # Their sums are exact, however often they are rounded.
    update = x[:, 16:], weight[..., 16:]
    y = gemm.grouped(backend, x[:, :16], scattered(weight[..., :16], batch, 8), offsets, update=update)
    assert torch.equal(y, gemm.grouped(DIRECT, x, weight, offsets))


@pytest.mark.parametrize("wrap", [lambda array: array, Exporter, LegacyExporter], ids=["numpy", "dlpack", "legacy"])
def test_other_producers_and_no_leak(wrap):
    x, weight, offsets, bias = operands()
    y = torch.empty(150, 40)
    weights, biases = ([wrap(part[0].numpy()) for part in scattered(each, 1, 3)] for each in (weight, bias))
    before = reference_counts([weights, *weights, *biases])
    _C.grouped_gemm(
        wrap(x.numpy()), weights, wrap(offsets.numpy()), biases, *[None] * 4, wrap(y.numpy()), False, 0, 0, 0, False
    )
    assert reference_counts([weights, *weights, *biases]) == before
    assert_same_bits(y, gemm.grouped(DIRECT, x, weight, offsets, bias))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: [], "empty list"),
        (lambda parts: parts[1:], "has 5"),
        (lambda parts: parts * 50, "at most 256"),
        (lambda parts: [parts[0].expand(50, -1, -1)] * 6, "at most 256 groups"),
        (lambda parts: [*parts[1:], None], "not NoneType"),
        (lambda parts: [*parts[1:], parts[0].half()], "[5] has dtype float16"),
        (lambda parts: [*parts[1:], parts[0][1:]], "[5] has shape [39, 24]"),
        (lambda parts: [*parts[1:], parts[0][0]], "[5] has shape [24]"),
        (lambda parts: [*parts[1:], parts[0].T.contiguous().T], "[5] has strides [1, 40]"),
        (lambda parts: [*parts[1:], parts[0].numpy()], "different libraries"),
        (lambda parts: (parts, 0, False), "positive batch"),
        (lambda parts: (parts, 3, False), "40 rows"),
        (lambda parts: ([parts[0][None]], 1, False), "3 dimensions"),
    ],
)
def test_bad_lists(spoil, message):
    x, weight, offsets, _ = operands()
    arguments = x, spoil(list(weight)), offsets, *[None] * 5, torch.empty(150, 40), False, 0, 0, 0, False
    assert message in assert_refused(_C.grouped_gemm, arguments, "weight")


@pytest.mark.sanitize
@pytest.mark.parametrize("groups", [1, 31, 33, 256])
def test_splits_become_offsets(device, groups):
    splits = torch.randint(9, (groups,)).tolist()
    for kernel, given in ((_C.host_split_offsets, splits), (_C.split_offsets, torch.tensor(splits).to(device))):
        offsets = torch.empty(groups, dtype=torch.int32, device=device)
        kernel(given, offsets, sum(splits))
        assert offsets.tolist() == list(itertools.accumulate(splits))
