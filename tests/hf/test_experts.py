"""transformers 5's experts interface: its flags, custom gates, parallelism, and selection by name."""

import functools
import itertools
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn import functional
from torch.nn.utils import parametrize

import fusedops
from fusedops.hf import PatchError
from fusedops.hf.moe import gate, speed

from .models import LAYERS, MOE_ONLY, assert_same, calls, fused_nodes, gradients, step, tiny_moe, twins

interface = pytest.importorskip("transformers.integrations.moe", reason="transformers 4 has no experts interface")

EXPERTS, HIDDEN, WIDTH = 3, 24, 16


def experts_class(apply_gate=None, finish=None, **flags):
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.alpha, self.act_fn = EXPERTS, 1.25, 1.702, nn.SiLU()
            gated = flags.get("has_gate", True)
            first = ("gate_up_proj", 2 * WIDTH, HIDDEN) if gated else ("up_proj", WIDTH, HIDDEN)
            for name, outputs, inputs in (first, ("down_proj", HIDDEN, WIDTH)):
                shape = (inputs, outputs) if flags.get("is_transposed") else (outputs, inputs)
                setattr(self, name, nn.Parameter(0.3 * torch.randn(EXPERTS, *shape)))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, outputs)))

        def project(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ weight if self.is_transposed else functional.linear(x, weight)
            return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y

        def forward(self, hidden_states, top_k_index, top_k_weights):
            y = torch.zeros_like(hidden_states)
            for expert in range(self.num_experts):
                rows, slots = torch.where(top_k_index == expert)
                pre = self.project("gate_up_proj" if self.has_gate else "up_proj", expert, hidden_states[rows])
                hidden = self._apply_gate(pre) if self.has_gate else self.act_fn(pre)
                y.index_add_(0, rows, self.project("down_proj", expert, hidden) * top_k_weights[rows, slots, None])
            return y if finish is None else finish(y)

    if apply_gate is not None:
        Experts._apply_gate = apply_gate
    return interface.use_experts_implementation(Experts, **flags)


def experts(*args, implementation="eager", **flags):
    return experts_class(*args, **flags)(SimpleNamespace(_experts_implementation=implementation))


def experts_step(module, device="cpu", remote=True):
    """With `remote`, some slots are remote, and both of the first token's are."""
    module.zero_grad()
    generator = torch.Generator().manual_seed(1)
    x, scores = (torch.randn(10, size, generator=generator).to(device).requires_grad_() for size in (HIDDEN, 2))
    index = torch.rand(10, EXPERTS + remote, generator=generator).topk(2).indices
    if remote:
        index[0] = EXPERTS
    y = module(x, index.to(device), top_k_weights=scores)
    y.square().sum().backward()
    return {"y": y.detach(), "dx": x.grad, "dscores": scores.grad, **gradients(module)}


def interleaved(self, pre):
    return self.act_fn(pre[..., ::2]) * pre[..., 1::2]


def clamped(self, pre):
    gate, up = pre.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=self.limit)) * torch.clamp(up, -self.limit, self.limit)


def clamped_with_offset(self, pre):
    gate, up = pre[..., ::2].clamp(None, self.limit), pre[..., 1::2].clamp(min=-self.limit, max=self.limit)
    return (up + 1) * gate * torch.sigmoid(self.alpha * gate)


GATES = {
    "default": (None, {}),
    "ungated": (None, {"has_gate": False}),
    "interleaved": (interleaved, {"is_concatenated": False}),
    "clamped": (clamped, {}),
    "gpt-oss": (clamped_with_offset, {"is_concatenated": False}),
}


@pytest.mark.parametrize(("name", "transposed", "bias"), list(itertools.product(GATES, [False, True], [False, True])))
def test_flags_and_gates(name, transposed, bias, device):
    function, flags = GATES[name]
    stock, module, report = twins(experts(function, is_transposed=transposed, has_bias=bias, **flags).to(device))
    ours = experts_step(module, device)
    assert_same(ours, experts_step(stock, device))
    assert not ours["y"][0].any() and not ours["dx"][0].any()
    assert calls(report) == {"moe": (1, 0)}


def halves(combine):
    return lambda self, pre: combine(*pre.chunk(2, dim=-1))


OTHERS = {
    "up first": (halves(lambda up, gate: functional.silu(gate) * up), None, "not a plain or clamped gate"),
    "distant, on one half": (halves(lambda g, u: functional.silu(g) * u.clamp(-1e4, 1e4)), None, "not a plain or"),
    "two limits": (halves(lambda g, u: functional.silu(g.clamp(max=3)) * u.clamp(-5, 5)), None, "several limits"),
    "from the data": (halves(lambda g, u: functional.silu(g) * u.clamp(max=g * 1e9)), None, "clamps to a tensor"),
    "dropout": (halves(lambda g, u: functional.dropout(functional.silu(g) * u, 1e-9)), None, "uses `dropout`"),
    "scaled sum": (None, lambda y: 1.01 * y, "not the weighted sum"),
    "clamped sum": (None, lambda y: y.clamp(max=1e4), "uses `clamp`"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_left(name):
    function, finish, reason = OTHERS[name]
    report = fusedops.patch(experts(function, finish))
    (left,) = report.left
    assert (report.counts["moe"], left.kind) == (0, "moe")
    assert reason in left.reason


def test_experts_that_multiply_in_fp32_are_left_in_16_bits():
    from transformers.models.openai_privacy_filter.modeling_openai_privacy_filter import OpenAIPrivacyFilterExperts

    config = SimpleNamespace(
        num_local_experts=2, hidden_size=8, intermediate_size=8, swiglu_alpha=1.702, swiglu_limit=7.0
    )
    module = OpenAIPrivacyFilterExperts(config)
    assert fusedops.patch(module).counts["moe"] == 1
    assert "16-bit weights in fp32" in str(fusedops.patch(module.bfloat16()))


class Tagged(torch.Tensor):
    pass


class Doubled(nn.Module):
    def __init__(self, tagged):
        super().__init__()
        self.tagged = tagged

    def forward(self, weight):
        return (2 * weight).as_subclass(Tagged) if self.tagged else 2 * weight


# name: (the gate, a change, the reason if the call then falls back)
CHANGES = {
    "limit": (clamped, lambda module: setattr(module, "limit", 0.5), None),
    "activation": (clamped, lambda module: setattr(module, "act_fn", nn.GELU("tanh")), None),
    "class's gate": (
        clamped,
        lambda module: setattr(type(module), "_apply_gate", interleaved),
        "`_apply_gate` changed",
    ),
    "parametrized": (
        None,
        lambda module: parametrize.register_parametrization(module, "down_proj", Doubled(False)),
        None,
    ),
    "alpha": (clamped_with_offset, lambda module: setattr(module, "alpha", 1.7), "not a plain or clamped gate"),
    "own gate": (None, lambda module: setattr(module, "_apply_gate", clamped.__get__(module)), "`_apply_gate`"),
    "hook": (None, lambda module: module.act_fn.register_forward_hook(lambda *call: 2 * call[2]), "has hooks"),
    "subclass": (
        None,
        lambda module: parametrize.register_parametrization(module, "down_proj", Doubled(True)),
        "Tagged",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_is_noticed(name, device):
    function, change, reason = CHANGES[name]
    stock, module, report = twins(experts(function).to(device))
    experts_step(module, device)
    change(stock), change(module)
    assert_same(experts_step(module, device), experts_step(stock, device))
    assert calls(report) == {"moe": (1, 1) if reason else (2, 0)}
    assert (reason or "") in str(report)


def test_parametrizing_for_each_call_starts_no_new_probe():
    module = experts(implementation="fusedops")
    experts_step(module)
    probes = len(gate._findings)
    parametrize.register_parametrization(module, "down_proj", Doubled(False))
    experts_step(module)
    assert len(gate._findings) == probes


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    torch.distributed.destroy_process_group()


def parallelise(module, mesh, style):
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, MoeExpertsParallel

    if style == "tensor":
        return MoeExpertsParallel().install_forward(module, mesh)
    if "ep_dispatch_experts" not in ALL_PARALLEL_STYLES:  # Older releases have one wrapper for both.
        return MoeExpertsParallel().install_forward(module, mesh, is_expert_parallel=True)
    return ALL_PARALLEL_STYLES["ep_dispatch_experts"].install_forward(module, mesh, tp_mesh=mesh)


@pytest.mark.parametrize("style", ["tensor", "expert"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_inside_the_wrappers_of_parallelism(patch_first, style, mesh):
    module, step_locally = experts(), functools.partial(experts_step, remote=False)
    expected = step_locally(module)
    report = fusedops.patch(module) if patch_first else None
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh, [Replicate()])))
    wrapper = parallelise(module, mesh, style).forward
    for _ in range(2):
        report = report or fusedops.patch(module, strict=True)
        ours = step_locally(module)
        assert_same({name: ours[name].to_local() if "proj" in name else ours[name] for name in ours}, expected)
        assert calls(report) == {"moe": (1, 0)}
        earlier, report = report, None
    fusedops.unpatch(module)
    step_locally(module)
    assert module.forward is wrapper
    assert calls(earlier) == {"moe": (1, 0)}


def test_patch_yields_to_faster_code_but_selection_does_not(device, monkeypatch):
    monkeypatch.setattr(speed, "slower_reason", lambda *args: "it is slow")
    model = tiny_moe("mixtral", device)
    report = fusedops.patch(model, **MOE_ONLY)
    assert not fused_nodes(model, device)
    assert report.calls["moe"].reasons == {"it is slow": LAYERS}
    fusedops.patch(model, **MOE_ONLY, strict=True)
    with pytest.raises(PatchError, match="it is slow"):
        step(model, device)
    model.set_experts_implementation("fusedops")
    assert fused_nodes(model, device)
    fusedops.unpatch(model)
    assert fused_nodes(model, device)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_selected_by_name(model_type, device, tmp_path):
    stock = tiny_moe(model_type, device, experts_implementation=None)
    stock.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM
    model = load.from_pretrained(tmp_path, experts_implementation="fusedops").to(device).train()
    assert fused_nodes(load.from_config(model.config, experts_implementation="fusedops").to(device), device)
    stock.set_experts_implementation("eager")
    gate._findings.clear()  # so that the gate is first probed inside a checkpointed forward
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(model, device), step(stock, device))
    assert fused_nodes(model, device)


def test_a_norm_after_each_expert_is_not_dropped():
    module = experts(implementation="fusedops")
    module.has_post_expert_norm = True
    with pytest.raises(ValueError, match="followed by a norm"):
        experts_step(module)
    assert "followed by a norm" in fusedops.patch(module).left[0].reason


def test_selection_raises_for_what_it_cannot_run():
    module = experts(OTHERS["two limits"][0], implementation="fusedops")
    with pytest.raises(ValueError, match=r'"fusedops" cannot run Experts: its gate .* limits, \[3.0, 5.0\]'):
        experts_step(module)


@pytest.mark.parametrize("fusedops_first", [False, True])
def test_the_name_is_known_in_either_import_order(fusedops_first):
    ours = "import fusedops; assert not {'torch', 'transformers', 'fusedops.hf'} & (sys.modules.keys() - before)"
    theirs = "from transformers.integrations import moe"
    source = f"""
        import sys
        {"" if fusedops_first else theirs}
        before = set(sys.modules)
        {ours}
        {theirs}
        assert type(moe.__loader__).__name__ == type(moe.__spec__.loader).__name__ == "SourceFileLoader"
        assert "fusedops" in moe.ALL_EXPERTS_FUNCTIONS and "fusedops.hf" not in sys.modules
    """
    if fusedops_first:  # The adapter loads, and the gate is probed, while Dynamo traces.
        source += """
        import torch
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts
        module = MixtralExperts(MixtralConfig(hidden_size=32, intermediate_size=8, experts_implementation="fusedops"))
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        inputs = torch.randn(2, 32), torch.tensor([[0], [5]]), torch.ones(2, 1)
        y = torch.compile(module, backend="eager", fullgraph=True)(*inputs)
        module.config._experts_implementation = "eager"
        torch.testing.assert_close(y, module(*inputs), atol=1e-3, rtol=1e-4)
        """
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True)
