"""A patched model compiles as one graph, once."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import fusedops

from .models import MOE_CONFIGS, TRANSFORMERS_4, assert_same, step, tiny, tiny_moe, twins


class Backend:
    """Runs graphs as they are, and keeps the forward ones."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        return aot_autograd(fw_compiler=self.keep, bw_compiler=self.box)(graph, inputs)

    def keep(self, graph, inputs):
        self.graphs.append(graph.code)
        return self.box(graph, inputs)

    def box(self, graph, inputs):
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield Backend()
    torch.compiler.reset()


@pytest.mark.parametrize(("model_type", "activation"), [("llama", "gated_activation"), ("phi3", "packed_activation")])
def test_fullgraph(model_type, activation, backend, device):
    # With biases, Llama's MLP calls its projections on every device.
    stock, model, _ = twins(tiny(model_type, device, num_hidden_layers=1, mlp_bias=True), strict=True)
    expected = step(stock, device)
    model.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        assert_same(step(model, device), expected)
        model.model.norm(torch.ones(1, 64, device=device))  # an eager call moves the counters
    (graph,) = backend.graphs
    for op in (activation, "rope", "rms_norm"):
        assert f"torch.ops.fusedops.{op}" in graph


def test_layers_share_a_graph(backend, device):
    stock, model, _ = twins(tiny("gemma", device), strict=True)
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same(step(model, device), step(stock, device))
    assert len(backend.graphs) == 1


def test_unpatching_and_new_settings_reach_a_compiled_block(backend, device):
    stock, norm, _ = twins(torch.nn.Sequential(torch.nn.LayerNorm(16, device=device)))
    x = torch.randn(3, 16, device=device)
    compiled = torch.compile(lambda x: norm(x), backend=backend, fullgraph=True)
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" in backend.graphs[-1]
    stock[0].eps = norm[0].eps = 0.5
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" not in backend.graphs[-1]
    fusedops.unpatch(norm)
    assert_same({"y": compiled(x)}, {"y": stock(x)})
    assert "fusedops" not in backend.graphs[-1]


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
    (graph,) = backend.graphs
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
            assert "torch.ops.fusedops.grouped_gate_forward" in backend.graphs[-1]
