"""grouped_linear's own cases. tests/ops/test_linear_ops.py has those that it shares with other ops."""

from functools import partial

import numpy as np
import pytest
import torch

import fusedops
from fusedops.kernel_config import CANDIDATES
from tests.support.accuracy import assert_accurate, assert_same_bits, assert_same_results, run
from tests.support.draws import Draw
from tests.support.linear_ops import GROUPED_LINEAR, drawn_size, drawn_weight
from tests.support.memory import recorded_launches
from tests.support.ops import check, each_dtype, random_grads, with_trainable
from tests.support.refusals import assert_refused

sample = GROUPED_LINEAR.sample


def ones(ends, rows, inputs, outputs, device):
    """Inputs in bf16, with no bias, and a gradient."""
    x, weight, dy = (
        torch.ones(shape, dtype=torch.bfloat16, device=device)
        for shape in ((rows, inputs), (len(ends), outputs, inputs), (rows, outputs))
    )
    offsets = torch.tensor(ends, device=device)
    return {"x": x.requires_grad_(), "weight": weight.requires_grad_(), "offsets": offsets}, [dy]


@pytest.mark.parametrize("seed", range(27))
def test_random_groups_and_layouts(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    inputs, outputs, groups = drawn_size(draw), drawn_size(draw), draw.choice((1, 2, 3, 8, 33))
    rows = draw.randint(32, 3000 if kernel_device == "cuda" else 200)
    places = [0, rows, *(draw.randint(0, rows) for _ in range(groups))]  # Drawn with repeats, so some groups are empty.
    ends = sorted([draw.randint(32, rows), *draw.choices(places, k=groups - 1)])
    given = {
        "x": draw.tensor((rows, inputs)),
        "weight": drawn_weight(draw, (groups, outputs, inputs)),
        "offsets": torch.tensor(ends, dtype=draw.choice((torch.int32, torch.int64)), device=kernel_device),
        "bias": draw.tensor((groups, outputs)) if draw.chance(0.5) else None,
    }
    draw.check(GROUPED_LINEAR, given)


@pytest.mark.parametrize(("scale", "width"), [(1, 3), (128, 256)])
def test_an_idle_group_gets_a_zero_gradient(kernel_device, scale, width):
    inputs, grads = ones([2 * scale, 2 * scale, 3 * scale], 3 * scale, width, width, kernel_device)
    dweight = check(GROUPED_LINEAR, inputs, grads).ours["dweight"]
    assert [each.unique().tolist() for each in dweight] == [[2 * scale], [0], [scale]]


def test_unaligned_sizes(kernel_device):
    y = check(GROUPED_LINEAR, *ones([3], 3, 17, 5, kernel_device)).ours["out0"]
    assert y.unique().tolist() == [17]


@pytest.mark.parametrize("width", [10, 64])
@pytest.mark.parametrize("last", [0, 131])
def test_rows_past_the_last_group_give_zeros_whatever_they_hold(kernel_device, width, last):
    inputs = sample(300, width, torch.bfloat16, kernel_device)
    inputs["offsets"] = torch.tensor([0, last // 2, last, last], device=kernel_device)
    grads = random_grads(GROUPED_LINEAR, inputs)
    expected = check(GROUPED_LINEAR, inputs, grads).ours
    inputs["x"].detach()[last:] = grads[0][last:] = torch.nan
    assert_same_results(run(fusedops.grouped_linear, inputs, grads), expected)
    assert not expected["out0"][last:].any() and not expected["dx"][last:].any()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_weight_s_gradient_has_its_strides(kernel_device, transposed):
    inputs = sample(150, 72, torch.bfloat16, kernel_device)
    if transposed:
        inputs["weight"] = inputs["weight"].detach().mT.contiguous().mT.requires_grad_()
    assert check(GROUPED_LINEAR, inputs).ours["dweight"].stride() == inputs["weight"].stride()


@each_dtype
@pytest.mark.parametrize("width", [18, 72])
def test_main_grad_accumulates_in_fp32(kernel_device, dtype, width):
    inputs = sample(150, width, dtype, kernel_device)
    (dy,) = random_grads(GROUPED_LINEAR, inputs)
    start = torch.randn_like(inputs["weight"], dtype=torch.float32)
    main_grad = start.clone()
    outputs = [fusedops.grouped_linear(*inputs.values(), main_grad=main_grad) for _ in range(2)]
    torch.autograd.backward(outputs, [dy, dy])
    assert inputs["weight"].grad is None and inputs["x"].grad is not None

    def widened(dtype):
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}, [dy.to(dtype)]

    eager, exact = (
        start + 2 * run(GROUPED_LINEAR.reference, *widened(d))["dweight"] for d in (torch.float, torch.double)
    )
    wide, grads = widened(torch.float64)
    assert_accurate(main_grad, eager, exact, start.abs() + 2 * GROUPED_LINEAR.terms(grads, *wide.values())["dweight"])


def test_main_grad_under_compile_and_autocast(device):
    torch.compiler.reset()
    inputs = sample(40, 32, device=device)
    main_grads = [torch.ones_like(inputs["weight"]) for _ in range(2)]
    compiled = torch.compile(fusedops.grouped_linear, fullgraph=True, backend="aot_eager")
    for function, main_grad in zip((fusedops.grouped_linear, compiled), main_grads, strict=True):
        with torch.autocast(device, torch.bfloat16):
            function(*inputs.values(), main_grad=main_grad).sum().backward()
    assert_same_bits(*main_grads)
    assert (main_grads[0] != 1).any() and inputs["weight"].grad is None


@pytest.mark.parametrize(
    ("trained", "kernel"),
    [("x", "grouped_gemm"), ("weight", "grouped_weight_gradient"), ("bias", "grouped_bias_gradient")],
)
def test_one_launch_for_each_result(device, trained, kernel):
    inputs = with_trainable(sample(40, 32, device=device), [trained])
    with recorded_launches() as launches:
        fusedops.grouped_linear(*inputs.values(), main_grad=torch.zeros_like(inputs["weight"])).sum().backward()
    assert [name for name, _ in launches] == ["check_offsets", "grouped_gemm", kernel]


def test_every_configuration_gives_the_same_bits(device):
    inputs = sample(*((1500, 520) if device == "cuda" else (40, 32)), torch.bfloat16, device)
    grads = random_grads(GROUPED_LINEAR, inputs)
    expected = check(GROUPED_LINEAR, inputs, grads).ours
    for config in CANDIDATES:
        with recorded_launches() as launches:
            assert_same_results(run(fusedops.grouped_linear, inputs, grads, config=config), expected)
        assert [args[-4:-1] for _, args in launches[1:4]] == 3 * [(config.tile_columns, config.cluster, config.band)]


def test_the_function_s_apply_agrees(device):
    inputs = sample(40, 32, device=device)
    del inputs["bias"]
    grads = random_grads(GROUPED_LINEAR, inputs)
    applied = run(fusedops.autograd.GroupedLinearFunction.apply, inputs, grads)
    assert_same_results(applied, run(fusedops.grouped_linear, inputs, grads))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_numpy_arrays(dtype):
    inputs = sample(40, 18, dtype)
    grads = random_grads(GROUPED_LINEAR, inputs)
    x, weight, offsets, bias, dy = (tensor.detach().numpy() for tensor in (*inputs.values(), *grads))
    backward = partial(fusedops.ops.grouped_linear.backward, dy, x, weight, offsets)
    results = fusedops.grouped_linear(x, weight, offsets, bias), *backward()
    expected = run(fusedops.grouped_linear, inputs, grads)
    assert_same_results(dict(zip(expected, map(torch.from_numpy, results), strict=True)), expected)

    main_grad = np.zeros(weight.shape, np.float32)
    assert backward(main_grad=main_grad, needed=(False, True, False)) == (None, None, None)
    np.testing.assert_array_equal(main_grad.astype(weight.dtype), results[2])
    assert_refused(fusedops.grouped_linear, (x, weight, offsets), "main_grad", main_grad=main_grad)
    assert_refused(fusedops.ops.grouped_linear.backward, (dy[1:], x, weight, offsets), "dy")


FAULTS = {
    "x": (lambda t: t[0], lambda t: t[None], lambda t: t[:, 1:], torch.Tensor.double, lambda t: None),
    "weight": (lambda t: t[0], lambda t: t[..., 1:], lambda t: t[1:], torch.Tensor.half, lambda t: None),
    "offsets": (lambda t: t[1:], lambda t: t[None], torch.Tensor.float, torch.Tensor.tolist, lambda t: None),
    "bias": (lambda t: t[0], lambda t: t[:, 1:], torch.Tensor.half, lambda t: 1.0),
    "main_grad": (lambda t: t[1:], torch.Tensor.bfloat16, lambda t: t.to("meta"), lambda t: 1.0),
    "config": (lambda config: (128, 1, 4),),
}


@pytest.mark.parametrize("name", FAULTS)
def test_bad_input(device, name):
    good = sample(20, 16, device=device)
    main_grad = torch.zeros_like(good["weight"]) if name == "main_grad" else None
    good |= {"main_grad": main_grad, "config": fusedops.KernelConfig()}
    for fault in FAULTS[name]:
        *args, main_grad, config = (good | {name: fault(good[name])}).values()
        message = assert_refused(fusedops.grouped_linear, args, name, main_grad=main_grad, config=config)
        assert message.startswith("grouped_linear: ")
