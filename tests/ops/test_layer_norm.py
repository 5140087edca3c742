"""layer_norm and the LayerNorm module. test_norms.py has what all the norms share."""

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_same_results, run
from tests.support.compiler import compile_whole
from tests.support.draws import Draw
from tests.support.modules import check_module
from tests.support.ops import LAYER_NORM, check, each_dtype, each_size, randn, random_grads


@pytest.mark.parametrize("seed", range(600, 654))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    shape = draw.shape()
    parameters = {name: draw.parameter(shape[-1:], optional=True) for name in ("weight", "bias")}
    draw.check(LAYER_NORM, {"x": draw.tensor(shape), **parameters}, eps=draw.choice((1e-5, 0.1)))


@each_dtype
@each_size
@pytest.mark.parametrize("absent", [("weight",), ("bias",), ("weight", "bias")], ids="+".join)
def test_without_parameters(device, dtype, size, absent):
    check(LAYER_NORM, LAYER_NORM.sample(*size, dtype, device) | dict.fromkeys(absent))


@pytest.mark.parametrize("width", [123, 256, 4096])
def test_a_large_mean_does_not_swamp_the_variance(kernel_device, width):
    inputs = LAYER_NORM.sample(67, width, device=kernel_device)
    inputs["x"].detach().add_(1000)
    check(LAYER_NORM, inputs)


@pytest.mark.parametrize("width", [123, 4096])
def test_an_outlier_in_the_first_column(kernel_device, width):
    """The trap for a variance that is taken about the row's first value."""
    inputs = LAYER_NORM.sample(67, width, device=kernel_device)
    inputs["x"].detach()[:, 0] = 3000
    check(LAYER_NORM, inputs)


@pytest.mark.parametrize("width", [123, 4096, 12288])
def test_constant_rows(kernel_device, width):
    """Any error in the mean is all that is left, and is divided by sqrt(eps)."""
    x = randn((67, 1), device=kernel_device).detach().repeat(1, width).requires_grad_()
    check(LAYER_NORM, {"x": x, "weight": None, "bias": None})


def test_the_result_is_contiguous_as_pytorch_s(device):
    layer = fusedops.nn.LayerNorm(72, device=device)
    for x in randn((5, 3, 72), device=device).transpose(0, 1), randn((3, 72, 5), device=device).mT:
        torch.testing.assert_close(layer(x).view(15, 72), torch.nn.functional.layer_norm(x, (72,)).view(15, 72))


def test_the_result_is_contiguous_for_a_count_of_rows_that_depends_on_data(device):
    def normed(x, kept):
        return fusedops.layer_norm(x[:, kept.nonzero()[:, 0]].transpose(0, 1), None, None).view(-1, 72)

    x, kept = torch.randn(2, 5, 72, device=device), torch.tensor([1, 0, 1, 1, 0], device=device)
    expected = torch.nn.functional.layer_norm(x[:, [0, 2, 3]].transpose(0, 1), (72,)).view(6, 72)
    torch.testing.assert_close(compile_whole(normed)(x, kept), expected)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_what_has_no_strides_is_refused():
    with pytest.raises(ValueError, match="layer_norm: x cannot be read"):
        fusedops.layer_norm(torch.ones(2, 8).to_sparse_csr(), None, None)
    with pytest.raises(TypeError, match="layer_norm: x must be an array, not NoneType"):
        fusedops.autograd.LayerNormFunction.apply(None, None, None)


def test_function_agrees_with_its_apply(device):
    inputs = LAYER_NORM.sample(7, 41, device=device)
    grads = random_grads(LAYER_NORM, inputs)
    applied = run(fusedops.autograd.LayerNormFunction.apply, inputs, grads)
    assert_same_results(applied, run(fusedops.layer_norm, inputs, grads))


@each_dtype
@pytest.mark.parametrize("options", [{}, {"eps": 0.1}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_module_stands_in_for_pytorch_s(device, dtype, options):
    ours, theirs = fusedops.nn.LayerNorm(72, **options), torch.nn.LayerNorm(72, **options)
    assert_same_results(ours.state_dict(), theirs.state_dict())
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter)

    def terms(grads, x, weight=None, bias=None):
        return LAYER_NORM.terms(grads, x, weight, bias, theirs.eps)

    check_module(ours.to(device, dtype), theirs, randn((3, 5, 72), dtype, device), terms=terms)
