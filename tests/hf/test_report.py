"""The report shows what did not run fused, and `strict` agrees with it."""

import functools
import pickle
from types import MethodType, SimpleNamespace

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.hf import PatchError

from .models import assert_same, losses, small, tiny, tokens, train_step, twins


def test_logits_count_in_any_training_call():
    report = fusedops.patch(model := small())
    with torch.no_grad():
        model(tokens())
    assert report.logits_built == 0
    model(tokens())
    assert report.logits_built == 1


def foreign_forward(self, *args, **kwargs):
    return type(self).forward(self, *args, **kwargs)


class ForeignMLP(nn.Linear):
    pass


def replace_forward(name):
    def change(model):
        module = model.get_submodule(name)
        module.forward = MethodType(foreign_forward, module)

    return change


def replace_mlp(model):
    model.model.layers[0].mlp = ForeignMLP(64, 64)


def replace_layer(model):
    model.model.layers[0] = small().model.layers[0]


def imitate_mlp(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = functools.wraps(mlp.forward)(lambda x: x)


TAKEOVERS = {
    ("layer", "model.layers.0", "LlamaDecoderLayer has taken its place"): replace_layer,
    ("mlp", "model.layers.0.mlp", "`<lambda>` of tests.hf.test_report"): imitate_mlp,
    ("mlp", "model.layers.0.mlp", "`foreign_forward` of tests.hf.test_report"): replace_forward("model.layers.0.mlp"),
    ("rope", "model.layers.0.self_attn", "`foreign_forward` of tests.hf.test_report"): replace_forward(
        "model.layers.0.self_attn"
    ),
    ("loss", "", "`foreign_forward` of tests.hf.test_report"): replace_forward(""),
    ("mlp", "model.layers.0.mlp", "test_report.ForeignMLP has taken its place"): replace_mlp,
}


@pytest.mark.parametrize("expected", TAKEOVERS, ids=" ".join)
def test_a_block_that_is_taken_over(expected):
    report = fusedops.patch(model := small())
    assert not report.taken
    TAKEOVERS[expected](model)
    train_step(model)
    (block,) = report.taken
    assert (block.kind, block.name) == expected[:2] and block.reason.endswith(expected[2])
    assert report.calls.get(block.kind, report.calls["mlp"]).fused == 0
    assert "Taken over since:" in str(report) == str(pickle.loads(pickle.dumps(report)))

    fusedops.patch(model := small(), strict=True)
    TAKEOVERS[expected](model)
    with pytest.raises(PatchError, match=f"taken over after patching:\n  {expected[0]}: .*{expected[2]}"):
        train_step(model)


def stash(module):
    module.stashed = module.forward
    module.forward = MethodType(lambda self, x: self.stashed(x), module)


def by_global(module):
    exec("module.forward = lambda x: original(x)", {"module": module, "original": module.forward})


class Timer:
    def __init__(self, module):
        self.original, module.forward = module.forward, self.forward

    def forward(self, x):
        return self.original(x)


WRAPPERS = {
    "global": by_global,
    "method": Timer,
    "closure": lambda module: setattr(module, "forward", torch.enable_grad()(module.forward)),
    "partial": lambda module: setattr(
        module, "forward", functools.partial(checkpoint, module.forward, use_reentrant=True)
    ),
    "attribute": stash,
    "accelerate": lambda module: accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_takes_nothing_over(wrapper):
    stock, model, report = twins(small(), strict=True)
    WRAPPERS[wrapper](model.model.layers[0].mlp)
    model.model.norm = nn.Sequential(model.model.norm)
    assert_same({"loss": train_step(model)["loss"]}, {"loss": train_step(stock)["loss"]})
    assert report.calls["mlp"].fused and not report.taken
    fusedops.unpatch(model)
    assert not report.taken


class Quantised(nn.Linear):
    def forward(self, x):
        return super().forward(x)


def test_heavy_blocks_come_with_a_remedy():
    def heavy(model, **options):
        return {(block.kind, block.type_name, block.reason) for block in fusedops.patch(model, **options).heavy}

    model = tiny()
    assert not {kind for kind, *_ in heavy(model)} - {"attention"}  # which transformers 4 keeps
    assert not heavy(model, mlp=False, attention=False)
    replace_forward("model.layers.0.mlp")(model)
    remedy = "28% of the layers' weights; turn off the library or hub kernel that has replaced its forward"
    assert ("mlp", "LlamaMLP", remedy) in heavy(model)
    model = tiny()
    for layer in model.model.layers:
        layer.mlp.up_proj.__class__ = Quantised
    assert ("linear", "Quantised", "19% of") in {(kind, name, text[:6]) for kind, name, text in heavy(model)}
    assert any(name == "PhiMLP" and "torch.compile" in text for _, name, text in heavy(tiny("phi")))
    report = fusedops.patch(model := tiny("mamba"))
    assert "Heavy blocks that are not fused:\n  mixer: 2 x MambaMixer" in str(report)
    assert "100% of the layers' weights; install" in str(report)


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.qkv, self.later = SimpleNamespace(), nn.Linear(4, 12), nn.LazyLinear(4)


def test_a_model_of_ones_own_gets_a_report():
    report = fusedops.patch(model := nn.Sequential(OwnAttention()))
    assert "attention: 1 x OwnAttention (0): 100% of" in str(report) and model


@pytest.fixture
def compiled():
    torch.compiler.reset()
    yield functools.partial(torch.compile, backend="eager", fullgraph=True)
    torch.compiler.reset()


def test_fullgraph_shows_in_the_report_and_to_strict(compiled):
    stock, model, report = twins(small(), mlp=False, rope=False, attention=False)
    for each in (stock, model):
        each.model.norm.variance_epsilon = 0.1
    for _ in range(2):
        assert_same({"loss": train_step(compiled(model))["loss"]}, {"loss": train_step(stock)["loss"]})
    assert losses(report) == (0, 1, 1) and "`fullgraph=True` keeps the head" in str(report)
    assert "1 x `variance_epsilon` changed after patching, in any number of compiled calls" in str(report)
    fusedops.patch(model, strict=True)
    with pytest.raises(Exception, match="strict=True, but this call cannot be fused: `fullgraph=True`"):
        train_step(compiled(model))
    fusedops.patch(model, loss=False, strict=True)
    replace_forward("model.norm")(model)
    with pytest.raises(Exception, match="taken over after patching"):
        train_step(compiled(model))


def test_the_backbone_is_traced_once(compiled):
    traces = []

    def note(_):
        traces.append(None)

    def hook(*_):
        torch._dynamo.comptime.comptime(note)

    stock, model, report = twins(small())
    model.model.embed_tokens.register_forward_hook(hook)
    assert_same({"loss": train_step(compiled(model, fullgraph=False))["loss"]}, {"loss": train_step(stock)["loss"]})
    assert len(traces) == 1 and losses(report) == (1, 0, 0)
    torch.compiler.reset()
    model.model.forward = torch.compiler.disable(model.model.forward)
    train_step(compiled(model, fullgraph=False))
    assert len(traces) == 1 and losses(report) == (2, 0, 0)
