"""FP8 parameters as tensors: what they hold, their views and copies, writes to them, and files."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.nn.functional import linear

from fusedops import fp8, nn
from fusedops.fp8 import Fp8Tensor, parameter
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_parameters import assert_same_bytes, draw_weight, each_layout, reloaded, rounded_as
from tests.support.fp8_reference import each_recipe

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def _layer(device, recipe, dtype=torch.bfloat16):
    with fp8.fp8_model_init(recipe=recipe):
        return nn.BatchedLinear(4, 64, 48, params_dtype=dtype, device=device)


@each_recipe
def test_one_byte_a_value(device, recipe):
    layer = _layer(device, recipe)
    weight = layer.weight0
    assert isinstance(weight, Parameter) and weight.requires_grad and weight.dtype == torch.bfloat16
    held = {name: each.untyped_storage().nbytes() for name, each in vars(weight).items() if torch.is_tensor(each)}
    assert held == {"codes": 96 * 64, "inverse_scales": 96 * 2 if recipe.mxfp8() else 2 * 4}
    assert type(layer.bias0) is Parameter
    file = io.BytesIO()
    torch.save(layer.state_dict()["weight0"], file)
    assert file.tell() < 1.5 * weight.numel()


@each_dtype
@each_layout
def test_values_are_the_nearest(device, blockwise, dtype):
    values = (torch.randn(12, 64) * torch.logspace(-2, 1, 12)[:, None]).to(dtype)
    weight = Fp8Tensor.quantize(values.to(device), gemms=3, blockwise=blockwise)
    parts = values.float().view(-1, 32 if blockwise else 4 * 64)
    amax = parts.abs().amax(1, keepdim=True)
    scales = torch.full_like(amax, 448) / amax
    scales = scales.log2().floor().exp2() if blockwise else scales
    codes = (parts * scales).to(torch.float8_e4m3fn)
    assert torch.equal(weight.codes.cpu(), codes.view(torch.uint8).view(12, 64))
    assert_same_bits(weight.dequantize().cpu(), (codes.float() * (1 / scales)).view(12, 64).to(dtype))


@each_recipe
def test_a_gemm_moves_to_a_linear_with_its_bytes(device, recipe):
    batched = _layer(device, recipe)
    before = batched.weight1.detach().clone()
    x = torch.randn(4, 8, 64, device=device).bfloat16()
    with fp8.fp8_autocast(fp8_recipe=recipe):
        together = batched(x, [8] * 4)
    for index in range(2):
        rows = slice(48 * index, 48 * (index + 1))
        single = nn.Linear(64, 48, params_dtype=torch.bfloat16, device=device)
        single.weight = Parameter(batched.weight1[rows].clone())
        noise = torch.rand_like(single.weight, dtype=torch.float32)
        assert (type(noise), noise.dtype, noise.shape) == (torch.Tensor, torch.float32, (48, 64))
        scales = before.inverse_scales[rows if recipe.mxfp8() else slice(index, index + 1)]
        assert_same_bytes(single.weight, Fp8Tensor(before.codes[rows], scales, before.dtype))
        assert dict(single.named_parameters())["weight"] is single.weight
        with fp8.fp8_autocast(fp8_recipe=recipe):
            assert torch.allclose(single(x[2 + index]), together[2 + index], atol=6e-3, rtol=6e-3)
    assert_same_bytes(batched.weight1, before)


VIEWS = {
    "a gemm": lambda w: w[6:],
    "rows of a gemm": lambda w: w[7:9],
    "rows of two": lambda w: w[4:8],
    "no rows": lambda w: w[3:3],
    "every other row": lambda w: w[::2],
    "rows of rows": lambda w: w[6:][1:4][1:],
    "a chunk": lambda w: w.chunk(2)[1],
    "a gemm of a stack": lambda w: w.view(2, 6, 40)[1],
    "one row": lambda w: w[7],
    "columns of a gemm": lambda w: w[6:][:, 3:35],
    "transposed": lambda w: w.T,
    "flat": lambda w: w.reshape(-1)[5:45],
}


@each_layout
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_follow_the_weight(device, blockwise, view):
    weight = draw_weight(device, blockwise)
    plain = weight.dequantize().detach().requires_grad_()
    for each in (weight, plain):
        view(each).square().sum().backward()
    assert_same_bits(weight.grad, plain.grad)
    with torch.inference_mode():
        assert torch.equal(view(weight), view(plain))
    with torch.no_grad():
        part = view(weight)
        assert torch.equal(reloaded(part), view(plain)) and torch.equal(copy.deepcopy(part), view(plain))
        weight.normal_()
        assert torch.equal(part, view(weight.dequantize()))


@each_layout
@torch.no_grad()
def test_assignments_round_to_nearest(device, blockwise):
    weight, values = draw_weight(device, blockwise), torch.randn(12, 40, device=device) * 1000
    assert weight.copy_(values) is weight
    assert_same_bytes(weight, rounded_as(weight, values))
    weight[6:] = values[:6] / 7
    assert_same_bytes(weight, rounded_as(weight, torch.cat([values[:6], values[:6] / 7])))
    weight.data = -values
    assert_same_bytes(weight, rounded_as(weight, -values))
    weight.data = other = draw_weight(device, not blockwise).detach()
    assert_same_bytes(weight, other)
    torch.nn.init.uniform_(weight, 2, 4)
    assert 1.9 < weight.min() < weight.max() < 4.1
    weight.data.zero_()
    assert not weight.any() and weight.requires_grad


LOST_WRITES = {
    "add_": lambda w: w.add_(1e-4),
    "through data": lambda w: w.data.mul_(0.999),
    "out": lambda w: torch.add(w, 1e-4, out=w),
    "foreach": lambda w: torch._foreach_add_([w], 1e-4),
    "one row": lambda w: w[0].zero_(),
    "columns": lambda w: w.__setitem__((slice(None), slice(3)), 0.0),
    "transposed": lambda w: w.T.normal_(),
    "shape": lambda w: w.t_(),
}


@each_layout
@pytest.mark.parametrize("write", LOST_WRITES.values(), ids=LOST_WRITES)
@torch.no_grad()
def test_a_write_that_would_be_lost_raises(device, blockwise, write):
    weight = draw_weight(device, blockwise)
    before = weight.clone()
    with pytest.raises(RuntimeError, match="FP8 weight"):
        write(weight)
    assert_same_bytes(weight, before)
    assert weight.shape == (12, 40)


@torch.no_grad()
def test_rows_that_share_a_scale_are_read_only_until_cloned(device):
    rows = draw_weight(device, False)[1:3]
    with pytest.raises(RuntimeError, match="shares its scale"):
        rows.detach().fill_(1)
    assert (rows.clone().fill_(1) == 1).all()


def test_missing_memory_is_an_error():
    ordinary = Parameter(torch.zeros(12, 40))
    ordinary.data = draw_weight("cpu", False).data
    with pytest.raises(RuntimeError, match=r"layer.weight = Parameter\(weight\)"):
        ordinary + 1


@each_dtype
@each_recipe
def test_layers_work_outside_fp8_autocast(device, recipe, dtype):
    layer = _layer(device, recipe, dtype)
    plain = nn.BatchedLinear(4, 64, 48, params_dtype=dtype, device=device)
    plain.load_state_dict(layer.state_dict())
    assert type(plain.weight0) is Parameter
    x, results = torch.randn(20, 64, device=device).to(dtype).requires_grad_(), []
    for each in (layer, plain):
        y = each(x, [3, 0, 9, 8])
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *each.parameters()])])
    for ours, expected in zip(*results, strict=True):
        assert type(ours) is torch.Tensor
        assert_same_bits(ours, expected)


@each_layout
def test_compiles_outside_fp8_autocast(device, blockwise):
    layer, x = nn.Linear(40, 12, device=device), torch.randn(3, 40, device=device)
    layer.weight = weight = draw_weight(device, blockwise)

    def both(x):
        return torch.cat([layer(x), linear(x, layer.weight[6:])], 1)

    results = [run(x) for run in (both, torch.compile(both, fullgraph=True, backend="aot_eager"))]
    assert_same_bits(*results)
    assert_same_bits(*(torch.autograd.grad(y.sum(), weight)[0] for y in results))


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "devices": lambda layer: copy.deepcopy(layer).cpu().share_memory().to(layer.weight0.device),
    "dtypes": lambda layer: copy.deepcopy(layer).float().bfloat16(),
}


@each_recipe
@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_copies_of_a_layer_keep_its_bytes(device, recipe, make):
    layer = _layer(device, recipe)
    layer.weight1.requires_grad_(False)
    other = make(layer)
    for ours, original in ((other.weight0, layer.weight0), (other.weight1, layer.weight1)):
        assert_same_bytes(ours, original)
        assert isinstance(ours, Parameter) and ours.codes.data_ptr() != original.codes.data_ptr()
        assert ours.device == ours.codes.device == ours.inverse_scales.device == original.device
        assert (ours.dtype, ours.requires_grad) == (original.dtype, original.requires_grad)


@each_recipe
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_keeps_the_bytes(device, recipe, assign):
    layer, other = _layer(device, recipe), _layer("meta", recipe)
    if not assign:
        other.to_empty(device=device)
    other.load_state_dict(reloaded(layer.state_dict(), map_location="cpu"), assign=assign)
    assert isinstance(other.weight1, Parameter)
    assert_same_bytes(other.weight1, layer.weight1)


@each_recipe
def test_an_ordinary_checkpoint_is_quantised(device, recipe):
    layer, plain = _layer(device, recipe), nn.BatchedLinear(4, 64, 48, params_dtype=torch.bfloat16)
    layer.load_state_dict(plain.state_dict())
    assert_same_bytes(layer.weight1, rounded_as(layer.weight1, plain.weight1))


def test_another_format_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parameter, "FORMAT_VERSION", 2)
        saved = pickle.dumps(draw_weight("cpu", False))
    with pytest.raises(ValueError, match="format version 2, but fusedops reads version 1"):
        pickle.loads(saved)


def test_bad_input():
    with pytest.raises(ValueError, match="12 rows cannot be shared evenly among 5 GEMMs"):
        Fp8Tensor.quantize(torch.ones(12, 4), gemms=5)
    with pytest.raises(ValueError, match=r"is a matrix, but the values have shape \[12\]"):
        Fp8Tensor.quantize(torch.ones(12))
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        _layer("cpu", None).double()
    with pytest.raises(TypeError, match=r"weight\.codes"):
        draw_weight("cpu", False).view(torch.uint8)
    with pytest.raises(ValueError, match=r"\[5\] do not make an FP8 weight"):
        reloaded(Fp8Tensor(torch.zeros(12, 4, dtype=torch.uint8), torch.ones(5), torch.float32))


@each_recipe
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_reaches_the_output(device, recipe, value):
    layer = _layer(device, recipe)
    values = layer.weight0.detach().dequantize()
    values[0, 0] = value
    with torch.no_grad(), fp8.fp8_autocast(fp8_recipe=recipe):
        layer.weight0.copy_(values)
        y = layer(values.new_ones(4, 64), [1, 1, 1, 1])
    assert y[0, 0].isnan() and y[1:].isfinite().all()
