"""A patched model compiles as one graph, once."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops
from tests.support.compiler import INDUCTOR, Graphs
from tests.support.fp8_reference import RECIPES

from .models import (
    MOE_CONFIGS,
    TRANSFORMERS_4,
    assert_same,
    calls,
    fp8_model,
    losses,
    scales_of,
    step,
    tiny,
    tiny_moe,
    tokens,
    train_step,
    twins,
)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


@pytest.mark.parametrize(("model_type", "activation"), [("llama", "gated_activation"), ("phi3", "packed_activation")])
def test_fullgraph(model_type, activation, backend, device):
    # With biases, Llama's MLP calls its projections on every device.
    stock, model, _ = twins(tiny(model_type, device, num_hidden_layers=1, mlp_bias=True), loss=False, strict=True)
    expected = step(stock, device)
    model.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        assert_same(step(model, device), expected)
        model.model.norm(torch.ones(1, 64, device=device))  # an eager call moves the counters
    (graph,) = backend.forward
    for op in (activation, "rope", "rms_norm"):
        assert f"torch.ops.fusedops.{op}" in graph


def one_layer(model_type, device):
    """Without jitter, since a compiler draws other random numbers."""
    jitter = {"router_jitter_noise": 0.0} if model_type == "mixtral" else {}
    return fp8_model(model_type, device, num_hidden_layers=1, **jitter)


each_whole_model = pytest.mark.parametrize(
    ("model_type", "kernel"), [("llama", "activation_backward"), ("mixtral", "gate_backward")]
)


def assert_one_graph_of_kernels(backend, kernel):
    (graph,) = (code for code in backend.backward if "ops.fusedops." in code)
    assert all(name in graph for name in (kernel, "rope_rotate", "rms_norm_backward"))


@each_whole_model
def test_one_full_graph_serves_every_length(model_type, kernel, backend, device):
    """With the model's own head and loss."""
    stock, model, report = twins(one_layer(model_type, device))
    model.compile(backend=backend, fullgraph=True)
    for length in (12, 7, 31):
        ids = tokens(device, (2, length))
        torch._dynamo.maybe_mark_dynamic(ids, 1)
        assert_same(*(train_step(each, device, input_ids=ids, labels=ids) for each in (model, stock)))
    assert_one_graph_of_kernels(backend, kernel)
    assert losses(report) == (0, 1, 1) and not calls(report)


@each_whole_model
def test_without_fullgraph_the_loss_is_fused_after_the_graph(model_type, kernel, backend, device):
    stock, model, report = twins(one_layer(model_type, device), strict=True)
    model.compile(backend=backend)
    for _ in range(2):
        assert_same(train_step(model, device), train_step(stock, device))
    assert_one_graph_of_kernels(backend, kernel)
    assert losses(report) == (2, 0, 0)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])  # The CPU's build takes too long.
def test_inductor(backend, device):
    stock, model, report = twins(one_layer("mixtral", device), strict=True)
    model.compile(**INDUCTOR)
    assert_same(train_step(model, device), train_step(stock, device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_step(model, device)
    ran = {event.name for event in profile.events()}  # Eager calls would pass the dispatcher by.
    assert {f"fusedops::{name}" for name in ("grouped_gate_backward", "rope_rotate", "rms_norm_forward")} <= ran
    assert losses(report) == (2, 0, 0)


@pytest.mark.parametrize(
    ("model_type", "recipe", "reentrant"),
    [("mixtral", "delayed", False), ("llama", "delayed", True), ("llama4_text", "current", None)],
)
def test_fp8_layers_share_a_full_graph(model_type, recipe, reentrant, backend):
    """Also inside checkpoints, whose recomputations run the graph again and must move no scale."""
    eager = fp8_model(model_type, router_jitter_noise=0.0)
    fusedops.patch(eager, fp8=RECIPES[recipe], loss=False)
    model = copy.deepcopy(eager)
    for layer in model.model.layers:
        forward = torch.compile(layer.forward, backend=backend, fullgraph=True)
        layer.forward = forward if reentrant is None else checkpointed(forward, reentrant)
    for _ in range(2):
        assert_same(step(model), step(eager))
    torch.testing.assert_close(scales_of(model), scales_of(eager), rtol=1e-5, atol=0)
    assert len(backend.forward) == (2 if reentrant else 1)  # Its first pass is without grad mode.
    assert "ops.fusedops.fp8_weight_gradient" in backend.backward[0]


def checkpointed(forward, reentrant):
    """Around the graph. Some releases of transformers put their own checkpoint inside `forward`."""
    return lambda *args, **kwargs: checkpoint(partial(forward, **kwargs), *args, use_reentrant=reentrant)


def test_layers_share_a_graph(backend, device):
    stock, model, _ = twins(tiny("gemma", device), strict=True)
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(step(model, device), step(stock, device))
    assert len(backend.forward) == 1


def test_unpatching_and_new_settings_reach_a_compiled_block(backend, device):
    stock, norm, _ = twins(torch.nn.Sequential(torch.nn.LayerNorm(16, device=device)))
    x = torch.randn(3, 16, device=device)
    compiled = torch.compile(lambda x: norm(x), backend=backend, fullgraph=True)
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" in backend.forward[-1]
    stock[0].eps = norm[0].eps = 0.5
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" not in backend.forward[-1]
    fusedops.unpatch(norm)
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" not in backend.forward[-1]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_block_keeps_its_gradients(strict, backend, device):
    stock, norm, _ = twins(torch.nn.Sequential(torch.nn.LayerNorm(16, device=device)))
    x, dy = torch.randn(3, 16, device=device, requires_grad=True), torch.randn(3, 16, device=device)
    exported = torch.export.export(norm, (x,), strict=strict).module()
    ours, expected = ({"dx": torch.autograd.grad(x + block(x), x, dy)[0]} for block in (exported, stock))
    assert_same(ours, expected)


# transformers 4's other blocks are left, and their loops do not trace.
@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"] if TRANSFORMERS_4 else MOE_CONFIGS)
def test_moe_layers_share_a_full_graph(model_type, backend, device):
    stock, model, report = twins(tiny_moe(model_type, device).eval())
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(step(model, device), step(stock, device))
    (graph,) = backend.forward
    assert "torch.ops.fusedops.grouped_gate_forward" in graph
    assert not report.calls["moe"].fell_back


if not TRANSFORMERS_4:

    def test_a_new_limit_reaches_compiled_experts(backend, device):
        stock, model, _ = twins(tiny_moe("gpt_oss", device, num_hidden_layers=1), strict=True)
        model.model.layers[0].mlp.compile(backend=backend, fullgraph=True, dynamic=True)
        for limit in (7.0, 1.5):
            for each in (stock, model):
                each.model.layers[0].mlp.experts.limit = limit
            assert_same(step(model, device), step(stock, device))
            assert "torch.ops.fusedops.grouped_gate_forward" in backend.forward[-1]
