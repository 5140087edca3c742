"""Attention: known values, drawn cases, and what one document may do to another."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fusedops
from fusedops import _C
from fusedops.arrays.torch import backend_of
from fusedops.ops.attention import make_mask
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, assert_values, run
from tests.support.attention import ATTENTION, fused, reference, sample, sample_packed
from tests.support.draws import Draw
from tests.support.memory import guarded_allocations, recorded_launches
from tests.support.ops import check, each_dtype, each_half_dtype, randn, random_grads, trainable_mixes, with_trainable
from tests.support.producers import Described

each = pytest.mark.parametrize

# (q and k, v): each width that a kernel is built for, and those just past the one before.
WIDTHS = [(8, 8), (64, 64), (72, 72), (128, 128), (136, 64), (192, 128), (64, 136), (256, 256), (264, 264), (512, 512)]


def averaged(values, device, dtype=torch.bfloat16, width=8, boundaries=None, sink=None, **options):
    """With q = k = 0, each query averages the values that it sees. Returns one channel of each result, for dy = 1."""
    v = torch.tensor(values, dtype=dtype, device=device)[None, :, None, None].repeat(1, 1, 1, width).requires_grad_()
    inputs = {"q": torch.zeros_like(v).requires_grad_(), "k": torch.zeros_like(v).requires_grad_(), "v": v}
    inputs["sinks"] = None if sink is None else torch.tensor([sink], device=device, requires_grad=True)
    inputs["cu_seqlens"] = boundaries and torch.tensor(boundaries, dtype=torch.int32, device=device)
    with guarded_allocations():
        results = run(fused, inputs, [torch.ones_like(v)], **{"causal": True} | options)
    assert all((result == result[..., :1]).all() for result in results.values())
    return {name: result[..., 0].flatten().tolist() for name, result in results.items()}


@each_dtype
def test_documents_do_not_see_each_other(kernel_device, dtype):
    assert averaged([1, 3, 10, 20], kernel_device, dtype, boundaries=[0, 2, 4])["out0"] == [1, 2, 10, 15]


@each_dtype
def test_tokens_after_the_last_document_get_zeros(kernel_device, dtype):
    results = averaged([1, 3, 7], kernel_device, dtype, boundaries=[0, 2])
    assert results == {"out0": [1, 2, 0], "dq": [0, 0, 0], "dk": [0, 0, 0], "dv": [1.5, 0.5, 0]}


def test_empty_documents_at_every_width(kernel_device):
    for width in (*range(8, 257, 8), 512):
        assert averaged([7], kernel_device, width=width, boundaries=[0, 0, 1, 1])["out0"] == [7]


@each_dtype
def test_a_sink_takes_weight_and_has_a_gradient(kernel_device, dtype):
    results = averaged([2], kernel_device, dtype, sink=0.0)
    assert_values(torch.tensor(results["out0"] + results["dv"] + results["dsinks"]), [1, 0.5, -0.5 * 8])
    results = averaged([2, 4], kernel_device, dtype, sink=-math.inf, boundaries=[0, 1])
    assert (results["out0"], results["dsinks"]) == ([2, 0], [0])


def test_windows_and_key_ranges(kernel_device):
    values = [0, 6, 12, 24]
    assert averaged(values, kernel_device, window=2)["out0"] == [0, 3, 9, 18]
    assert averaged(values, kernel_device, window=2, causal=False)["out0"] == [3, 6, 14, 18]
    ranges = torch.tensor([[[0, 0], [1, 3], [1, 3], [1, 4]]], device=kernel_device)
    assert averaged(values, kernel_device, key_ranges=ranges, causal=False)["out0"] == [0, 9, 9, 14]
    assert averaged(values, kernel_device, key_ranges=ranges)["out0"] == [0, 6, 9, 14]


def draw_masks(draw, sequences, positions):
    """(cu_seqlens, options)."""
    options, cu_seqlens = {"causal": draw.chance(0.7)}, None
    if draw.chance(0.4):
        sequences, positions = 1, sequences * positions
        ends = sorted(draw.choice((0, positions, *draw.sample(range(positions), 4))) for _ in range(draw.randint(1, 9)))
        ends[-1] = max(ends[-1], positions - draw.choice((0, 0, 3, positions // 2)))
        cu_seqlens = torch.tensor([0, *ends], dtype=draw.choice((torch.int32, torch.int64)), device=draw.device)
    if draw.chance(0.3):
        options["window"] = draw.choice((1, 2, 16, 64, 65, 200))
    if draw.chance(0.25):
        firsts = torch.randint(-positions // 3, positions, (sequences, positions)).sort().values.clamp(min=0)
        ends = torch.randint(positions * 3 // 2, (sequences, positions)).sort().values.clamp(max=positions)
        options["key_ranges"] = torch.stack([firsts, ends.maximum(firsts)], -1).to(draw.device)
    return cu_seqlens, options


def check_drawn(seed, device, longest):
    draw = Draw(seed, device)
    width, v_width = WIDTHS[seed // 9 % len(WIDTHS)] if draw.fast else (draw.randint(5, 140), draw.randint(5, 140))
    sequences, (heads, kv_heads) = draw.randint(1, 3), draw.choice(((4, 4), (4, 2), (6, 2), (5, 1)))
    positions = draw.choice((draw.randint(17, longest), draw.randint(1, longest // 64) * 64 + draw.randint(-1, 1)))
    cu_seqlens, options = draw_masks(draw, sequences, positions)
    if "key_ranges" in options:
        options["key_ranges"] = options["key_ranges"].view(sequences, positions, 2)
    if draw.chance(0.3):
        options["softcap"] = draw.choice((2.0, 50.0))
    if draw.chance(0.3):
        options["scale"] = draw.uniform(0.3, 3) * width**-0.5
    sizes = {"q": (heads, width), "k": (kv_heads, width), "v": (kv_heads, v_width)}
    inputs = {name: draw.tensor((sequences, positions, *size)) for name, size in sizes.items()}
    sinks = draw.tensor((heads,)) if draw.chance(0.3) else None
    draw.check(ATTENTION, inputs | {"sinks": sinks, "cu_seqlens": cu_seqlens}, **options)


@each("seed", range(9 * len(WIDTHS)))
def test_drawn_cases(kernel_device, seed):
    check_drawn(seed, kernel_device, 900 if kernel_device == "cuda" else 70)


@pytest.mark.cuda
@each_half_dtype
@each(("width", "v_width"), WIDTHS)
def test_more_items_than_blocks(dtype, width, v_width):
    inputs = sample_packed(1500, width, dtype, "cuda", v_width=v_width, heads=16, kv_heads=8)
    assert_same_results(
        check(ATTENTION, inputs, grads := random_grads(ATTENTION, inputs), causal=True).ours,
        run(fused, inputs, grads, causal=True),
    )


def test_a_saturated_softmax_is_as_accurate_as_sdpa(kernel_device):
    def sdpa(*inputs, causal):
        by_head = [each.transpose(1, 2) for each in inputs]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

    x = torch.randn(1, 2, 32, 128, device=kernel_device).bfloat16().requires_grad_()
    op, inputs = SimpleNamespace(reference=sdpa, terms=ATTENTION.terms), dict.fromkeys("qkv", x)
    assert_results_accurate(op, run(fused, inputs, [x.detach()], causal=True), inputs, [x.detach()], causal=True)


@each("width", [64, 256])
def test_frozen_inputs_change_no_other_gradient(kernel_device, width):
    inputs = sample_packed(9, width, torch.bfloat16, kernel_device)
    grads = random_grads(ATTENTION, inputs)
    everything = run(fused, inputs, grads)
    for names in trainable_mixes(inputs):
        with guarded_allocations():
            results = run(fused, with_trainable(inputs, names), grads)
        assert_same_results(results, {name: everything[name] for name in ("out0", *(f"d{each}" for each in names))})


@each("spoilt", ["q", "k", "v", "dy"])
@each(("width", "v_width"), [(64, 64), (192, 128), (512, 512)])
def test_a_nan_stays_in_its_document(kernel_device, spoilt, width, v_width):
    inputs = sample(50, width, torch.bfloat16, kernel_device, v_width=v_width, sequences=1, heads=2, kv_heads=1)
    inputs |= {"sinks": None, "cu_seqlens": torch.tensor([0, 19, 30, 47], device=kernel_device)}
    (dy,) = random_grads(ATTENTION, inputs)
    clean = run(fused, inputs, [dy])
    target = (inputs | {"dy": dy})[spoilt].detach()
    target[:, 19:30] = target[:, 47:] = math.nan
    results = run(fused, inputs, [dy])
    assert results["dq"][:, 19:30].isnan().all()
    for name, result in results.items():
        assert_same_bits(result[:, :19], clean[name][:, :19], name=name)
        assert_same_bits(result[:, 30:], clean[name][:, 30:], name=name)


@each_dtype
@each("size", [8, 1e-3])
def test_large_and_small_scores(kernel_device, dtype, size):
    inputs = sample(70, 64, dtype, kernel_device)
    inputs |= {name: (inputs[name].detach() * size).requires_grad_() for name in "qk"}
    check(ATTENTION, inputs, causal=True)


@each("width", [7, 64, 512])
def test_a_sink_s_gradient_is_free_of_the_output_s_rounding(kernel_device, width):
    inputs = sample(70, width, torch.bfloat16, kernel_device) | {"sinks": randn(4, device=kernel_device)}
    grads = random_grads(ATTENTION, inputs)
    ours = run(fused, inputs, grads, causal=True)["dsinks"]
    exact = run(reference, {name: x.double() for name, x in inputs.items()}, [grads[0].double()], causal=True)["dsinks"]
    assert (ours - exact).norm() < torch.finfo(torch.bfloat16).eps / 100 * exact.norm()


@pytest.mark.cuda
def test_strides_that_tma_refuses():
    q, k, v = (each.detach() for each in sample(200, 64, torch.float16, "cuda").values())
    stored, y, log_sums = k.flip(0), torch.empty_like(q), q.new_empty(2, 4, 200, dtype=torch.float32)
    spans = make_mask(backend_of(q), q, True, None, None, None).spans
    given = [Described(each, device_type=2) for each in (q, v, spans, y, log_sums)]
    backwards = Described(stored, device_type=2, data=stored[-1].data_ptr(), strides=(-k.stride(0), *k.stride()[1:]))
    torch.cuda.synchronize()
    _C.attention_forward(given[0], backwards, given[1], None, 1 / 8, math.inf, given[2], None, *given[3:])
    torch.cuda.synchronize()
    with fusedops.portable_kernels():
        assert_same_bits(y, fused(q, k, v, causal=True))


@each(("sequences", "positions"), [(0, 5), (2, 0)])
def test_no_tokens(kernel_device, sequences, positions):
    inputs = sample_packed(positions, 8, torch.bfloat16, kernel_device, sequences=sequences)
    for given in (inputs, inputs | {"cu_seqlens": None}):
        with guarded_allocations():
            results = run(fused, given, [torch.ones_like(inputs["q"])])
        assert results["out0"].shape == inputs["q"].shape and not results["dsinks"].any()


def test_a_model_s_layout_is_read_in_place(device):
    q, k, v = torch.randn(2, 9, 8, 16).to(device, torch.bfloat16).split([4, 2, 2], 2)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    with recorded_launches() as launches:
        fusedops.attention(q, k, v, causal=True)
    assert [x.data_ptr() for x in dict(launches)["attention_forward"][:3]] == [x.data_ptr() for x in (q, k, v)]


def test_backward_uses_the_boundaries_that_were_checked(device):
    inputs = sample_packed(9, 8, torch.bfloat16, device)
    expected = run(fused, inputs, [torch.ones_like(inputs["q"])])
    y = fused(**inputs)
    inputs["cu_seqlens"].fill_(-1)
    y.sum().backward()
    assert_same_bits(inputs["k"].grad, expected["dk"])


def test_numpy_gives_torch_s_bits():
    inputs = sample_packed(9, 8)
    y = fused(**{name: each.detach().numpy() for name, each in inputs.items()}, causal=True)
    assert isinstance(y, np.ndarray)
    assert_same_bits(torch.from_numpy(y), fused(**inputs, causal=True))


def test_autocast(device):
    inputs = sample(9, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = fused(**inputs)
    assert_same_bits(y, fused(*(each.bfloat16() for each in inputs.values())))


@each(
    ("change", "message"),
    [
        (
            {"k": torch.ones(2, 9, 3, 8), "v": torch.ones(2, 9, 3, 8)},
            "4 heads, which must be a positive multiple of k's 3",
        ),
        ({"v": torch.ones(2, 9, 2, 513)}, "v has heads of 513 channels but must have 1 to 512"),
        ({"k": torch.ones(2, 8, 2, 8)}, "k has 8 positions but q has 9"),
        ({"sinks": torch.ones(2)}, "sinks has 2 heads but q has 4"),
        ({"window": 0}, "window is 0 but must be at least 1"),
        ({"scale": -1.0}, "scale is -1 but must be positive and finite"),
        ({"softcap": 0.0}, "softcap is 0 but must be positive"),
        ({"cu_seqlens": torch.tensor([1, 18])}, r"cu_seqlens\[0\] is 1, but they must start at 0"),
        ({"cu_seqlens": torch.tensor([0, 9, 8])}, r"cu_seqlens\[2\] is 8, .* never fall"),
        ({"cu_seqlens": torch.tensor([0, 2**32 + 1])}, r"cu_seqlens\[1\] is 4294967297, .* within the 18 tokens"),
        ({"key_ranges": torch.tensor([0, 10]).expand(2, 9, 2)}, r"key_ranges\[0, 0\] is not a range within the 9"),
        (
            {"key_ranges": torch.arange(9, 0, -1)[:, None].expand(2, 9, 2)},
            r"key_ranges\[0, 1\] .* before the one before",
        ),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=f"^attention: .*{message}"):
        fused(**sample(9, 8) | change)
