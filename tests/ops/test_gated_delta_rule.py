"""The gated delta rule: known values, drawn cases, and what one document may do to another."""

import math

import pytest
import torch

from fusedops import ops, portable_kernels
from tests.support.accuracy import assert_same_bits, assert_same_results, run
from tests.support.draws import Draw
from tests.support.gated_delta_rule import DECAY_GATE, GATED_DELTA_RULE, fused, repeating, sample, sample_packed
from tests.support.memory import guarded_allocations
from tests.support.ops import assert_repeatable, check, each_dtype, each_half_dtype, random_grads, with_trainable

each = pytest.mark.parametrize

# (q and k, v): every number of 64-channel boxes, whole and ragged.
WIDTHS = [(64, 64), (128, 128), (96, 192), (8, 256), (256, 72), (136, 16)]


def one_channel(values, device, dtype, g=0.0, boundaries=None):
    """With q = k = 1, beta = 0.5 and dy = 1."""
    v = torch.tensor(values, dtype=dtype, device=device).view(1, -1, 1, 1)
    filled = {"q": torch.ones_like(v), "k": torch.ones_like(v), "v": v}
    filled |= {"g": torch.full_like(v[..., 0], g), "beta": torch.full_like(v[..., 0], 0.5)}
    inputs = with_trainable(filled, filled) | {"cu_seqlens": boundaries and torch.tensor(boundaries, device=device)}
    with guarded_allocations():
        results = run(fused, inputs, [torch.ones_like(v)], scale=1.0)
    return {name: result.flatten().tolist() for name, result in results.items()}


@each_dtype
def test_the_state_does_not_cross_a_boundary(device, dtype):
    assert one_channel([2, 4, 8], device, dtype, boundaries=[0, 0, 2, 2, 3])["out0"] == [1, 2.5, 4]


@each_dtype
def test_tokens_after_the_last_document_get_zeros(device, dtype):
    results = one_channel([2, 4, *[math.nan] * 70], device, dtype, boundaries=[0, 2])
    assert results == {name: values + [0] * 70 for name, values in one_channel([2, 4], device, dtype).items()}


@each_dtype
@each("g", [-100, -math.inf])
def test_a_strong_decay_does_not_overflow(device, dtype, g):
    results = one_channel([2, 4, 8, 6, 2] * 13, device, dtype, g)
    assert results["out0"] == [1, 2, 4, 3, 1] * 13
    assert results["dv"] == [0.5] * 65 and all(abs(each) < 1e-30 for each in results["dg"])


@each_dtype
def test_the_gates_gradients(device, dtype):
    results = one_channel([2, 4], device, dtype)
    assert (results["dg"], results["dbeta"]) == ([0, 0.5], [3, 3])


def check_drawn(seed, device, longest):
    draw = Draw(seed, device)
    width, v_width = WIDTHS[seed // 9 % len(WIDTHS)] if draw.fast else (draw.randint(5, 140), draw.randint(5, 140))
    sequences, (heads, key_heads) = draw.randint(1, 2), draw.choice(((2, 2), (4, 2), (3, 1)))
    positions = draw.choice((draw.randint(17, longest), max(longest // 64 * 64, 20) + draw.randint(-1, 1)))
    options, cu_seqlens = {"normalize_qk": draw.chance(0.6)}, None
    if draw.chance(0.3):
        options["scale"] = draw.uniform(0.3, 3) * width**-0.5
    if draw.chance(0.5):
        tokens = sequences * positions
        ends = sorted(draw.choice((0, tokens, *draw.sample(range(tokens), 4))) for _ in range(draw.randint(1, 5)))
        ends[-1] = max(ends[-1], tokens - draw.choice((0, 0, 3, tokens // 2)))
        cu_seqlens = torch.tensor([0, *ends], dtype=draw.choice((torch.int32, torch.int64)), device=device)
    sizes = {"q": (key_heads, width), "k": (key_heads, width), "v": (heads, v_width)}
    inputs = {name: draw.tensor((sequences, positions, *size)) for name, size in sizes.items()}
    inputs |= {name: draw.tensor((sequences, positions, heads), draw.other_dtype()) for name in ("g", "beta")}
    # In place, by way of each element's one address, which keeps the drawn layouts.
    k, g, beta = (_stored(inputs[name]) for name in ("k", "g", "beta"))
    if not options["normalize_qk"]:
        k /= k.norm(dim=-1, keepdim=True) * 1.1
    g.abs_().mul_(-draw.choice((0, 0.01, 0.1, 1, 5)))
    beta.sigmoid_().mul_(draw.choice((1, 2)))
    draw.check(GATED_DELTA_RULE, inputs | {"cu_seqlens": cu_seqlens}, **options)


def _stored(x):
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]


@each("seed", range(9 * len(WIDTHS)))
def test_drawn_cases(device, seed):
    check_drawn(seed, device, 300 if device == "cuda" else 24)


@pytest.mark.cuda
@each("seed", range(0, 9 * len(WIDTHS), 2))
def test_drawn_cases_with_the_portable_kernels(seed):
    with portable_kernels():
        check_drawn(seed, "cuda", 300)


@pytest.mark.cuda
@each_half_dtype
@each(("width", "v_width"), [(128, 128), (256, 256)])
def test_long_documents_with_a_weak_decay(dtype, width, v_width):
    inputs = sample_packed(500, width, dtype, "cuda", v_width=v_width)
    inputs["g"] = (inputs["g"].detach().float() / 50).requires_grad_()
    check(GATED_DELTA_RULE, inputs, normalize_qk=True)
    assert_repeatable(GATED_DELTA_RULE, inputs, normalize_qk=True)


def alike(key, spread, beta, dtype, device):
    """Keys around one, with little decay, which makes a chunk's sums cancel."""
    inputs = sample(130, len(key), dtype, device, sequences=1, heads=2, key_heads=1)
    inputs["k"].detach().copy_(key + spread * torch.randn(inputs["k"].shape))
    inputs["g"].detach().div_(100)
    inputs["beta"].detach().fill_(beta)
    return inputs


@each_half_dtype
@each(("spread", "beta"), [(0, 0.5), (0, 0.97), (0, 1.94), (0.1, 0.97), (0.33, 1.94)])
def test_keys_that_are_alike(kernel_device, dtype, spread, beta):
    check(GATED_DELTA_RULE, alike(torch.randn(64), spread, beta, dtype, kernel_device), normalize_qk=True)


@each_half_dtype
@each("key", [[1.0], [0.5] * 4 + [0] * 12])
@each("beta", [0.5, 0.97, 1.5, 1.94])
def test_one_exact_key(kernel_device, dtype, key, beta):
    """Eager's recurrence has almost nothing to round here, so its error is at its least."""
    check(GATED_DELTA_RULE, alike(torch.tensor(key), 0, beta, dtype, kernel_device))


@each_half_dtype
@each(("width", "v_width"), WIDTHS)
def test_a_token_that_repeats_among_others(kernel_device, dtype, width, v_width):
    inputs = repeating(330 if kernel_device == "cuda" else 70, width, dtype, kernel_device, v_width=v_width)
    check(GATED_DELTA_RULE, inputs, normalize_qk=True)
    assert_repeatable(GATED_DELTA_RULE, inputs, normalize_qk=True)


@each_half_dtype
@each("spread", [0.1, 1.2, 9])
def test_queries_that_are_their_keys(kernel_device, dtype, spread):
    inputs = alike(torch.randn(64), spread, 1, dtype, kernel_device)
    check(GATED_DELTA_RULE, inputs | {"q": inputs["k"].detach().clone().requires_grad_()}, normalize_qk=True)


@each("rank", [8, 10, 16])
def test_keys_of_a_low_rank_with_a_beta_that_overshoots(kernel_device, rank):
    inputs = alike(torch.zeros(128), 1, 1.94, torch.bfloat16, kernel_device)
    q, k = inputs["q"].detach(), inputs["k"].detach()
    k[..., rank:] = 0
    q.copy_(0.6 * q / q.norm(dim=-1, keepdim=True) + 0.8 * k / k.norm(dim=-1, keepdim=True))
    check(GATED_DELTA_RULE, inputs, normalize_qk=True)


@each(("normalize_qk", "loss_scale"), [(False, 512), (True, 2048)])
def test_fp16_takes_the_loss_scale_that_eager_takes(kernel_device, normalize_qk, loss_scale):
    inputs = sample(130, 128, torch.float16, kernel_device, sequences=1, heads=2, key_heads=1)
    checked = check(GATED_DELTA_RULE, inputs, [loss_scale * torch.randn_like(inputs["v"])], normalize_qk=normalize_qk)
    assert all(result.isfinite().all() for result in checked.ours.values())


@each("scale", [0, -0.3, 1e-12, 1000])
def test_any_scale(kernel_device, scale):
    check(GATED_DELTA_RULE, sample(70, 64, torch.bfloat16, kernel_device, sequences=1), scale=scale)


def test_many_heads_to_a_key_head(kernel_device):
    check(GATED_DELTA_RULE, sample_packed(70, 8, torch.bfloat16, kernel_device, sequences=1, heads=18))


@pytest.mark.cuda
@each("axis", range(3))
def test_values_and_gradients_that_are_broadcast(axis):
    inputs = sample(200, 128, torch.bfloat16, "cuda")
    v, dy = (each.detach().narrow(axis, 0, 1).expand_as(each) for each in (inputs["v"], torch.randn_like(inputs["v"])))
    ours = run(fused, inputs | {"v": v.requires_grad_()}, [dy])
    assert_same_results(ours, run(fused, inputs | {"v": v.detach().contiguous().requires_grad_()}, [dy.contiguous()]))


@each_dtype
@each(("width", "v_width"), [(16, 8), (72, 136)])
def test_the_last_state_and_its_gradient(device, dtype, width, v_width):
    inputs = sample(70 if device == "cuda" or width < 64 else 17, width, dtype, device, v_width=v_width)
    check(GATED_DELTA_RULE, inputs, normalize_qk=True, keeps_state=True)


def test_a_gradient_for_the_last_state_alone(device):
    inputs = sample(9, 8, device=device) | {"cu_seqlens": None}
    dy, dstate = random_grads(GATED_DELTA_RULE, inputs, keeps_state=True)
    expected = check(GATED_DELTA_RULE, inputs, [dy * 0, dstate], keeps_state=True).ours
    assert_same_bits(torch.autograd.grad(fused(**inputs, keeps_state=True)[1], inputs["k"], dstate)[0], expected["dk"])


@each_dtype
@each(("rows", "heads"), [(0, 2), (1, 1), (700, 5)])
def test_the_decay_gate(device, dtype, rows, heads):
    inputs = DECAY_GATE.sample(rows, heads, dtype, device)
    inputs["x"].detach()[:, 1:5] = torch.tensor([-200, -30, 30, 200], device=device)[: max(rows - 1, 0), None]
    check(DECAY_GATE, inputs)
    assert_repeatable(DECAY_GATE, inputs)
    strided = inputs["x"].detach().permute(2, 1, 0).contiguous().permute(2, 1, 0)
    for name in inputs:
        check(DECAY_GATE, with_trainable(inputs | {"x": strided, "bias": inputs["bias"].float()}, [name]))


@each_dtype
def test_small_decays_after_a_vast_one(device, dtype):
    inputs = sample(140, 16, dtype, device, sequences=1)
    g = inputs["g"].detach().float() / 50
    g[:, ::23] = -1e4
    check(GATED_DELTA_RULE, inputs | {"g": g.requires_grad_()})


@pytest.mark.cuda
@pytest.mark.usefixtures("whole_gpu")
def test_offsets_past_2_to_the_31():
    inputs = sample(70, 64, torch.bfloat16, "cuda", sequences=1)
    expected = run(fused, inputs, grads := random_grads(GATED_DELTA_RULE, inputs))
    spread = torch.empty(1, 70, 2**25, dtype=torch.bfloat16, device="cuda")[..., :256].unflatten(2, (4, 64))
    assert_same_results(
        run(fused, inputs | {"v": spread.copy_(inputs["v"].detach()).requires_grad_()}, grads), expected
    )


def test_frozen_inputs_change_no_other_gradient(device):
    inputs = sample_packed(9, 16, torch.bfloat16, device)
    grads = random_grads(GATED_DELTA_RULE, inputs)
    everything = run(fused, inputs, grads)
    for name in ("q", "k", "v", "g", "beta"):
        with guarded_allocations():
            results = run(fused, with_trainable(inputs, [name]), grads)
        assert_same_results(results, {key: everything[key] for key in ("out0", f"d{name}")})


@each("spoilt", ["q", "k", "v", "g", "beta", "dy"])
def test_a_nan_stays_in_its_document(device, spoilt):
    inputs = sample(50, 16, torch.bfloat16, device, sequences=1)
    inputs["cu_seqlens"] = torch.tensor([0, 19, 30, 47], device=device)
    (dy,) = random_grads(GATED_DELTA_RULE, inputs)
    clean = run(fused, inputs, [dy], normalize_qk=True)
    target = (inputs | {"dy": dy})[spoilt].detach()
    target[:, 19:30] = target[:, 47:] = math.nan
    results = run(fused, inputs, [dy], normalize_qk=True)
    assert results["dq"][:, 19:30].isnan().all()
    for name, result in results.items():
        assert_same_bits(result[:, :19], clean[name][:, :19], name=name)
        assert_same_bits(result[:, 30:], clean[name][:, 30:], name=name)


@each(("sequences", "positions"), [(0, 5), (2, 0)])
def test_no_tokens(device, sequences, positions):
    inputs = sample_packed(positions, 8, torch.bfloat16, device, sequences=sequences)
    for given in (inputs, inputs | {"cu_seqlens": None}):
        results = run(fused, given, [torch.ones_like(inputs["v"])])
        assert results["out0"].shape == inputs["v"].shape and results["dg"].shape == inputs["g"].shape


def test_backward_uses_the_boundaries_that_forward_saw(device):
    inputs = sample_packed(9, 8, torch.bfloat16, device)
    expected = run(fused, inputs, [torch.ones_like(inputs["v"])])
    y = fused(**inputs)
    inputs["cu_seqlens"].fill_(-1)
    y.sum().backward()
    assert_same_bits(inputs["k"].grad, expected["dk"])


def test_numpy_gives_torch_s_bits():
    inputs = sample_packed(9, 8)
    expected = run(fused, inputs, grads := random_grads(GATED_DELTA_RULE, inputs))
    arrays = {name: each.detach().numpy() for name, each in inputs.items()}
    results = fused(**arrays), *ops.gated_delta_rule.backward(grads[0].numpy(), **arrays)
    assert_same_results(dict(zip(expected, map(torch.from_numpy, results), strict=True)), expected)


def test_autocast_leaves_the_gates_alone(device):
    q, k, v, g, beta = sample(9, 8, device=device).values()
    with torch.autocast(device, torch.bfloat16):
        y = fused(q, k, v, g, beta)
    assert_same_bits(y, fused(q.bfloat16(), k.bfloat16(), v.bfloat16(), g, beta))


@each(
    ("change", "message"),
    [
        (dict.fromkeys("qk", torch.ones(2, 9, 3, 8)), "v has 4 heads, which must be a positive multiple of k's 3"),
        ({"v": torch.ones(2, 9, 4, 257)}, "v has heads of 257 channels but must have 1 to 256"),
        ({"k": torch.ones(2, 8, 2, 8)}, "k has 8 positions but q has 9"),
        ({"g": torch.ones(2, 9, 2)}, "g has 2 heads but v has 4"),
        ({"scale": math.inf}, "scale"),
        ({"cu_seqlens": torch.tensor([0, 18]), "keeps_state": True}, "a state needs .* no cu_seqlens"),
        ({"cu_seqlens": torch.zeros(0, dtype=torch.int32)}, "cu_seqlens gives -1 documents"),
        ({"cu_seqlens": torch.tensor([1, 18])}, r"cu_seqlens\[0\] is 1, but they must start at 0"),
        ({"cu_seqlens": torch.tensor([0, 9, 8])}, r"cu_seqlens\[2\] is 8, .* never fall"),
        ({"cu_seqlens": torch.tensor([0, 2**32 + 1])}, r"cu_seqlens\[1\] is 4294967297, .* within the 18 tokens"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=f"^gated_delta_rule: .*{message}"):
        fused(**sample(9, 8) | change)
