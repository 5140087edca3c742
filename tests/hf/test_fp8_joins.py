"""FP8 projections that run as one node, against the same ones apart; and what the report says of FP8's speed."""

import copy
from collections import Counter

import pytest
import torch

import fusedops
from fusedops.fp8 import dense
from fusedops.hf.linear import fp8, fp8_speed
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.fp8_reference import RECIPES
from tests.support.memory import recorded_launches

from .models import assert_same, pickled, scales_of, small, step

DELAYED = RECIPES["delayed"]
each = pytest.mark.parametrize
each_recipe = each("recipe", [DELAYED, RECIPES["current"]], ids=["delayed", "current"])


def patched(recipe, device="cpu", dtype=torch.float32, model_type="llama", **changes):
    model = small(model_type, device, dtype, attn_implementation="eager", **changes)
    return model, fusedops.patch(model, fp8=recipe)


def apart(monkeypatch, work):
    with monkeypatch.context() as context:
        context.setattr(fp8, "JOINS_PROJECTIONS", False)
        context.setattr(fp8, "JOINS_MLP", False)
        context.setattr(dense, "CASTS_WEIGHTS_AGAIN", False)
        return work()


def through(mlp, x, dy):
    mlp.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    (y := mlp(x)).backward(dy)
    results = {"y": y.detach(), "dx": x.grad} | {name: each.grad for name, each in mlp.named_parameters()}
    return {name: result for name, result in results.items() if result is not None}


@each_recipe
@each("model_type", ["llama", "qwen2"])
def test_a_joined_layer_gives_the_same_results_and_scales(recipe, model_type, device, monkeypatch):
    model, report = patched(recipe, device, model_type=model_type)
    twin = copy.deepcopy(model)
    for _ in range(3):
        with recorded_launches() as launches:
            ours = step(model, device)
        assert_same(ours, apart(monkeypatch, lambda: step(twin, device)))
    torch.testing.assert_close(scales_of(model), scales_of(twin), rtol=1e-5, atol=0)
    assert report.joins.joined["qkv"] == report.joins.joined["fp8_mlp"] == 3
    counts = Counter(kernel for kernel, _ in launches)
    assert [counts[f"fp8_{name}"] for name in ("cast", "cast_weight", "gate_forward", "gate_backward")] == [8, 14, 1, 1]


@each_recipe
@each(("needs_dx", "trained"), [(True, True), (True, False), (False, True)])
@each("autocast", [False, True])
def test_the_mlp_in_16_bits(recipe, needs_dx, trained, autocast, device, monkeypatch):
    """On a GPU it is wide enough for cuBLASLt. Only dx may differ, as it is rounded once less."""
    width, dtype = 512 if device == "cuda" else 64, torch.float32 if autocast else torch.bfloat16
    model, report = patched(recipe, device, dtype, hidden_size=width, intermediate_size=width + 16)
    mlp = model.model.layers[0].mlp.requires_grad_(trained)
    twin = copy.deepcopy(mlp)
    for size in (1, 3, 0.5, 2, 1):
        x, dy = (size * torch.randn(2, 75, width, device=device) for _ in range(2))
        given = x.to(dtype).requires_grad_(needs_dx), dy.bfloat16()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            ours, expected = through(mlp, *given), apart(monkeypatch, lambda given=given: through(twin, *given))
        if needs_dx:
            dx, expected_dx = ours.pop("dx").float(), expected.pop("dx").float()
            assert (dx - expected_dx).norm() <= torch.finfo(torch.bfloat16).eps * expected_dx.norm()
        assert_same_results(ours, expected)
    assert report.joins.joined["fp8_mlp"] == 5


def test_backward_keeps_no_codes_of_weights_and_one_copy_of_the_input(device):
    model, _ = patched(DELAYED, device, torch.bfloat16)
    x = torch.randn(100, 64).to(device, torch.bfloat16).requires_grad_()
    y = model.model.layers[0].mlp(x)
    saved = [tuple(each.shape) for each in y.grad_fn.saved_tensors if each is not None and each.dtype == torch.uint8]
    assert saved == [(64, 128), (80, 128)]


def test_backward_casts_a_weight_by_its_own_forwards_scale(device):
    model, _ = patched(DELAYED, device)
    layer = model.model.layers[0].self_attn.o_proj
    x, dy = torch.randn(9, 64, device=device, requires_grad=True), torch.randn(9, 64, device=device)
    layer(x)
    with torch.no_grad():
        layer.weight.mul_(3)  # The next call clips it, and the one after has another scale.
    twin = copy.deepcopy(layer)
    y, expected = layer(x), torch.autograd.grad(twin(x), x, dy)[0]
    layer(x)
    assert_same_bits(torch.autograd.grad(y, x, dy)[0], expected)
    assert expected.norm() < 0.9 * (dy @ layer.weight).norm()


def test_a_second_derivative_raises():
    model, _ = patched(DELAYED)
    layer, x = model.model.layers[0], torch.randn(9, 64, requires_grad=True)
    for block in (layer.mlp, layer.self_attn.q_proj):
        (dx,) = torch.autograd.grad(block(x).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="second derivative"):
            dx.sum().backward()


@each("why", ["hook", "bias", "partly frozen", "mxfp8"])
def test_what_keeps_the_mlp_apart(why):
    model, report = patched(RECIPES["mxfp8"] if why == "mxfp8" else DELAYED, mlp_bias=why == "bias")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.requires_grad_(why != "partly frozen")
    if why == "hook":
        mlp.down_proj.register_forward_hook(lambda *_: None)
    step(model)
    assert (report.joins.joined["fp8_mlp"], report.joins.apart["fp8_mlp"], report.calls["fp8"].fused) == (0, 1, 7)


@pytest.mark.cuda
def test_a_graph_replays_the_joined_mlp():
    model, report = patched(DELAYED, "cuda", torch.bfloat16, hidden_size=512, intermediate_size=512)
    mlp, x, dy = model.model.layers[0].mlp, *(torch.randn(200, 512, device="cuda").bfloat16() for _ in range(2))
    through(mlp, x.requires_grad_(), dy)
    twin = copy.deepcopy(mlp)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours = through(mlp, x, dy)
    assert report.joins.joined["fp8_mlp"] == 2
    for _ in range(3):
        x.detach().mul_(1.5)
        graph.replay()
        assert_same_results(ours, through(twin, x, dy))


def test_a_copy_joins_too():
    twin = copy.deepcopy(patched(DELAYED)[0].model.layers[0].mlp)
    with recorded_launches() as launches:
        twin(torch.randn(9, 64))
    assert "fp8_gate_forward" in dict(launches)


def test_the_report_says_where_fp8_gains_nothing(device):
    model, report = patched(DELAYED)
    assert "In FP8, but no faster for it:\n  fp8: 7 x Linear" in str(report)
    assert {block.reason for block in pickled(report).slow} == {"it is not on a GPU"}
    model.to(device)
    assert len(report.slow) == (0 if device == "cuda" and torch.cuda.get_device_capability() == (9, 0) else 7)
    fusedops.unpatch(model)
    assert not report.slow


@each(
    ("recipe", "generation", "values", "library", "words"),
    [
        ("mxfp8", (10, 0), 2**24, True, "MXFP8"),
        ("delayed", (8, 0), 2**24, True, "no FP8 tensor cores"),
        ("delayed", (8, 9), None, True, "experts"),
        ("delayed", (12, 0), 2**24, False, "not found"),
        ("delayed", (10, 0), 64, True, "too small"),
        ("current", (8, 9), 2**24, True, None),
        ("delayed", (9, 0), None, False, None),
    ],
)
def test_the_reason_on_each_gpu(recipe, generation, values, library, words, monkeypatch):
    monkeypatch.setattr(fp8_speed, "capability", lambda device: generation)
    monkeypatch.setattr(fp8_speed.runtime, "cublas_lt", lambda: ("13.0.0", "") if library else None)
    reason = fp8_speed.obstacle(RECIPES[recipe], torch.device("cuda"), values)
    assert reason is None if words is None else words in reason
