"""What the kernels write for fp32 weights under autocast, against the same kernels with casts around them."""

import pytest
import torch

import fusedops
from fusedops import ops
from fusedops.arrays.torch import DIRECT
from fusedops.autograd import AddRMSNormFunction, gated_mlp
from fusedops.autograd.dense import linear
from fusedops.autograd.function import cast_with_masters
from tests.support.accuracy import assert_accurate, assert_results_accurate, assert_same_bits, assert_same_results, run
from tests.support.ops import NORM_ROPE, randn

pytestmark = pytest.mark.sanitize
each_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_shape = pytest.mark.parametrize("shape", [(3, 41), (2, 35, 72), (300, 2048), (9, 8200)], ids=str)


@each_16_bits
@each_shape
def test_a_norm_rounds_its_result_as_a_cast_does(kernel_device, dtype, shape):
    x, weight = (torch.randn(each, device=kernel_device) for each in (shape, shape[-1]))
    assert_same_bits(ops.rms_norm.forward(x, weight, dtype=dtype), ops.rms_norm.forward(x, weight).to(dtype))


@each_16_bits
@each_shape
@pytest.mark.parametrize("narrow", ["x", "residual y", "y"])
def test_a_sum_and_its_norm_take_16_bits_as_casts_do(kernel_device, dtype, shape, narrow):
    dtypes = {name: dtype if name in narrow.split() else torch.float32 for name in ("x", "residual", "y", "sum")}
    inputs = {name: randn(shape, dtypes[name], kernel_device) for name in ("x", "residual")}
    inputs["weight"] = randn(shape[-1], device=kernel_device)
    grads = [randn(shape, dtypes[name], kernel_device).detach() for name in ("y", "sum")]

    def with_casts(x, residual, weight):
        y, summed = fusedops.add_rms_norm(x.float(), residual.float(), weight)
        return y.to(dtypes["y"]), summed

    def joined(*tensors):
        return AddRMSNormFunction.apply(*tensors, 1e-6, 0.0, False, dtypes["y"])

    ours, expected = run(joined, inputs, grads), run(with_casts, inputs, grads)
    assert_same_results(ours, expected)
    for name in ("x", "residual"):
        alone = run(joined, {key: each if key == name else each.detach() for key, each in inputs.items()}, grads)
        assert_same_bits(alone[f"d{name}"], ours[f"d{name}"], name=name)


@each_16_bits
@pytest.mark.parametrize(("width", "interleaved"), [(128, False), (64, True), (42, False)])
def test_norm_rope_rounds_its_results_as_a_cast_does(kernel_device, dtype, width, interleaved):
    q, k, dq, dk = (torch.randn(2, heads, 35, width).to(kernel_device, dtype) for heads in (3, 1, 3, 1))
    others = [torch.randn(shape, device=kernel_device) for shape in (width, width, (1, 35, width), (1, 35, width))]
    options = {"interleaved": interleaved, "compute_in_fp32": True}
    wide = ops.norm_rope.forward(q, k, *others, **options)
    for ours, expected in zip(ops.norm_rope.forward(q, k, *others, **options, dtype=dtype), wide, strict=True):
        assert_accurate(ours, expected.to(dtype), expected.double())
        # The GPU's two kernels need not fuse the same multiply and add.
        assert (ours != expected.to(dtype)).float().mean() < 0.01
    names = "q", "k", "q_weight", "k_weight"
    inputs = {name: each.requires_grad_() for name, each in zip(names, (q, k, *others), strict=False)}
    gradients = ops.norm_rope.backward(dq, dk, q.detach(), k.detach(), *[each.detach() for each in others], **options)
    inputs, grads = inputs | {"cos": others[2], "sin": others[3]}, [dq.float(), dk.float()]
    results = {"out0": wide[0], "out1": wide[1]} | {
        f"d{name}": each for name, each in zip(names, gradients, strict=True)
    }
    assert_results_accurate(NORM_ROPE, results, inputs, grads, **options)


def fused_mlp(*tensors):
    return gated_mlp.apply_checked(*cast_with_masters(*tensors), "silu")


def eager_mlp(x, gate, up, down):
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.mark.parametrize("tokens", [0, 5, 520])
@pytest.mark.parametrize(
    ("op", "eager", "shapes"),
    [
        (linear, torch.nn.functional.linear, [(64, 64), (64,)]),
        (fused_mlp, eager_mlp, [(136, 64), (136, 64), (64, 136)]),
    ],
    ids=["linear", "gated_mlp"],
)
def test_parameters_get_unrounded_gradients(kernel_device, op, eager, shapes, tokens):
    inputs = {str(index): randn(shape, device=kernel_device) for index, shape in enumerate([(tokens, 64), *shapes])}
    dy = torch.randn(tokens, 64).to(kernel_device, torch.bfloat16)
    ours, stock = (
        run(each, inputs, [dy], context=lambda: torch.autocast(kernel_device, torch.bfloat16)) for each in (op, eager)
    )
    exact = run(eager, {name: each.double() for name, each in inputs.items()}, [dy.double()])
    for name in ours:
        assert_accurate(ours[name], stock[name], exact[name], name=name)
    for name in list(inputs)[1:] if tokens else ():
        assert not torch.equal(ours[f"d{name}"], ours[f"d{name}"].bfloat16().float()), name


def test_a_weight_gradient_of_the_other_16_bit_dtype_is_refused():
    x = torch.zeros(8, 8, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="dweight has dtype float16 but must be float32"):
        DIRECT.kernels.dense_gradients(x, x, x, None, x.half(), None, False, False)
