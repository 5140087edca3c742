"""gated_mlp's own cases. tests/ops/test_linear_ops.py has those that it shares with other ops."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.arrays import torch as backend
from tests.support.accuracy import assert_same_results, run
from tests.support.draws import Draw
from tests.support.linear_ops import GATED_MLP, MLPS, PACKED_MLP, drawn_size, drawn_weight, force_epilogue
from tests.support.memory import arguments_of, recorded_allocations, recorded_launches
from tests.support.ops import check, each_of, randn, random_grads, with_trainable
from tests.support.refusals import assert_refused

each_mlp = each_of(MLPS)


@pytest.fixture(params=[False, True], ids=["separate", "epilogue"])
def epilogue(request, monkeypatch):
    force_epilogue(monkeypatch, request.param)
    return request.param


def count_gemms(launches):
    """In units of one projection."""
    weights = {"dense_gemm": 1, "grouped_gate_forward": 2, "grouped_gate_backward": 1}
    backward = [arguments_of(launch) for launch in launches if launch[0] == "dense_gradients"]
    gradients = sum(each[name] is not None for each in backward for name in ("dx", "dweight"))
    return gradients + sum(weights.get(name, 0) for name, _ in launches)


def took_epilogue(inputs):
    with recorded_launches() as launches:
        fusedops.gated_mlp(*inputs.values())
    return launches[0][0] == "grouped_gate_forward"


@pytest.mark.parametrize("seed", range(18))
def test_random_shapes_and_layouts(kernel_device, epilogue, seed):
    draw = Draw(seed, kernel_device)
    inputs, inner, outputs = (drawn_size(draw) for _ in range(3))
    rows = draw.randint(16, 1000 if kernel_device == "cuda" else 50)
    op = draw.choice(MLPS)
    given = {"x": draw.tensor((*draw.choice(((rows,), (2, rows), (rows, 1, 3))), inputs))}
    given |= {name: drawn_weight(draw, (inner * (1 + (op is PACKED_MLP)), inputs)) for name in op.parameters[:-1]}
    given["down_weight"] = drawn_weight(draw, (outputs, inner))
    # ReLU's derivative jumps at 0, so one sum that rounds to the other side would decide the worst element.
    draw.check(op, given, activation=draw.choice([name for name in fusedops.ACTIVATIONS if name != "relu"]))


@pytest.mark.parametrize("activation", fusedops.ACTIVATIONS)
def test_activations(kernel_device, epilogue, activation):
    check(GATED_MLP, GATED_MLP.sample(40, 32, torch.bfloat16, kernel_device), activation=activation)


@each_mlp
def test_one_token_as_a_vector(device, epilogue, op):
    check(op, op.sample(1, 256, device=device) | {"x": randn((256,), device=device)})


@each_mlp
def test_gradients_have_their_weights_strides(kernel_device, epilogue, op):
    inputs = op.sample(150, 72, torch.bfloat16, kernel_device)
    inputs |= {name: inputs[name].detach().T.contiguous().T.requires_grad_() for name in op.parameters}
    ours = check(op, inputs).ours
    assert all(ours[f"d{name}"].stride() == inputs[name].stride() for name in op.parameters)


@each_mlp
def test_saves_two_activations_and_no_copy(device, epilogue, op):
    inputs, saved = op.sample(50, 32, torch.bfloat16, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda nothing: None):
        op.fused(*inputs.values())
    given = {tensor.data_ptr() for tensor in inputs.values()}
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == [(50, 2 * 40)]


def test_the_pre_activations_are_freed_before_gate_s_and_up_s_gradients_exist(device, epilogue):
    with recorded_allocations() as allocated:
        y = fusedops.gated_mlp(*GATED_MLP.sample(50, 32, device=device).values())
    activations = [weakref.ref(tensor.untyped_storage()) for tensor in allocated if tensor.shape[-1] in (40, 80)]
    del allocated[:]
    assert [reference() is not None for reference in activations] == [True, False]
    alive, up_node = [], y.grad_fn.next_functions[0][0]
    up_node.register_prehook(lambda grads: alive.append(activations[0]() is not None))
    y.sum().backward()
    assert alive == [False]


@pytest.mark.parametrize(
    ("trained", "count"),
    [("x", 3), ("gate_weight", 2), ("up_weight", 2), ("down_weight", 1), ("x gate_weight up_weight down_weight", 6)],
)
def test_frozen_inputs_cost_no_gemm(device, epilogue, trained, count):
    y = fusedops.gated_mlp(*with_trainable(GATED_MLP.sample(50, 32, device=device), trained.split()).values())
    with recorded_launches() as launches:
        y.sum().backward()
    assert count_gemms(launches) == count


def test_checkpointing_runs_as_many_gemms_as_stock(device, epilogue):
    inputs = GATED_MLP.sample(50, 32, torch.bfloat16, device)
    grads = random_grads(GATED_MLP, inputs)
    with recorded_launches() as launches:
        ours = run(lambda *tensors: checkpoint(fusedops.gated_mlp, *tensors, use_reentrant=False), inputs, grads)
    assert count_gemms(launches) == 11
    assert_same_results(ours, run(fusedops.gated_mlp, inputs, grads))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, Passing])
def test_other_modes_give_the_same_result(device, epilogue, mode):
    inputs = GATED_MLP.sample(50, 32, torch.bfloat16, device).values()
    expected = fusedops.gated_mlp(*inputs)
    with mode():
        assert torch.equal(fusedops.gated_mlp(*inputs), expected)


@pytest.fixture
def as_on_hopper(monkeypatch):
    """The rule and the workspace as on that GPU, whatever the device."""
    for each in (backend.DIRECT, backend.DISPATCHED):
        monkeypatch.setattr(each, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(backend, "capability", lambda device: (9, 0))
    monkeypatch.setattr(fusedops.ops.gated_mlp, "EPILOGUE_TOKENS", 64)


def test_the_rule_for_the_epilogue(device, as_on_hopper, monkeypatch):
    inputs = GATED_MLP.sample(64, 32, torch.bfloat16, device)
    shifted = torch.zeros(40 * 32 + 1, dtype=torch.bfloat16, device=device)[1:].view(40, 32)
    assert took_epilogue(inputs)
    assert took_epilogue(inputs | {"x": inputs["x"].view(2, 32, 32)})
    assert not took_epilogue(inputs | {"x": inputs["x"][1:]})
    assert not took_epilogue(inputs | {"up_weight": shifted})
    assert not took_epilogue(inputs | {"up_weight": inputs["up_weight"].T.contiguous().T})
    assert not took_epilogue(GATED_MLP.sample(64, 36, torch.bfloat16, device))
    assert not took_epilogue(GATED_MLP.sample(64, 32, torch.float32, device))
    with fusedops.portable_kernels():
        assert not took_epilogue(inputs)
    monkeypatch.setattr(fusedops.ops.gated_mlp, "EPILOGUE_TOKENS", math.inf)
    assert not took_epilogue(inputs)


def test_the_rule_compiles(device, as_on_hopper):
    torch.compiler.reset()
    compiled = torch.compile(fusedops.gated_mlp, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=3):  # The first count, then each side of the threshold.
        for tokens in (5, 19, 64, 20000, 4):
            inputs = GATED_MLP.sample(tokens, 32, torch.bfloat16, device)
            grads = random_grads(GATED_MLP, inputs)
            assert_same_results(run(compiled, inputs, grads), run(fusedops.gated_mlp, inputs, grads))


@pytest.mark.cuda
@each_mlp
def test_a_model_s_size_on_the_default_path(op):
    inputs = op.sample(4099, 1024, torch.bfloat16, "cuda")
    with recorded_launches() as launches:
        check(op, inputs)
    assert (launches[0][0] == "grouped_gate_forward") == (torch.cuda.get_device_capability() == (9, 0))


@each_mlp
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_numpy_arrays(epilogue, op, dtype):
    inputs = op.sample(1, 18, dtype) | {"x": randn((3, 7, 18), dtype)}
    grads = random_grads(op, inputs)
    *arrays, dy = (tensor.detach().numpy() for tensor in (*inputs.values(), *grads))
    backward = fusedops.ops.gated_mlp.backward if op is GATED_MLP else fusedops.ops.gated_mlp.backward_packed
    results = op.fused(*arrays, activation="gelu"), *backward(dy, *arrays, activation="gelu")
    expected = run(op.fused, inputs, grads, activation="gelu")
    assert_same_results(dict(zip(expected, map(torch.from_numpy, results), strict=True)), expected)
    for index in range(len(arrays) + 1):
        needed = [each == index for each in range(len(arrays))]
        assert [each is not None for each in backward(dy, *arrays, needed=needed)] == needed
    assert_refused(backward, (dy[1:], *arrays), "dy")


@each_mlp
def test_bad_input_is_refused_before_any_launch(device, op):
    good = op.sample(20, 16, device=device)
    faults = [lambda t: None, lambda t: t[0], lambda t: t[:, 1:], torch.Tensor.half, lambda t: t.to("meta")]
    cases = [(name, {name: fault(good[name])}) for name in op.parameters for fault in faults]
    cases += [("x", {"x": None}), ("x", {"x": good["x"][0, 0]}), ("x", {name: t.double() for name, t in good.items()})]
    cases.append((op.parameters[-2], {op.parameters[-2]: good[op.parameters[-2]][1:]}))
    with recorded_launches() as launches:
        for name, change in cases:
            assert assert_refused(op.fused, list((good | change).values()), name).startswith(f"{op.name}: ")
        assert_refused(op.fused, list(good.values()), "activation", activation="swoosh")
    assert not launches
