"""Calls the FP8 kernels with poisoned, guarded outputs, and holds the results against torch's own conversions."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusedops.arrays.torch import DIRECT
from fusedops.ops import add_rms_norm, fp8, gated_activation, rms_norm
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_reference import E4M3, E5M2, Coded, assert_expected, expected_product, narrow, round_blocks
from tests.support.memory import guarded_allocations
from tests.support.references import gathered

FORMATS = {"e4m3": E4M3, "e5m2": E5M2}
each_format = pytest.mark.parametrize("format", FORMATS)
POISON = 0xFF  # What a guarded allocation starts as. No cast makes this code.
RUN = 128


def encode(values, scale, format):
    scaled = values.cpu().float() * scale
    return narrow(scaled, FORMATS[format]).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)


def decode(codes, format):
    return codes.cpu().view(FORMATS[format]).float()


def offsets_of(sizes, device, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def ranges_of(offsets, rows):
    return list(itertools.pairwise([0, *([rows] if offsets is None else offsets.tolist())]))


def place_of(group, begin):
    return (begin // RUN + group) * RUN


def scattered(stack):
    """As separate arrays, which are not evenly spaced."""
    later = [part.clone() for part in stack[1:]]
    return [stack[0].clone(), *later]


def _gathered_on_cpu(x, gather):
    return gathered(x.cpu(), None if gather is None else gather.cpu())


def _padded(codes):
    return F.pad(codes, (0, -codes.shape[-1] % 16))


def _assert_cast(result, codes, transposed, inverse_scales):
    for name, expected in {"codes": codes, "transposed": transposed, "inverse_scales": inverse_scales}.items():
        if getattr(result, name) is not None:
            assert_same_bits(getattr(result, name).cpu(), expected, name=name)


class _Scaling:
    """Delayed with `scales` that are not 0, and otherwise current. `shared` keeps one amax for all the groups."""

    def __init__(self, parts, scales, shared, format, device):
        amax = torch.stack([F.pad(part.float().abs().flatten(), (0, 1)).max() for part in parts])
        amax = amax.max()[None] if shared else amax
        before = torch.rand_like(amax) * 8
        self.amax = before.to(device, copy=True)
        self.expected_amax = amax = amax if scales is None else torch.maximum(amax, before)
        scales = torch.zeros(1) if scales is None else scales.cpu()
        overflowed = ~amax.isfinite() & (scales == 0)
        largest = torch.full_like(amax, torch.finfo(FORMATS[format]).max)
        current = torch.where(amax.isfinite() & (amax > 0), (largest / amax).nan_to_num(), 1)
        self.scales = torch.where(scales == 0, current, scales).expand(len(parts))
        self.inverse_scales = (1 / self.scales).masked_fill(overflowed, torch.nan)

    def check(self):
        assert_same_bits(self.amax.cpu(), self.expected_amax, name="amax")


def check_cast(x, offsets, scales, format, *, gather=None, shared=False, codes=True, transposed=True):
    values = _gathered_on_cpu(x, gather)
    ranges = ranges_of(offsets, len(values))
    scaling = _Scaling([values[begin:end] for begin, end in ranges], scales, shared, format, x.device)
    with guarded_allocations():
        outputs = {"codes": codes, "transposed": transposed}
        result = fp8.cast(DIRECT, x, offsets, scales, scaling.amax, format, gather=gather, **outputs)
    assert (result.codes is not None, result.transposed is not None) == (codes, transposed)
    by_rows = torch.full(_padded(values).shape, POISON, dtype=torch.uint8)
    by_columns = torch.full((x.shape[1], place_of(len(ranges), len(values))), POISON, dtype=torch.uint8)
    for group, (begin, end) in enumerate(ranges):
        expected, place = encode(values[begin:end], scaling.scales[group], format), place_of(group, begin)
        by_rows[begin:end] = _padded(expected)
        runs = F.pad(expected.T, (0, -len(expected) % RUN))
        by_columns[:, place : place + runs.shape[1]] = runs
    _assert_cast(result, by_rows, by_columns, scaling.inverse_scales)
    scaling.check()
    return result


def check_weight_cast(weight, scales, format, *, listed=False, shared=False, codes=True, transposed=True):
    scaling = _Scaling(weight.cpu(), scales, shared, format, weight.device)
    with guarded_allocations():
        given = scattered(weight) if listed else weight
        result = fp8.cast_weight(DIRECT, given, scales, scaling.amax, format, codes=codes, transposed=transposed)
    assert (result.codes is not None, result.transposed is not None) == (codes, transposed)
    expected = encode(weight, scaling.scales[:, None, None], format)
    _assert_cast(result, _padded(expected), _padded(expected.mT), scaling.inverse_scales)
    scaling.check()
    return result


def check_gate(gate, up, dy, activation, scales, *, format="e5m2", codes=True, transposed=True, warm=False):
    """Against the gate and the cast apart. `scales` are numbers or None, for the hidden values, dgate and dup."""

    def scalings():
        vector = functools.partial(torch.full, (1,), device=gate.device)
        return [(None if scale is None else vector(scale), vector(0.25)) for scale in scales]

    ours, theirs, options = scalings(), scalings(), {"transposed": transposed, "warm": warm}
    values = (
        gated_activation.forward(gate, up, activation),
        *gated_activation.backward(dy, gate, up, activation),
    )
    with guarded_allocations():
        results = [fp8.gate_forward(DIRECT, gate, up, activation, *ours[0], **options)]
        results += fp8.gate_backward(DIRECT, dy, gate, up, activation, ours[1:], format, codes=codes, **options)
        expected = [fp8.cast(DIRECT, values[0], None, *theirs[0], **options)]
        expected += [fp8.cast(DIRECT, values[at], None, *theirs[at], format, codes=codes, **options) for at in (1, 2)]
    for at, name in enumerate(("hidden", "dgate", "dup")):
        pairs = zip((*results[at], ours[at][1]), (*expected[at], theirs[at][1]), strict=True)
        for field, (result, wanted) in zip((*fp8.Cast._fields, "amax"), pairs, strict=True):
            assert (result is None) == (wanted is None), f"{name}'s {field}"
            if wanted is not None:
                assert_same_bits(result.cpu(), wanted.cpu(), name=f"{name}'s {field}")


def check_norm(x, residual, weight, scale=40.0, *, transposed=True, offset=0.0, weight_in_fp32=False):
    """Against the norm and the cast apart."""
    scales, expected_amax = torch.full((1,), scale, device=x.device), torch.zeros(1, device=x.device)
    options = {"offset": offset, "weight_in_fp32": weight_in_fp32}
    if residual is None:
        y, expected_sum = rms_norm.forward(x, weight, 1e-5, **options, dtype=x.dtype), None
    else:
        y, expected_sum = add_rms_norm.forward(x, residual, weight, 1e-5, **options, dtype=x.dtype)
    with guarded_allocations():
        summed = None if residual is None else DIRECT.empty(x, x.shape, x.dtype)
        cast, amax = fp8.norm_forward(
            DIRECT, x, residual, weight, summed, scales, 1e-5, **options, transposed=transposed
        )
        expected = fp8.cast(DIRECT, y, None, scales, expected_amax, transposed=transposed, warm=True)
    pairs = zip((*cast, amax, summed), (*expected, expected_amax, expected_sum), strict=True)
    for field, (result, wanted) in zip((*fp8.Cast._fields, "amax", "summed"), pairs, strict=True):
        assert (result is None) == (wanted is None), field
        if wanted is not None:
            assert_same_bits(result.cpu(), wanted.cpu(), name=field)


def check_arranging(codes, *, listed=False):
    scales = torch.rand(len(codes)) + 1
    given = codes, (1 / scales).to(codes.device)
    with guarded_allocations():
        given = (scattered(codes), scattered(given[1][:, None])) if listed else given
        result = fp8.arrange_codes(DIRECT, *given, transposed=True)
    _assert_cast(result, _padded(codes.cpu()), _padded(codes.cpu().mT), 1 / scales)


def check_dequantizing(codes, dtype, format):
    inverse_scales = torch.rand(len(codes)) + 0.1
    with guarded_allocations():
        values = fp8.dequantize(DIRECT, codes, inverse_scales.to(codes.device), dtype, format)
    assert_same_bits(values.cpu(), (decode(codes, format) * inverse_scales[:, None, None]).to(dtype))


def check_rounding(x, offsets, dtype, format, *, gather=None):
    values = _gathered_on_cpu(x, gather)
    with guarded_allocations():
        results = fp8.round_blocks(DIRECT, x, offsets, dtype, format, gather=gather, along_columns=True)
    by_rows, by_columns = (torch.full(values.shape, math.nan, dtype=dtype) for _ in range(2))
    for begin, end in ranges_of(offsets, len(values)):
        by_rows[begin:end] = _rounded(values[begin:end], format)
        by_columns[begin:end] = _rounded(values[begin:end].T, format).T
    assert_same_bits(results[0].cpu(), by_rows, name="along_rows")
    assert_same_bits(results[1].cpu(), by_columns, name="along_columns")


def _rounded(matrix, format):
    return round_blocks(matrix, FORMATS[format]) if matrix.numel() else matrix


def check_weight_rounding(weight, dtype, format, *, listed=False):
    with guarded_allocations():
        given = scattered(weight) if listed else weight
        by_rows, by_columns = fp8.round_weight_blocks(DIRECT, given, dtype, format, along_columns=True)
    for group, matrix in enumerate(weight.cpu()):
        assert_same_bits(by_rows[group].cpu(), _rounded(matrix, format).to(dtype), name="along_rows")
        assert_same_bits(by_columns[group].cpu(), _rounded(matrix.T, format).T.to(dtype), name="along_columns")


def check_block_codes(matrix, format):
    with guarded_allocations():
        codes, exponents = fp8.quantize_blocks(DIRECT, matrix, format)
        values = fp8.dequantize_blocks(DIRECT, codes, exponents, matrix.dtype, format)
    expected = _rounded(matrix.cpu(), format)
    units = (exponents.cpu().int() << 23).view(torch.float32).repeat_interleave(32, 1)[:, : matrix.shape[1]]
    assert_same_bits(decode(codes, format) * units, expected, name="codes")
    assert_same_bits(values.cpu(), expected.to(matrix.dtype), name="values")


def random_codes(shape, format):
    return encode(torch.randn(shape), 2.0, format)


class Operands:
    """Codes that torch laid out. Whatever the products must not read is NaN: other rows, and idle groups' weights."""

    def __init__(self, sizes, inputs, outputs, device, format="e4m3", *, rest=0, grouped=True, references_on=None):
        self.device, self.format, self.references_on = device, format, references_on or device
        self.rows, self.offsets = sum(sizes) + rest, offsets_of(sizes, device) if grouped else None
        self.ranges = ranges_of(self.offsets, self.rows)
        self.idle = torch.tensor(sizes) == 0
        self.scales = [(torch.rand(len(sizes)) / 8 + 0.01).masked_fill(self.idle, math.nan) for _ in range(2)]
        self.inputs, self.outputs = inputs, outputs

    def _on_device(self, first, second):
        return [each.to(self.device) for each in (first, self.scales[0], second, self.scales[1])]

    def _expected(self, group, first, second):
        first, second = first.to(self.references_on).view(FORMATS[self.format]), second.to(self.references_on)
        scales = [1.0 if self.idle[group] else each[group].item() for each in self.scales]
        return expected_product(Coded(first, scales[0]), Coded(second.view(E4M3), scales[1]))

    def _transposed(self, matrix):
        result = torch.full((matrix.shape[1], place_of(len(self.ranges), self.rows)), POISON, dtype=torch.uint8)
        for group, (begin, end) in enumerate(self.ranges):
            runs, place = F.pad(matrix[begin:end].T, (0, (begin - end) % RUN)), place_of(group, begin)
            result[:, place : place + runs.shape[1]] = runs
        return result

    def check_product(self, dtype, *, biased=False, listed=False, zero_rest=False, accumulate=False):
        """Returns the result, and a function that makes it again with other options."""
        groups, end = len(self.ranges), self.ranges[-1][1]
        x = random_codes((self.rows, self.inputs), self.format)
        weight = random_codes((groups, self.outputs, self.inputs), "e4m3")
        x[end:], weight[self.idle] = POISON, POISON
        bias = torch.randn(groups, self.outputs).to(self.device, dtype) if biased else None
        operands = *self._on_device(x, weight), self.offsets, dtype, scattered(bias) if listed else bias
        before = torch.randn(self.rows, self.outputs).to(dtype) if accumulate else None

        def again(**options):
            with guarded_allocations():
                if accumulate:
                    options |= {"accumulate": True, "out": DIRECT.empty(operands[0], before.shape, dtype).copy_(before)}
                return fp8.gemm(DIRECT, *operands, x_format=self.format, zero_rest=zero_rest, **options)

        y = again()
        parts = [self._expected(group, x[slice(*rows)], weight[group]) for group, rows in enumerate(self.ranges)]
        if biased:
            parts = [part.plus(addend) for part, addend in zip(parts, bias.to(self.references_on), strict=True)]
        if accumulate:
            parts = [
                part.plus(before[a:b].to(self.references_on)) for part, (a, b) in zip(parts, self.ranges, strict=True)
            ]
        assert_expected(y[:end].to(self.references_on), map(torch.cat, zip(*parts, strict=True)), "y")
        assert (y[end:] == 0 if zero_rest else y[end:].isnan()).all()
        return y, again

    def check_weight_gradient(self, dtype, *, accumulate=False, listed=False, by_columns=False):
        dy, x = random_codes((self.rows, self.outputs), self.format), random_codes((self.rows, self.inputs), "e4m3")
        operands = *self._on_device(self._transposed(dy), self._transposed(x)), self.offsets, self.rows
        before = torch.randn(len(self.ranges), self.outputs, self.inputs)

        def again(**options):
            with guarded_allocations():
                out = DIRECT.empty(operands[0], (before.mT if by_columns else before).shape, dtype)
                out = out.mT if by_columns else out
                if accumulate:
                    out.copy_(before)
                out = scattered(out) if listed else out
                fp8.weight_gradient(DIRECT, *operands, out, dy_format=self.format, accumulate=accumulate, **options)
            return torch.stack(out) if listed else out

        dweight = again()
        parts = [self._expected(group, dy[a:b].T, x[a:b].T) for group, (a, b) in enumerate(self.ranges)]
        if accumulate:
            parts = [part.plus(addend) for part, addend in zip(parts, before.to(self.references_on), strict=True)]
        assert_expected(dweight.to(self.references_on), map(torch.stack, zip(*parts, strict=True)), "dweight")
        return dweight, again
