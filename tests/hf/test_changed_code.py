"""Code that changes after `patch` is obeyed, as the stock model obeys it."""

import copy
import functools
import io
import os
import pickletools
import threading
import types
import warnings
import zipfile

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import fusedops
from tests.support.compiler import Graphs

from .models import (
    LAYERS,
    TRANSFORMERS_4,
    assert_all_fused,
    assert_same,
    block_step,
    calls,
    fp8_model,
    fused_nodes,
    pickled,
    scales_of,
    step,
    tiny,
    tiny_moe,
    train_step,
    twins,
)

pytestmark = pytest.mark.usefixtures("any_size_is_enough")


def assert_obeyed(stock, model, report, kind, change, run):
    """Fused before the change and after it is undone, and the stock result throughout."""
    before = run(stock)
    assert_same(run(model), before)
    fused = report.calls[kind].fused
    assert fused and not report.calls[kind].fell_back
    with pytest.MonkeyPatch.context() as monkeypatch:
        change(monkeypatch)
        changed = run(stock)
        with pytest.raises(AssertionError):
            assert_same(changed, before)
        assert_same(run(model), changed)
    fused = report.calls[kind].fused
    assert_same(run(model), before)
    assert report.calls[kind].fused > fused


def _halved(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


def _halve(owner, name):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, _halved(getattr(owner, name)))


def _halve_linear_calls(monkeypatch):
    call = nn.Module.__call__

    def halving(module, *args, **kwargs):
        return (_halved(call) if isinstance(module, nn.Linear) else call)(module, *args, **kwargs)

    monkeypatch.setattr(nn.Module, "__call__", halving)


_SILU = type(transformers.activations.ACT2FN["silu"])
LLAMA_CHANGES = {
    "rotate_half": ("rope", _halve(modeling_llama, "rotate_half")),
    "its code": ("rope", lambda patch: patch.setattr(modeling_llama.rotate_half, "__code__", (lambda x: x).__code__)),
    "the activation's class": ("mlp", _halve(_SILU, "forward")),
    "its __call__": ("mlp", _halve(_SILU, "__call__")),
    "the norm's __call__": ("norm", _halve(modeling_llama.LlamaRMSNorm, "__call__")),
    "every module's __call__": ("mlp", _halve_linear_calls),
    "F.silu": ("mlp", _halve(functional, "silu")),
    "F.linear": ("mlp", _halve(functional, "linear")),
    "torch.rsqrt": ("norm", _halve(torch, "rsqrt")),
    "Tensor.pow": ("norm", _halve(torch.Tensor, "pow")),
    "Tensor.__neg__": ("rope", _halve(torch.Tensor, "__neg__")),
}


@pytest.mark.parametrize("name", LLAMA_CHANGES)
def test_llama(name, device):
    assert_obeyed(*twins(tiny(device=device)), *LLAMA_CHANGES[name], lambda model: train_step(model, device))


def test_a_norms_method(device):
    stock, model, report = twins(tiny("gemma", device))
    run = functools.partial(step, device=device)
    assert_obeyed(stock, model, report, "norm", _halve(type(model.model.norm), "_norm"), run)


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
@pytest.mark.parametrize("change", [_halve(_SILU, "forward"), _halve(functional, "silu")], ids=["class", "function"])
def test_the_experts_activation(model_type, change, device):
    stock, model, report = twins(tiny_moe(model_type, device))
    assert_obeyed(stock, model, report, "moe", change, functools.partial(step, device=device))


if not TRANSFORMERS_4:

    def test_an_implementation_of_the_users(device):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, batched_mm_experts_forward

        stock, model, report = twins(tiny_moe("mixtral", device))

        def change(monkeypatch):
            monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "halved", _halved(batched_mm_experts_forward))
            for each in (stock, model):
                monkeypatch.setattr(each.config, "_experts_implementation", "halved")

        assert_obeyed(stock, model, report, "moe", change, functools.partial(step, device=device))


def test_a_method_of_lora(device):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock, model, report = twins(peft.get_peft_model(tiny(device=device), config))
    layer = type(model.base_model.model.model.layers[0].mlp.up_proj)
    run = functools.partial(train_step, device=device)
    assert_obeyed(stock, model, report, "mlp", _halve(layer, "_cast_input_dtype"), run)
    assert (report.joins.joined["lora"], report.joins.apart["lora"]) == (2 * 7 * LAYERS, 7 * LAYERS)


SCALE = 1.0
TABLE = {"scale": 1.0}
FACTORS = [1.0]
CONFIG = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))


def _counter():
    factor = 1.0
    return lambda: factor


closure = _counter()


def _default(scale=1.0, *, other=1.0):
    return scale * other * getattr(CONFIG, "extra", 1.0)


def _read(config):
    return config.inner.scale


class Base(nn.Module):
    shared = 1.0

    def scale(self):
        return SCALE * TABLE["scale"] * FACTORS[0] * _read(CONFIG) * closure() * _default() * abs(1.0)


class Norm(Base):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16))

    def scale(self):
        return super().scale() * Base.shared * self.static() * self.computed

    @staticmethod
    def static():
        return 1.0

    @property
    def computed(self):
        return 1.0

    def forward(self, x):
        normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale()
        return self.weight * normed.to(x.dtype)


def _set_first_factor(monkeypatch):
    monkeypatch.setitem(globals(), "FACTORS", [2.0])


ROUTES = {
    "a global": lambda patch: patch.setitem(globals(), "SCALE", 2.0),
    "a dict's entry": lambda patch: patch.setitem(TABLE, "scale", 2.0),
    "a list": _set_first_factor,
    "an object passed on": lambda patch: patch.setattr(CONFIG.inner, "scale", 2.0),
    "an attribute that was missing": lambda patch: patch.setattr(CONFIG, "extra", 2.0, raising=False),
    "a closure": lambda patch: patch.setattr(closure.__closure__[0], "cell_contents", 2.0),
    "a default": lambda patch: patch.setattr(_default, "__defaults__", (2.0,)),
    "a keyword's default": lambda patch: patch.setitem(_default.__kwdefaults__, "other", 2.0),
    "a builtin's name": lambda patch: patch.setitem(globals(), "abs", lambda x: 2.0),
    "a base's method": _halve(Base, "scale"),
    "a class's constant": lambda patch: patch.setattr(Base, "shared", 2.0),
    "a static method": lambda patch: patch.setattr(Norm, "static", staticmethod(lambda: 2.0)),
    "a property": lambda patch: patch.setattr(Norm, "computed", property(lambda self: 2.0)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_value(route, device):
    x = torch.randn(3, 16, device=device)
    assert_obeyed(*twins(Norm().to(device)), "norm", ROUTES[route], lambda block: block_step(block, x))


def test_a_method_set_on_the_instance():
    stock, norm, report = twins(Norm())
    stock.static = norm.static = lambda: 3.0
    x = torch.randn(3, 16)
    assert_same(block_step(norm, x), block_step(stock, x))
    assert report.calls["norm"].reasons == {"`static` changed after patching": 1}


@pytest.mark.parametrize("route", ["a global", "a dict's entry", "an object passed on", "a base's method"])
def test_a_change_reaches_a_compiled_block(route, monkeypatch):
    torch.compiler.reset()
    stock, norm, _ = twins(Norm())
    backend, x = Graphs(), torch.randn(3, 16)
    norm.compile(backend=backend, fullgraph=True)
    assert_same(block_step(norm, x), block_step(stock, x))
    assert "fusedops" in backend.forward[-1]
    ROUTES[route](monkeypatch)
    assert_same(block_step(norm, x), block_step(stock, x))
    assert "fusedops" not in backend.forward[-1]


ONE = torch.ones(())


class NormOfATensor(Norm):
    def scale(self):
        return ONE


class NormOfTheEnvironment(Norm):
    def scale(self):
        return float(os.environ.get("NORM_SCALE", "1"))


@pytest.mark.parametrize(("block", "reason"), [(NormOfATensor, "a Tensor"), (NormOfTheEnvironment, "os,")])
def test_what_could_change_unnoticed_is_left(block, reason):
    report = fusedops.patch(block())
    assert report.counts["norm"] == 0
    assert f"it depends on {reason}" in report.left[0].reason


def test_a_shallow_copy_runs_its_own_modules(device):
    def altered(layer):
        layer = copy.copy(layer)
        layer._modules = {name: copy.copy(child) for name, child in layer._modules.items()}
        layer.input_layernorm.variance_epsilon = 0.5
        for block, name in ((layer.mlp, "up_proj"), (layer.self_attn, "v_proj")):
            other = copy.deepcopy(block._modules[name])
            other.weight.detach().mul_(2)
            block._modules = {**block._modules, name: other}
        return layer

    stock, model, report = twins(tiny(device=device))
    for each in (stock, model):
        each.model.layers[1] = altered(each.model.layers[0])
    assert_same(step(model, device), step(stock, device))
    assert calls(report) == {"mlp": (1, 0), "rope": (1, 0), "norm": (3, 0)}
    assert fusedops.hf.core.patch.patch_of(model.model.layers[1].mlp).counter.fused == 1


def test_a_shallow_copy_of_a_model_outlives_it(device):
    stock, model, _ = twins(tiny(device=device))
    clone = copy.copy(model)
    del model
    assert_same(train_step(clone, device), train_step(stock, device))
    assert fusedops.hf.core.patch.patch_of(clone).counter.fused == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_copy_keeps_its_scales(model_type, duplicate):
    model = fp8_model(model_type)
    fusedops.patch(model, fp8=fusedops.fp8.DelayedScaling(margin=1, amax_history_len=4))
    train_step(model)
    clone = duplicate(model)
    torch.testing.assert_close(train_step(clone), train_step(model), rtol=0, atol=0)
    torch.testing.assert_close(scales_of(clone), scales_of(model), rtol=0, atol=0)


def test_a_pickle_names_one_function_of_ours():
    model = fp8_model("mixtral")
    fusedops.patch(model, fp8=fusedops.fp8.DelayedScaling())
    train_step(model)
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        words = {argument for _, argument, _ in pickletools.genops(archive.read(name)) if isinstance(argument, str)}
    assert {word for word in words if "fusedops" in word} == {"fusedops.hf.pickles load_options"}


def test_a_parametrized_module_is_copied_by_its_class():
    stock, model, _ = twins(tiny())
    for each in (stock, model):
        nn.utils.parametrize.register_parametrization(each.model.norm, "weight", nn.Tanh())
    clone = copy.deepcopy(model)
    model.model.norm.parametrizations.weight.original.detach().zero_()
    assert_same(step(clone), step(stock))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("name", ["model.layers.0.mlp", "model.layers.0.mlp.up_proj", "model.layers"])
def test_a_copy_may_begin_at_a_child_that_refers_to_its_model(name, duplicate):
    stock, model, _ = twins(tiny())
    vars(child := model.get_submodule(name))["whole"] = model
    clone = duplicate(child).whole
    assert_same(step(clone), step(stock))
    assert fused_nodes(clone, "cpu") == fused_nodes(model, "cpu") > 0


class Halving(torch.overrides.TorchFunctionMode):
    def __init__(self, function):
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 0.5 * result if func is self.function and result.is_floating_point() else result


@pytest.mark.parametrize("function", [functional.linear, functional.silu, torch.rsqrt, torch.cat])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_function_mode_is_obeyed(model_type, function, device):
    stock, model, report = twins(fp8_model(model_type, device), attention=device == "cpu")  # A GPU's needs 16 bits.
    ids = torch.arange(3, 27, device=device).view(2, 12)
    with torch.device(device):  # a mode of torch's own
        model(ids, labels=ids)
    assert report.calls["norm"].fused and not any(each.fell_back for each in report.calls.values())
    with Halving(function):
        assert_same(step(model, device), step(stock, device))


@pytest.mark.parametrize("function", [functional.linear, functional.silu])
def test_a_function_mode_is_obeyed_when_compiled(function):
    stock, model, _ = twins(tiny().model.layers[0].mlp)
    for each in (stock, model):
        each.compile(backend="eager", fullgraph=True)
    x = torch.randn(3, 64)
    assert_same(block_step(model, x), block_step(stock, x))
    with Halving(function):
        assert_same(block_step(model, x), block_step(stock, x))


def test_patch_hides_only_the_warnings_of_its_own_probes():
    class WarningNorm(Norm):
        def forward(self, x):
            warnings.warn("from the probe", stacklevel=1)
            thread = threading.Thread(target=warnings.warn, args=("from another thread",))
            thread.start()
            thread.join()
            return super().forward(x)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        report = fusedops.patch(norm := WarningNorm())
        assert warnings.filters == filters
    assert {str(each.message) for each in seen} == {"from another thread"}
    norm(torch.randn(2, 16))
    assert_all_fused(report)
