"""rms_norm and the RMSNorm module. test_norms.py has what all the norms share."""

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusedops
from tests.support.accuracy import assert_results_accurate, assert_same_bits, assert_same_results, assert_values, run
from tests.support.draws import Draw
from tests.support.ops import (
    DTYPES,
    RMS_NORM,
    check,
    each_dtype,
    each_half_dtype,
    each_size,
    flat_results,
    randn,
    random_grads,
)

STYLES = {
    "llama": {},
    "olmo2": {"weight_in_fp32": True},
    "gemma": {"offset": 1.0, "weight_in_fp32": True},
    "offset": {"offset": 1.0},
}
each_style = pytest.mark.parametrize("options", STYLES.values(), ids=STYLES)

# Tiling [3, 4] leaves its mean square, and so every answer, as it was.
each_tiling = pytest.mark.parametrize("tiles", [(1, 1), (67, 128)], ids=["small", "fast"])


@pytest.mark.parametrize("seed", range(400, 472))
def test_any_shape_and_layout(kernel_device, seed):
    draw = Draw(seed, kernel_device)
    shape = draw.shape()
    inputs = {"x": draw.tensor(shape), "weight": draw.parameter(shape[-1:], optional=True)}
    options = draw.choice(list(STYLES.values())) if inputs["weight"] is not None else {}
    draw.check(RMS_NORM, inputs, eps=draw.choice((1e-6, 1e-5, 0.1)), **options)


@each_style
@each_dtype
@each_size
def test_every_dtype_of_weight(device, options, dtype, size):
    for weight_dtype in DTYPES:
        check(RMS_NORM, {"x": randn(size, dtype, device), "weight": randn(size[1:], weight_dtype, device)}, **options)


@each_style
@each_half_dtype
def test_forward_rounds_where_eager_rounds(kernel_device, options, dtype):
    ours, eager, _ = check(RMS_NORM, RMS_NORM.sample(64, 512, dtype, kernel_device), **options)
    # Another order of summation moves a rare value. Rounding in another place moves one in four.
    assert (ours["out0"] != eager["out0"]).float().mean() < 0.01


def test_function_agrees_with_its_apply(device):
    inputs = RMS_NORM.sample(7, 41, torch.bfloat16, device)
    grads = random_grads(RMS_NORM, inputs)
    applied = run(lambda *tensors: fusedops.autograd.RMSNormFunction.apply(*tensors, 0.1, 1.0, True), inputs, grads)
    assert_same_results(applied, run(fusedops.rms_norm, inputs, grads, eps=0.1, offset=1.0, weight_in_fp32=True))


@each_tiling
def test_backward_leaves_the_incoming_gradient(device, tiles):
    x = torch.tensor([3.0, 4.0], device=device).repeat(tiles).requires_grad_()
    dy = torch.tensor([1.0, 0.0], device=device).repeat(tiles)
    (x + fusedops.rms_norm(x, torch.ones_like(x[0]), 0.0)).backward(dy)
    assert_values(x.grad, [1.181019, -0.135765])
    assert_values(dy, [1, 0])


@each_tiling
def test_strided_incoming_gradient(device, tiles):
    x = torch.tensor([3.0, 4.0], device=device).repeat(tiles).requires_grad_()
    dy = torch.tensor([1.0, 9.0, 0.0, 9.0], device=device).repeat(tiles)[:, ::2]
    fusedops.rms_norm(x, torch.ones_like(x[0]), 0.0).backward(dy)
    assert_values(x.grad, [0.181019, -0.135765])


@each_dtype
@pytest.mark.parametrize(("theirs", "style"), [(LlamaRMSNorm, "llama"), (GemmaRMSNorm, "gemma")])
def test_module_stands_in_for_hugging_face_s(device, dtype, theirs, style):
    ours, theirs = fusedops.nn.RMSNorm(72, eps=0.1, **STYLES[style]), theirs(72, eps=0.1)
    assert_same_results(ours.state_dict(), theirs.state_dict())
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    inputs = {"x": randn((3, 5, 72), dtype, device), "weight": ours.to(device, dtype).weight}
    grads = random_grads(RMS_NORM, inputs)
    results = flat_results(ours(inputs["x"]), inputs, grads)
    # Their module narrows float64 to fp32 and so cannot be the exact result: tie it to the reference instead.
    eager, _ = assert_results_accurate(RMS_NORM, results, inputs, grads, eps=0.1, **STYLES[style])
    assert_same_bits(theirs.to(device, dtype)(inputs["x"]), eager["out0"])
