"""`moe_experts` and `nn.Experts`: the reference cases, the forms of expert, odd routings and bad input."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import MixtralConfig
from transformers.models.mixtral import modeling_mixtral

import fusedops
from fusedops import ops
from tests.support import references
from tests.support.accuracy import assert_allclose, assert_results_accurate, run
from tests.support.draws import Draw
from tests.support.memory import guarded_allocations, recorded_launches
from tests.support.moe_references import GPT_OSS, MOE, ROUTED, sample_moe, sample_routed, transposed
from tests.support.ops import assert_repeatable, check, each_dtype, each_of, flat_results, randn, random_grads
from tests.support.refusals import assert_refused

TOLERANCES = {torch.float32: (1, 1e-5), torch.bfloat16: (1e4, 1e-2)}

each_form = each_of([MOE, ROUTED])
each_width = pytest.mark.parametrize("hidden", [17, 256])


def mixtral_reference(config):
    """transformers 4 has no such module, and there the copy of its loop stands in."""
    if not hasattr(modeling_mixtral, "MixtralExperts"):
        return MOE
    config._experts_implementation = "eager"
    with torch.device("meta"):
        theirs = modeling_mixtral.MixtralExperts(config)

    def reference(x, gate_up, down, index, weights):
        return torch.func.functional_call(theirs, {"gate_up_proj": gate_up, "down_proj": down}, (x, index, weights))

    return replace(MOE, reference=reference)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(2, 256, 256, 512), (6, 42, 123, 431)], ids=str)
def test_mixtral_reference_cases(kernel_device, dtype, shape):
    batch, seq, hidden, width = shape
    config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=8, num_experts_per_tok=2)
    experts = fusedops.nn.Experts(config).to(kernel_device, dtype)
    for weight in experts.parameters():
        weight.data.copy_(torch.randn(weight.shape))
    inputs = sample_moe(batch * seq, hidden, dtype, kernel_device, width=8, experts=8)
    inputs |= {"gate_up": experts.gate_up_proj, "down": experts.down_proj}
    grads = [randn(inputs["x"].shape, dtype, kernel_device).detach()]
    ours = flat_results(experts(inputs["x"], inputs["top_k_index"], inputs["top_k_weights"]), inputs, grads)
    eager, _ = assert_results_accurate(mixtral_reference(config), ours, inputs, grads)
    del ours["dtop_k_weights"]  # The published tolerance is for the output, the input and the experts' weights.
    assert_allclose(ours, eager, *TOLERANCES[dtype])


def test_the_module_reads_other_families_configs():
    config = SimpleNamespace(hidden_size=8, intermediate_size=99, moe_intermediate_size=6, n_routed_experts=3)
    shapes = {name: weight.shape for name, weight in fusedops.nn.Experts(config).state_dict().items()}
    assert shapes == {"gate_up_proj": (3, 12, 8), "down_proj": (3, 8, 6)}
    assert_refused(fusedops.nn.Experts, [SimpleNamespace(hidden_size=8)], "num_local_experts", ValueError)


@each_dtype
@each_width
def test_gpt_oss_s_experts(kernel_device, dtype, hidden):
    inputs = transposed(sample_moe(150, hidden, dtype, kernel_device, width=136, experts=16, bias=True))
    for limit in (7.0, 1.5):  # Only the second is reached often.
        ours = check(MOE, inputs, **GPT_OSS | {"limit": limit}).ours
    for name in ("gate_up", "down"):
        assert ours[f"d{name}"].stride() == inputs[name].stride()


@pytest.mark.parametrize("activation", references.ACTIVATIONS)
@pytest.mark.parametrize("layout", ["halves", "ungated"])
def test_each_activation(device, activation, layout):
    inputs = sample_moe(150, 64, torch.bfloat16, device, gated=layout != "ungated")
    check(MOE, inputs, activation=activation, layout=layout)


@each_form
@pytest.mark.parametrize("seed", range(18))
def test_random_sizes_strides_and_routings(kernel_device, monkeypatch, op, seed):
    draw = Draw(seed, kernel_device)
    hidden, width = (draw.choice((32, 72, 136, 264) if draw.fast else (33, 41, 123)) for _ in range(2))
    experts = draw.choice((1, 3, 8, 40))
    k = draw.randint(1, min(experts, 6))
    tokens = draw.randint(400, 4000 if kernel_device == "cuda" else 600) // k
    extras = {"bias": draw.chance(0.4) and experts * hidden > 256} if op is MOE else {}
    inputs = op.sample(tokens, hidden, draw.dtype, kernel_device, width=width, experts=experts, k=k, **extras)
    inputs["x"] = draw.tensor((tokens, hidden))
    if draw.chance(0.5):
        inputs = transposed(inputs)
    # Skewed, so that some experts are idle. The last id is a remote slot.
    favour = torch.randn(experts + 1) * draw.choice((0, 3))
    favour[-1] = draw.choice((-math.inf, -1))
    index = (torch.randn(tokens, experts + 1) + favour - favour[:-1].max()).topk(k).indices
    inputs["top_k_index"] = index.to(kernel_device, draw.choice((torch.int32, torch.int64)))
    if draw.chance(0.3):
        monkeypatch.setattr(ops.moe_experts, "SEPARATE_GATHER_FROM", (0, 0))
    options = {"permute_y": draw.chance(0.5), "permute_x": k == 1 and draw.chance(0.7)} if op is ROUTED else {}
    draw.check(op, inputs, **options)


def test_512_experts_and_top_16(kernel_device):
    check(MOE, sample_moe(300, 16, torch.bfloat16, kernel_device, experts=512, k=16))


@each_form
@each_width
def test_one_expert_takes_everything(kernel_device, op, hidden):
    inputs = op.sample(300, hidden, torch.bfloat16, kernel_device, k=1)
    inputs["top_k_index"].fill_(2)
    ours = check(op, inputs).ours
    assert not ours["dgate_up"][[0, 1, 3]].any()
    assert not ours["ddown"][[0, 1, 3]].any()


@each_form
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_token_or_two(kernel_device, op, tokens):
    inputs = op.sample(tokens, 256, torch.bfloat16, kernel_device, experts=8)
    # So few routing weights say nothing of accuracy.
    check(op, {name: tensor.detach() if name.startswith("top_k") else tensor for name, tensor in inputs.items()})


def all_ones(ids, experts, hidden, dtype, device):
    """Ungated ReLU experts of width 8 that map ones to ones. Each slot adds 1 to its expert's gradient of `down`."""
    index = torch.tensor(ids, device=device)
    gate_up = torch.zeros(experts, 8, hidden)
    gate_up[..., 0] = 1
    values = torch.ones(len(ids), hidden), gate_up, torch.full((experts, hidden, 8), 1 / 8), torch.ones(index.shape)
    x, gate_up, down, weights = (each.to(device, dtype).requires_grad_() for each in values)
    inputs = {"x": x, "gate_up": gate_up, "down": down, "top_k_index": index, "top_k_weights": weights}
    with guarded_allocations():  # Every buffer starts as NaN.
        return run(MOE.fused, inputs, [torch.ones_like(x)], activation="relu", layout="ungated")


def assert_each_equals(stacked, values):
    expected = stacked.new_tensor(values).view(-1, *[1] * (stacked.ndim - 1)).expand_as(stacked)
    torch.testing.assert_close(stacked, expected, atol=0, rtol=0, equal_nan=True)


@each_dtype
@each_width
def test_idle_experts_get_zeros(kernel_device, dtype, hidden):
    ours = all_ones([[0], [2], [0]], 3, hidden, dtype, kernel_device)
    assert_each_equals(ours["ddown"], [2, 0, 1])
    assert_each_equals(ours["dgate_up"], [hidden / 4, 0, hidden / 8])
    assert_each_equals(ours["dtop_k_weights"], [hidden] * 3)


@each_dtype
@each_width
def test_slots_of_experts_on_another_rank(kernel_device, dtype, hidden):
    for _ in range(2):
        ours = all_ones([[0, 2], [2, 2]], 2, hidden, dtype, kernel_device)
        assert all(result.isfinite().all() for result in ours.values())
        assert_each_equals(ours["out0"], [1, 0])
        assert_each_equals(ours["dx"][:, 0], [hidden, 0])
        assert ours["dtop_k_weights"].tolist() == [[hidden, 0], [0, 0]]
    assert not any(result.any() for result in all_ones([[2, 2]], 2, hidden, dtype, kernel_device).values())


@each_form
@each_dtype
@pytest.mark.parametrize("hidden", [16, 17])
def test_no_tokens(kernel_device, op, dtype, hidden):
    ours = check(op, op.sample(0, hidden, dtype, kernel_device, **({"bias": True} if op is MOE else {}))).ours
    assert ours["out0"].shape == (0, hidden)
    assert not any(result.any() for result in ours.values())


@each_form
def test_twenty_runs_give_the_same_bits(kernel_device, op):
    inputs = op.sample(512, 128 if kernel_device == "cuda" else 16, torch.bfloat16, kernel_device, experts=16, k=8)
    assert_repeatable(op, inputs)


def test_wide_experts_gather_in_a_pass_of_their_own(device, monkeypatch):
    inputs = sample_moe(150, 64, torch.bfloat16, device, width=32)
    grads = random_grads(MOE, inputs)
    # Forward and backward gather x for 64 outputs; backward gathers dout for 32.
    for rule, passes in (((65, 300), 0), ((32, 301), 0), ((64, 300), 2), ((32, 300), 3)):
        monkeypatch.setattr(ops.moe_experts, "SEPARATE_GATHER_FROM", rule)
        with recorded_launches() as launches:
            check(MOE, inputs, grads)
        assert [name for name, _ in launches].count("gather_rows") == passes


def test_numpy_arrays():
    inputs = sample_moe(20, 16, bias=True)
    grads = random_grads(MOE, inputs)
    expected = run(MOE.fused, inputs, grads, **GPT_OSS)
    *arrays, gate_up_bias, down_bias = (tensor.detach().numpy() for tensor in inputs.values())
    options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, **GPT_OSS}
    np.testing.assert_array_equal(fusedops.moe_experts(*arrays, **options), expected.pop("out0").numpy())
    for position, wanted in enumerate(expected.values()):
        needed = [index == position for index in range(6)]
        gradients = ops.moe_experts.backward(grads[0].numpy(), *arrays, needed=needed, **options)
        assert [gradient is not None for gradient in gradients] == needed
        np.testing.assert_allclose(gradients[position], wanted.numpy(), rtol=1e-5, atol=1e-5)


SPOILERS = {
    "wider": (lambda tensor: tensor.new_zeros(*tensor.shape[:-1], 11), ValueError),
    "longer": (lambda tensor: tensor.new_zeros(11, *tensor.shape[1:]), ValueError),
    "more_dimensions": (lambda tensor: tensor[None], ValueError),
    "float64": (lambda tensor: tensor.double(), TypeError),
    "uint8": (lambda tensor: tensor.byte(), TypeError),
    "list": (lambda tensor: tensor.tolist(), TypeError),
    "numpy": (lambda tensor: tensor.detach().numpy(), TypeError),
    "meta": (lambda tensor: tensor.to("meta"), ValueError),
}


@each_form
@pytest.mark.parametrize(("spoil", "error"), SPOILERS.values(), ids=SPOILERS)
def test_bad_input_is_refused_before_any_launch(op, spoil, error):
    inputs = sample_moe(5, 8, bias=True) if op is MOE else sample_routed(5, 8)
    for name, tensor in inputs.items():
        with recorded_launches() as launches:
            message = assert_refused(op.fused, list({**inputs, name: spoil(tensor)}.values()), name, error)
        assert message.startswith(f"{op.name}: ")
        assert not launches


def test_bad_settings_and_sizes():
    inputs = sample_moe(5, 8)
    args = list(inputs.values())
    for name, value in (("activation", "tanh"), ("layout", "packed"), ("limit", "7"), ("up_offset", None)):
        assert_refused(fusedops.moe_experts, args, name, **{name: value})
    for name, value in (("limit", 0), ("limit", float("nan")), ("up_offset", float("inf"))):
        assert assert_refused(fusedops.moe_experts, args, name, ValueError, **{name: value}).startswith("moe_experts: ")
    for name, spoiled in (("gate_up", inputs["gate_up"][:, :15]), ("down", inputs["down"].half())):
        assert_refused(fusedops.moe_experts, list({**inputs, name: spoiled}.values()), name)
    for experts in (0, 4097):
        stacked = {name: inputs[name][:1].expand(experts, -1, -1) for name in ("gate_up", "down")}
        assert "4096" in assert_refused(fusedops.moe_experts, list((inputs | stacked).values()), "gate_up", ValueError)
