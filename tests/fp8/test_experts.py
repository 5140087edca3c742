"""The experts in FP8, against two quantise-then-multiply layers with eager's gate and routing around them.

One value rounded the other way becomes a whole FP8 step in the next cast, which no bound on rounding could allow for.
So each stage's reference starts from the kernels' result of the stage before, once that has passed the same test.
"""

import functools
import itertools

import pytest
import torch

from fusedops import _C
from fusedops.arrays.torch import DIRECT
from fusedops.fp8 import DelayedScaling, Float8CurrentScaling, Scaling
from fusedops.fp8.experts import fp8_experts
from fusedops.ops import gate_pass
from fusedops.ops.gemm import Gate
from tests.support.accuracy import assert_accurate, assert_same_bits, assert_same_results, run
from tests.support.fp8_reference import Expected, Reference, assert_expected, each_recipe
from tests.support.memory import arguments_of, guarded_allocations, recorded_launches
from tests.support.moe_references import GPT_OSS, sample_moe, sample_routed, transposed
from tests.support.ops import trainable_names, with_trainable
from tests.support.references import gated_hidden

EXPERTS = 4
FORMS = {
    "mixtral": (sample_moe, {}),
    "gpt_oss": (
        lambda *args, **sizes: transposed(sample_moe(*args, **sizes, bias=True)),
        {"gate": Gate(**GPT_OSS)._replace(limit=1.0)},
    ),
    "ungated": (functools.partial(sample_moe, gated=False), {"gate": Gate("relu2", "ungated")}),
    "llama4": (sample_routed, {"scales_input": True}),
}
_STAGES = ("pre", "hidden", "y", "dhidden", "dpre", "dinputs")

each = pytest.mark.parametrize


def layer(recipe, **options):
    """A function of a sample's values, which keeps its scales."""
    scalings = Scaling(EXPERTS), Scaling(EXPERTS)

    def function(x, gate_up, down, index, scores, *rest):
        extras = dict(zip(("addend",) if len(rest) == 1 else ("gate_up_bias", "down_bias"), rest, strict=False))
        return fp8_experts(x, gate_up, down, index, scores, scalings, recipe, **extras, **options)

    return function


def stages_of(launches, rows):
    outputs = []
    for kernel, arguments in launches:
        if kernel in ("fp8_gemm", "grouped_gemm") or kernel.startswith(("gate_pass", "packed_activation")):
            outputs += [value for row, value in zip(_C.KERNELS[kernel], arguments, strict=True) if row[1] == "out"]
    return {name: output.detach()[:rows] for name, output in zip(_STAGES, outputs, strict=True)}


def summed(shape, index, rows, factors):
    """Each of `rows` times its factor, added to the row that `index` names."""

    def total(terms):
        return terms.new_zeros(shape).index_add(0, index, terms)

    exact = rows.double() * factors.double()
    return Expected(total(rows.float() * factors.float()), total(exact), total(exact.abs()))


def check_step(function, references, inputs, gate=None, scales_input=False):
    x, gate_up, down, index, scores = (tensor.detach() for tensor in list(inputs.values())[:5])
    dout = torch.randn_like(x) * 0.1
    with guarded_allocations(), recorded_launches() as launches:
        ours = run(function, inputs, [dout])

    splits = index.flatten().bincount(minlength=EXPERTS)[:EXPERTS].tolist()
    slots = index.flatten().argsort(stable=True)[: sum(splits)]
    tokens, factors = slots // index.shape[1], scores.flatten()[slots, None]
    ones, stages = torch.ones_like(factors), stages_of(launches, len(slots))
    before, after = (factors, ones) if scales_input else (ones, factors)

    up = references[0].step(x[tokens] * before, gate_up, inputs.get("gate_up_bias"), splits, stages["dpre"])
    second = references[1].step(stages["hidden"], down, inputs.get("down_bias"), splits, dout[tokens] * after)
    for expected, weight, y, dx in ((up, "gate_up", "pre", "dinputs"), (second, "down", "y", "dhidden")):
        assert_expected(stages[y], expected["y"], y)
        assert_expected(stages[dx], expected["dx"], dx)
        assert_expected(ours[f"d{weight}"], expected["dweight"], f"d{weight}")
        assert ours[f"d{weight}"].stride() == inputs[weight].stride()
        if "dbias" in expected:
            assert_expected(ours[f"d{weight}_bias"], expected["dbias"], f"d{weight}_bias")

    def gated(dtype):
        pre, dhidden = stages["pre"].to(dtype).clone().requires_grad_(), stages["dhidden"].to(dtype)
        return run(gated_hidden, {"pre": pre}, [dhidden], **(gate or Gate())._asdict())

    eager, exact = gated(x.dtype), gated(torch.float64)
    assert_accurate(stages["hidden"], eager["out0"], exact["out0"], name="hidden")
    assert_accurate(stages["dpre"], eager["dpre"], exact["dpre"], name="dpre")

    out = summed(x.shape, tokens, stages["y"], after)
    if scales_input:
        out = out._replace(eager=out.eager.to(x.dtype).float()).plus(inputs["addend"].detach())
        assert_same_bits(ours["daddend"], dout)
    assert_expected(ours["out0"], out, "out")
    assert_expected(ours["dx"], summed(x.shape, tokens, stages["dinputs"], before), "dx")
    pairs = (stages["dinputs"], x[tokens]) if scales_input else (stages["y"], dout[tokens])
    dscores = Expected(*(part.sum(1) for part in summed((index.numel(), x.shape[1]), slots, *pairs)))
    assert_expected(ours[f"d{list(inputs)[4]}"], dscores, "dscores")


def check_steps(recipe, form, dtype, device, tokens, hidden, width):
    """The second step has an idle expert and slots of another rank, and the scales that the first left."""
    sample, options = FORMS[form]
    function, references = layer(recipe, **options), (Reference(recipe), Reference(recipe))
    for step in range(2):
        inputs = sample(tokens, hidden, dtype, device, width=width)
        if step:
            inputs["top_k_index"][inputs["top_k_index"] == 1] = EXPERTS
        check_step(function, references, inputs, **options)


@each_recipe
@each("form", FORMS)
def test_against_the_reference(form, recipe, device):
    check_steps(recipe, form, torch.bfloat16, device, 300, 144, 80)


@each("form", FORMS)
@each("dtype", [torch.float32, torch.float16])
def test_unaligned_sizes(dtype, form, kernel_device):
    check_steps(Float8CurrentScaling(), form, dtype, kernel_device, 23, 17, 21)


@each("form", ["mixtral", "llama4"])
def test_each_tensor_is_cast_once_for_six_gemms(form, device):
    sample, options = FORMS[form]
    inputs = sample(40, 32, torch.bfloat16, device)
    with recorded_launches() as launches:
        run(layer(DelayedScaling(), **options), inputs, [torch.randn_like(inputs["x"])])
    kernels = [kernel for kernel, _ in launches]
    counts = {"fp8_cast": 4, "fp8_cast_weight": 2, "fp8_gemm": 4, "fp8_weight_gradient": 2}
    assert {kernel: kernels.count(kernel) for kernel in counts} == counts
    assert not any(kernel.startswith("grouped") for kernel in kernels)


@each("form", ["gpt_oss", "llama4"])
def test_frozen_inputs_get_no_work(form, device):
    sample, options = FORMS[form]
    inputs = sample(20, 16, torch.bfloat16, device)
    function, dout = layer(Float8CurrentScaling(), **options), torch.randn_like(inputs["x"])
    everything = run(function, inputs, [dout])
    names = trainable_names(inputs)
    for trainable in (*itertools.combinations(names, 1), *itertools.combinations(names, len(names) - 1)):
        some = with_trainable(inputs, trainable)
        with recorded_launches() as launches:
            results = run(function, some, [dout])
        assert_same_results(results, {name: everything[name] for name in ("out0", *(f"d{n}" for n in trainable))})
        weight_gradients = [kernel for kernel, _ in launches].count("fp8_weight_gradient")
        assert weight_gradients == len({"gate_up", "down"}.intersection(trainable))

    with recorded_launches() as launches:
        assert_same_bits(run(function, inputs, [dout], context=torch.no_grad)["out0"], everything["out0"])
    assert all(arguments_of(launch).get("transposed") is None for launch in launches)


@each_recipe
def test_no_tokens(recipe, device):
    inputs = sample_moe(0, 16, torch.bfloat16, device)
    with guarded_allocations():
        results = run(layer(recipe), inputs, [torch.ones_like(inputs["x"])])
    assert results["out0"].shape == (0, 16)
    assert not results["dgate_up"].any()
    assert not results["ddown"].any()


@each_recipe
@each("form", ["gpt_oss", "llama4"])
def test_autocast_keeps_the_dtypes(form, recipe, device):
    sample, options = FORMS[form]
    inputs = sample(40, 32, torch.float32, device)
    dout = torch.randn_like(inputs["x"])
    wide = run(layer(recipe, **options), inputs, [dout])
    mixed = run(layer(recipe, **options), inputs, [dout], context=lambda: torch.autocast(device, torch.bfloat16))
    for name, expected in wide.items():
        assert mixed[name].dtype == torch.float32
        assert (mixed[name] - expected).norm() <= torch.finfo(torch.float8_e5m2).eps * expected.norm(), name


def test_a_broadcast_gradient(device):
    inputs = sample_routed(20, 16, torch.bfloat16, device)
    function, ones = layer(Float8CurrentScaling(), scales_input=True), torch.ones_like(inputs["x"])
    assert_same_results(run(function, inputs, [ones[0, 0].expand_as(ones)]), run(function, inputs, [ones]))


@each("layout", ["halves", "interleaved", "ungated"])
def test_the_gate_passes_follow_the_offsets(layout, device):
    pre, gate = torch.randn(9, 32, device=device), Gate(layout=layout, limit=1.0)

    def both(*ends):
        offsets = torch.tensor(ends, device=device)
        with guarded_allocations():
            hidden = gate_pass.forward(DIRECT, pre, offsets, gate)
            return hidden, gate_pass.backward(DIRECT, torch.ones_like(hidden), pre, offsets, gate)

    for written, unsound in zip(both(2, 5), both(5, 2), strict=True):
        assert written.isfinite().sum(1).tolist() == [written.shape[1]] * 5 + [0] * 4
        assert unsound.isnan().all()


@each("name", ["x", "gate_up", "down", "top_k_weights"])
def test_a_second_derivative_raises(name):
    inputs = with_trainable(sample_moe(5, 16), [name])
    out = layer(DelayedScaling())(*inputs.values())
    (gradient,) = torch.autograd.grad(out.sum(), inputs[name], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()


def test_bad_arguments_move_no_scale():
    x, gate_up, down, index, scores = sample_moe(5, 16).values()
    scalings, recipe = (Scaling(EXPERTS), Scaling(EXPERTS)), DelayedScaling()
    with pytest.raises(ValueError, match="gate_up has 16 columns but x has 15"):
        fp8_experts(x[:, :15], gate_up, down, index, scores, scalings, recipe)
    with pytest.raises(ValueError, match=r"scalings are for \[4, 3\] GEMMs"):
        fp8_experts(x, gate_up, down, index, scores, (scalings[0], Scaling(3)), recipe)
    with pytest.raises(TypeError, match="recipe must be a DelayedScaling"):
        fp8_experts(x, gate_up, down, index, scores, scalings, "delayed")
    assert not any(scaling.state_dict() for scaling in scalings)
