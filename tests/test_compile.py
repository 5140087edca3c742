"""Every op and module under torch.compile(fullgraph=True), forward and backward."""

import dataclasses
import inspect
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedops
from fusedops.arrays.torch import DISPATCHED
from tests.support.accuracy import as_tuple, assert_same_results, run
from tests.support.cases import CASES, cases, state_of
from tests.support.compiler import INDUCTOR, Graphs, assert_compiles, compile_whole
from tests.support.ops import ADD_RMS_NORM, LAYER_NORM, PACKED, RMS_NORM, ROPE, SWIGLU, gated, randn

each_compiled_case = cases(*(case.name for case in CASES if case.compiles))


def test_everything_public_has_a_case():
    functions = {name for name in fusedops.__all__ if inspect.isfunction(getattr(fusedops, name))}
    public = functions - {"portable_kernels"} | set(fusedops.nn.__all__)
    assert not public - {case.name.partition("-")[0] for case in CASES}
    assert {type(case.recipe) for case in CASES} >= set(fusedops.fp8.Recipe.__subclasses__())


def test_tracing_does_not_read_the_table_of_modules():
    """Dynamo would walk through it, and fail if that imported a module or another thread did."""
    guarded = []

    def keep_all(guards):
        guarded.extend(guard.name for guard in guards)
        return [True] * len(guards)

    model = torch.nn.Sequential(torch.nn.LayerNorm(8), fusedops.nn.Linear(8, 8))
    fusedops.patch(model, strict=True)
    compile_whole(lambda x: fusedops.swiglu(x, model(x)), options={"guard_filter_fn": keep_all})(randn((3, 8)))
    assert guarded
    assert not [name for name in guarded if ".modules" in name and "sys" in name]


def assert_steps_match(case, device, monkeypatch, counts, wrap=lambda built: built, **options):
    """A compiled step at each token count has the bits of an eager one, and leaves the same state."""
    case.choose_paths(monkeypatch)
    monkeypatch.setattr(DISPATCHED, "on_gpu", lambda tensor: True)  # The GPU's scratch sizes are the hardest to trace.
    like = 32, torch.bfloat16, device
    ours, eager = case.build(*like), case.build(*like)
    compiled, other = compile_whole(wrap(ours), **options), case.sample(7, *like)

    def with_any_count(*inputs):
        for tensor, small in zip(inputs, other.values(), strict=True):
            for dim in range(tensor.ndim):
                if tensor.shape[dim] != small.shape[dim]:
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*inputs)

    for tokens in counts:
        arguments = case.draw(tokens, *like)
        assert_same_results(case.step(ours, *arguments, with_any_count), case.step(eager, *arguments))
        assert_same_results(state_of(ours), state_of(eager))


@each_compiled_case
def test_one_graph_serves_every_token_count(device, case, monkeypatch):
    graphs = Graphs()
    assert_steps_match(case, device, monkeypatch, (19, 700, 50, 256), backend=graphs)
    (forward,), (backward,) = graphs.forward, graphs.backward
    assert "ops.fusedops." in forward and "ops.fusedops." in backward


@each_compiled_case
@torch.no_grad()
def test_without_grad_mode(case, monkeypatch):
    """Dynamo then takes another way through an autograd Function."""
    case.choose_paths(monkeypatch)
    like = 32, torch.float32, "cpu"
    inputs, functions = case.sample(19, *like).values(), (compile_whole(case.build(*like), "eager"), case.build(*like))
    with case.context():
        assert_same_results(*(dict(enumerate(as_tuple(function(*inputs)))) for function in functions))


@cases("gated_mlp", "gated_mlp-epilogue", "moe_experts-gpt_oss", "linear_cross_entropy", "fp8_experts-delayed")
def test_inductor(device, case, monkeypatch):
    """It plans buffers and strides itself, and trusts what the kernels' schemas say that they write."""
    assert_steps_match(case, device, monkeypatch, (19, 300), **INDUCTOR)


def _recompute_everything(*arguments, **options):
    return CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True], ids=["plain", "selective"])
@cases("gated_mlp", "Linear-delayed")
def test_a_checkpoint_inside_the_graph(case, selective, monkeypatch):
    """Kernels run again in backward, but scales move only once."""
    contexts = {"context_fn": partial(create_selective_checkpoint_contexts, _recompute_everything)} if selective else {}
    graphs = Graphs()

    def wrap(built):
        return lambda *inputs: checkpoint(lambda *inputs: built(*inputs), *inputs, use_reentrant=False, **contexts)

    assert_steps_match(case, "cpu", monkeypatch, (19, 50), wrap, backend=graphs)
    counts = {"fp8_cast_weight": 1} if case.recipe else {"dense_gemm": 2, "dense_gradients": 4}
    assert {kernel: graphs.backward[0].count(f"ops.fusedops.{kernel}.") for kernel in counts} == counts


def test_optional_and_frozen_inputs(device):
    assert_compiles(gated("relu2"), {**SWIGLU.sample(5, 32, device=device), "up": None})
    assert_compiles(RMS_NORM, {**RMS_NORM.sample(5, 32, device=device), "weight": None})
    inputs = LAYER_NORM.sample(5, 32, device=device)
    assert_compiles(LAYER_NORM, {**inputs, "weight": inputs["weight"].detach(), "bias": None})


def test_keyword_options(device):
    assert_compiles(ADD_RMS_NORM, ADD_RMS_NORM.sample(5, 32, device=device), eps=0.1, offset=1.0, weight_in_fp32=True)
    tables = {name: torch.randn(5, 16, device=device) for name in ("cos", "sin")}
    assert_compiles(ROPE, ROPE.sample(5, 32, torch.bfloat16, device) | tables, interleaved=True, compute_in_fp32=True)


def test_autocast(device):
    inputs = {**LAYER_NORM.sample(5, 32, device=device), "x": randn((5, 32), torch.bfloat16, device)}
    assert_compiles(LAYER_NORM, inputs, context=partial(torch.autocast, device, torch.bfloat16))


@pytest.mark.parametrize(
    "block",
    [
        lambda x: fusedops.swiglu(x, x),
        lambda x: fusedops.add_rms_norm(x, x, None)[0],
        lambda x: torch.sub(*fusedops.rope(x, x, *torch.ones(2, 5, 32, device=x.device)), alpha=2),
    ],
    ids=["swiglu", "add_rms_norm", "rope"],
)
def test_one_tensor_given_twice(device, block):
    """Dynamo, left to itself, loses one of the two gradients or refuses to trace."""
    inputs, grads = {"x": randn((2, 3, 5, 32), device=device)}, [torch.randn(2, 3, 5, 32, device=device)]
    assert_same_results(run(compile_whole(block), inputs, grads), run(block, inputs, grads))


def test_halves_of_one_tensor(device):
    halves = dataclasses.replace(PACKED, fused=lambda gate_up: fusedops.swiglu(*gate_up.chunk(2, dim=-1)))
    assert_compiles(halves, PACKED.sample(5, 32, device=device))


def every_op(x, residual, weight, poly_weight, poly_bias, cos, sin):
    normed, summed = fusedops.add_rms_norm(x, residual, weight)
    q = fusedops.rms_norm(normed, None).unflatten(-1, (4, 16)).transpose(1, 2)
    k = fusedops.layer_norm(summed, None, None).unflatten(-1, (4, 16)).transpose(1, 2)
    gated_heads = fusedops.swiglu(*fusedops.rope(q, k, cos, sin))
    return fusedops.poly_norm(fusedops.packed_gated_activation(gated_heads, "gelu"), poly_weight, poly_bias)


def test_inductor_on_a_chain_with_every_size_symbolic(device):
    compiled = compile_whole(every_op, dynamic=True, **INDUCTOR)
    for tokens in (5, 19):
        shapes = {"x": (2, tokens, 64), "residual": (2, tokens, 64), "weight": (64,), "w": (3,), "b": ()}
        inputs = {name: randn(shape, device=device) for name, shape in shapes.items()}
        inputs |= {name: torch.randn(tokens, 16, device=device) for name in ("cos", "sin")}
        grads = [torch.randn(2, 4, tokens, 8, device=device)]
        assert_same_results(run(compiled, inputs, grads), run(every_op, inputs, grads))
