"""AdamW's updates: against torch's, in bf16, with 8-bit moments, and for any layout."""

import math

import pytest
import torch

from fusedops import fp8
from fusedops.optim import AdamW
from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.optimizers import (
    FORMS,
    assert_same_training,
    master,
    moments,
    off_alignment,
    parameters,
    parameters_of,
    set_gradients,
    train,
)

each_form = pytest.mark.parametrize(("dtype", "bits"), FORMS.values(), ids=FORMS)


def filled(value, device, dtype=torch.bfloat16, shape=(2, 32)):
    weight = torch.nn.Parameter(torch.full(shape, value, dtype=dtype, device=device))
    weight.grad = torch.zeros_like(weight)
    return weight


def test_groups_a_scheduler_and_missing_gradients_follow_torch(kernel_device):
    def run(kind, dtype):
        weights = parameters(kernel_device, dtype)
        groups = [{"params": weights[::2], "betas": (0.0, 0.95), "eps": 1e-3}, {"params": weights[1::2], "lr": 3e-3}]
        optimizer = kind(groups, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        for step in range(6):
            set_gradients(weights, step)
            weights[-1 - step % 3].grad = None
            optimizer.step()
            scheduler.step()
        return [{"weight": each.detach(), **optimizer.state[each]} for each in weights]

    runs = run(AdamW, torch.float32), run(torch.optim.AdamW, torch.float32), run(torch.optim.AdamW, torch.float64)
    assert [each["step"].item() for each in runs[0]] == [each["step"].item() for each in runs[1]] == [6] * 6 + [4] * 3
    for name in ("weight", "exp_avg", "exp_avg_sq"):
        assert_accurate(*(torch.cat([each[name].flatten() for each in states]) for states in runs), name=name)


def test_decay_comes_before_the_update(device):
    weight = filled(1.0, device, torch.float32)
    weight.grad += 1
    AdamW([weight], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(weight, torch.full_like(weight, 0.85))


@pytest.mark.parametrize("bits", [32, 8])
def test_decay_does_not_round_away_in_bf16(device, bits):
    optimizer = AdamW([weight := filled(1.0, device)], lr=1e-2, weight_decay=1e-2, state_bits=bits)
    for _ in range(1000):
        optimizer.step()
    assert_same_bits(weight, torch.full_like(weight, 0.9999**1000))


@pytest.mark.parametrize("bits", [32, 8])
def test_bf16_gets_exactly_an_fp32_masters_updates(kernel_device, bits):
    narrow, wide = (
        train(AdamW(parameters(kernel_device, dtype), 1e-5, state_bits=bits), range(4))
        for dtype in (torch.bfloat16, torch.float32)
    )
    for ours, expected in zip(parameters_of(narrow), parameters_of(wide), strict=True):
        assert_same_bits(master(narrow, ours), expected)
        assert ((ours - expected).abs() <= (expected.bfloat16() - expected).abs()).all()


def test_a_weight_that_is_changed_from_outside_is_respected(device):
    (weight,) = parameters(device, torch.bfloat16, [(8, 256)])
    optimizer = train(AdamW([weight]), range(2))
    values = torch.tensor([0.0, -0.0, 3.0, -1e-20, 3e38, math.inf, -math.inf, math.nan], device=device).bfloat16()
    weight.data.copy_(values[:, None])
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    torch.testing.assert_close(weight.data, values[:, None].expand_as(weight), atol=0, rtol=0, equal_nan=True)
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.step()
    assert 0 < weight[:2].abs().max() < 2e-3


@each_form
def test_without_clipping_a_nan_reaches_its_own_weight_alone(device, dtype, bits):
    optimizer = AdamW([weight := filled(1.0, device, dtype)], state_bits=bits)
    weight.grad[0, 3] = math.nan
    optimizer.step()
    train(optimizer, [0])
    assert weight.isnan().nonzero().tolist() == [[0, 3]]


def test_a_step_with_codes_is_the_fp32_step_from_their_values(kernel_device):
    coded = train(AdamW(parameters(kernel_device), state_bits=8), range(2))
    plain = AdamW([torch.nn.Parameter(each.detach().clone()) for each in parameters_of(coded)])
    plain.load_state_dict(coded.state_dict())
    for ours, expected in zip(*(parameters_of(train(each, [2])) for each in (coded, plain)), strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-9, rtol=2e-7)
        assert ("codes" in coded.state[ours]) == (ours.ndim > 1)
        for index, pair in enumerate(zip(moments(coded.state[ours]), moments(plain.state[expected]), strict=True)):
            rounded, exact = (torch.nn.functional.pad(each.flatten(), (0, -each.numel() % 32)) for each in pair)
            largest = exact.view(-1, 32).abs().amax(1).repeat_interleave(32)
            one_step = (exact.abs() + largest / 247) / (16, 32)[index]
            assert ((rounded - exact).abs() <= one_step).all()


def test_codes_follow_moments_that_move_by_less_than_their_step(device):
    """Beside a steady value, the others' gradients stop. Codes that were rounded to nearest would stick."""
    states = []
    for bits in (8, 32):
        weight = filled(0.0, device, torch.float32, (256, 32))
        optimizer = AdamW([weight], betas=(0.99, 0.998), state_bits=bits)
        for step in range(600):
            weight.grad[:, 1:], weight.grad[:, 0] = 0.5 * (step < 400), 1
            optimizer.step()
        states.append([each[:, 1:].mean() for each in (*moments(optimizer.state[weight]), weight.detach())])
    torch.testing.assert_close(*states, atol=0, rtol=0.03)


def test_no_update_blows_up_beside_far_larger_gradients(device):
    weight = filled(0.0, device, torch.float32, (64, 32))
    optimizer = AdamW([weight], lr=1.0, eps=1e-20, weight_decay=0.0, state_bits=8)
    for step in range(50):
        set_gradients([weight], step)
        weight.grad *= torch.logspace(0, -9, 32, device=device)
        weight.data.zero_()
        optimizer.step()
        assert weight.abs().max() < 3


def test_the_state_of_bf16_takes_about_what_torchs_does(device):
    optimizer = train(AdamW(parameters(device, torch.bfloat16, [(64, 64), (20000,)]), state_bits=8), [0])
    for weight, state in optimizer.state.items():
        assert sum(each.nbytes for each in state.values()) == 4.25 * weight.numel() + 4


@each_form
@pytest.mark.parametrize("layout", [off_alignment, lambda each: each.detach().t().contiguous().t()], ids=["odd", "t"])
@pytest.mark.parametrize("which", ["data", "grad"])
def test_layout_does_not_change_the_bits(device, dtype, bits, layout, which):
    shapes = [(5, 64), (33, 1001)]
    ours, expected = (AdamW(parameters(device, dtype, shapes), max_grad_norm=1.0, state_bits=bits) for _ in range(2))
    for step in range(2):
        set_gradients(parameters_of(ours), step)
        for weight in parameters_of(ours):
            setattr(weight, which, layout(getattr(weight, which)))
        ours.step()
    assert_same_training(ours, train(expected, range(2)))
    assert_same_bits(ours.grad_norm, expected.grad_norm)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16])
def test_a_broadcast_gradient_of_another_dtype(device, kind):
    ours, expected = (AdamW(parameters(device, torch.bfloat16, [(9, 1024)]), max_grad_norm=1.0) for _ in range(2))
    (weight,), (twin,) = parameters_of(ours), parameters_of(expected)
    row = torch.arange(1024, device=device) % 7 - 3
    weight.grad_dtype = kind
    weight.grad, twin.grad = row.to(kind).expand_as(weight), row.to(twin).repeat(9, 1)
    ours.step()
    expected.step()
    assert_same_training(ours, expected)


def test_many_tensors_of_every_form_step_as_each_does_alone(kernel_device):
    def groups():
        weights = parameters(kernel_device, shapes=[(1 + index % 5, 37) for index in range(300)])
        forms = list(FORMS.values()) * 75
        made = [
            {"params": [torch.nn.Parameter(each.detach().to(dtype))], "state_bits": bits, "lr": 1e-5 * index}
            for index, (each, (dtype, bits)) in enumerate(zip(weights, forms, strict=True))
        ]
        set_gradients([group["params"][0] for group in made], 0)
        return made

    (together := AdamW(groups(), max_grad_norm=math.inf)).step()
    for weight, group in zip(parameters_of(together), groups(), strict=True):
        (alone := AdamW([group])).step()
        assert_same_bits(master(together, weight), master(alone, group["params"][0]))
        assert together.state[weight]["step"] == 1
    exact = torch.cat([each.grad.double().flatten() for each in parameters_of(together)]).norm()
    assert_accurate(together.grad_norm, exact.float(), exact)


def test_a_closure_runs_with_gradients_and_autograd_sees_the_update(device):
    optimizer = AdamW([weight := filled(1.0, device)], lr=0.5)
    earlier = weight.square().sum()

    def closure():
        (loss := weight.sum()).backward()
        return loss

    assert optimizer.step(closure) == 64 and (weight < 0.6).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_an_fp8_parameter_keeps_its_updates(device):
    (values,) = parameters(device, torch.bfloat16, [(32, 32)])
    weight = torch.nn.Parameter(fp8.Fp8Tensor.quantize(values.detach()))
    twin = torch.nn.Parameter(weight.dequantize().detach().clone())
    optimizer = AdamW([weight, twin], lr=1e-4)
    for step in range(3):
        set_gradients([twin], step)
        weight.grad = twin.grad
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(weight.dequantize(), twin)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"betas": (0.9, 1)},
        {"betas": (0.9,)},
        {"eps": -1},
        {"weight_decay": math.inf},
        {"max_grad_norm": 0},
        {"max_grad_norm": 2.0},
        {"state_bits": 16},
        {"amsgrad": True},
        {"maximize": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(options):
    optimizer = AdamW([filled(1.0, "cpu")])
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": [filled(1.0, "cpu")], **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_bad_parameters_and_gradients_are_refused_before_any_update(device):
    for dtype in (torch.float16, torch.float64):
        with pytest.raises(TypeError, match=f"parameter 0 has dtype {dtype}"):
            AdamW([filled(1.0, device, dtype)])
    first, second = filled(1.0, device), filled(1.0, device)
    for twin in (first, torch.nn.Parameter(first.data)):
        with pytest.raises(ValueError, match="given twice, or two parameters share memory"):
            AdamW([first, twin])
    (optimizer := AdamW([first, second], lr=0.0)).step()
    optimizer.param_groups[0]["lr"] = 10.0
    second.grad = second.grad.to_sparse()
    with pytest.raises(TypeError, match="must be dense"):
        optimizer.step()
    second.data, second.grad = second.data.float(), None
    second.grad = torch.zeros_like(second)
    with pytest.raises(ValueError, match="parameter has dtype float32, so it must have no remainder"):
        optimizer.step()
    assert (first == 1).all() and optimizer.state[first]["step"] == 1


def test_parameters_may_touch_or_interleave_but_not_overlap():
    values = torch.ones(4, 4)
    for parts in (values.chunk(2, 0), values.chunk(2, 1)):
        AdamW(map(torch.nn.Parameter, parts))
    with pytest.raises(ValueError, match="share memory"):
        AdamW(map(torch.nn.Parameter, (values[2:], values[:3])))


def test_a_variant_that_is_turned_on_later_is_refused():
    optimizer = AdamW([filled(1.0, "cpu")])
    optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize"):
        optimizer.step()


@pytest.mark.cuda
def test_a_captured_step_replays_on_new_gradients():
    ours, expected = (AdamW(parameters("cuda", torch.bfloat16), max_grad_norm=1.0, state_bits=8) for _ in range(2))
    train(ours, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for step in (1, 2):
        set_gradients(parameters_of(expected), step)
        for weight, twin in zip(parameters_of(ours), parameters_of(expected), strict=True):
            weight.grad.copy_(twin.grad)
        graph.replay()
    assert_same_training(ours, train(expected, range(3)))


@pytest.mark.cuda
def test_offsets_past_two_to_the_31(whole_gpu):
    weight = filled(1.0, "cuda", shape=(2**21 + 1, 1024))
    weight.grad[-1] = 3
    (optimizer := AdamW([weight], lr=0.5, weight_decay=0.0, max_grad_norm=1.0, state_bits=8)).step()
    assert optimizer.grad_norm == 96 and (weight[-1] == 0.5).all()
    assert [each.item() for each in weight.detach()[:-1].aminmax()] == [1, 1]
