"""Which MLPs are recognised, and what a patched one does with children that it did not expect."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.models.mixtral import modeling_mixtral

import fusedops
from fusedops.autograd import gated_mlp

from .models import TRANSFORMERS_4, assert_all_fused, assert_same, block_step, calls, tiny_config, twins


class MLP(nn.Module):
    """Has the children for every form below; `body` picks the form."""

    def __init__(self, body=None, activation="silu", bias=False):
        super().__init__()
        sizes = (8, 12), (8, 12), (8, 24), (12, 8)
        self.w1, self.w3, self.both, self.w2 = (nn.Linear(*each, bias=bias) for each in sizes)
        self.act = ACT2FN[activation]
        self.body = body or plain
        self.limit = None

    def forward(self, x):
        return self.body(self, x)


def plain(m, x):
    return m.w2(m.act(m.w1(x)) * m.w3(x))


def packed(m, x):
    gate, up = m.both(x).chunk(2, dim=-1)
    return m.w2(up * m.act(gate))


def packed_up_first(m, x):
    halves = torch.chunk(m.both(x), 2, -1)
    return m.w2(m.act(halves[1]) * halves[0])


def up_first(m, x):
    return m.w2(m.w3(x) * m.act(m.w1(x)))


def functional(m, x):
    return m.w2(F.gelu(m.w1(x), approximate="tanh") * m.w3(x))


def limited(m, x):
    gate = m.w1(x)
    return m.w2(m.act(gate if m.limit is None else gate.clamp(max=m.limit)) * m.w3(x))


def changed_in_place(m, x):
    gate = m.w1(x)
    gate.mul_(2)
    return m.w2(m.act(gate) * m.w3(x))


def split_over_tokens(m, x):
    gate, up = m.both(x).chunk(2, dim=0)
    return m.w2(m.act(gate) * up)


NEAR_MISSES = {
    "a distant clamp": lambda m, x: m.w2(m.act(m.w1(x).clamp(max=1e4)) * m.w3(x)),
    "a multiplier": lambda m, x: plain(m, x) * 1.001,
    "a residual": lambda m, x: x + plain(m, x),
    "dropout": lambda m, x: F.dropout(plain(m, x), 0.1, m.training),
    "a random skip": lambda m, x: x if torch.rand([]) < 1e-9 else plain(m, x),
    "only in evaluation": lambda m, x: plain(m, x) if m.training else up_first(m, 2 * x),
    "a branch on the shape": lambda m, x: plain(m, x) if x.shape[0] < 1000 else x,
    "a branch on a child": lambda m, x: plain(m, x) if isinstance(m.w2, nn.Linear) else x,
    "a weight read": lambda m, x: F.linear(m.act(m.w1(x)) * m.w3(x), m.w2.weight),
    "a detach": lambda m, x: m.w2(m.act(m.w1(x)) * m.w3(x).detach()),
    "two activations": lambda m, x: m.w2(m.act(m.w1(x)) * m.act(m.w3(x))),
    "a state": lambda m, x: setattr(m, "last", x) or plain(m, x),
    "a step in place": changed_in_place,
    "a split over tokens": split_over_tokens,
}


pytestmark = pytest.mark.usefixtures("any_size_is_enough")


def check(stock, mlp, device):
    """Returns whether the whole MLP ran as one op."""
    x = torch.randn(2, 5, 8, device=device)
    with mock.patch.object(gated_mlp, "apply_checked", wraps=gated_mlp.apply_checked) as whole:
        assert_same(block_step(mlp, x), block_step(stock, x))
    return whole.called


@pytest.mark.parametrize("body", [plain, packed, packed_up_first, up_first, functional, limited])
@pytest.mark.parametrize("bias", [False, True])
def test_forms(body, bias, device):
    stock, mlp, report = twins(MLP(body, bias=bias).to(device), strict=True)
    assert check(stock, mlp, device) == (not bias and body is not packed_up_first)
    assert_all_fused(report)


def test_each_instance_keeps_its_activation(device):
    names = ["silu", "swish", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2"]
    mlps = nn.ModuleList([MLP(activation=name) for name in (*names, "gelu", "gelu")])
    mlps[-2].act, mlps[-1].act = nn.GELU(), nn.GELU("tanh")
    stock, mlps, report = twins(mlps.to(device), strict=True)
    for pair in zip(stock, mlps, strict=True):
        check(*pair, device)
    assert calls(report) == {"mlp": (len(mlps), 0)}


@pytest.mark.parametrize("activation", ["gelu_10", "relu6", "leaky_relu", "prelu", "sigmoid", "linear", "gelu_new"])
def test_other_activations_are_left(activation):
    report = fusedops.patch(MLP(activation=activation))
    assert report.counts["mlp"] == 0
    assert "its activation has no kernel" in str(report)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name):
    mlp = MLP(NEAR_MISSES[name])
    state = torch.get_rng_state()
    report = fusedops.patch(mlp)
    assert report.counts["mlp"] == 0
    assert [block.kind for block in report.left] == ["mlp"]
    assert torch.equal(torch.get_rng_state(), state)
    assert not hasattr(mlp, "last")


def test_a_flag_is_read_from_each_instance_and_watched(device):
    mlps = nn.ModuleList([MLP(limited), MLP(limited)])
    mlps[1].limit = 0.1
    stock, mlps, report = twins(mlps.to(device))
    assert [block.name for block in report.left] == ["1"]
    stock[0].limit = mlps[0].limit = 0.1
    check(stock[0], mlps[0], device)
    assert report.calls["mlp"].reasons == {"`limit` changed after patching": 1}


CHANGES = {
    "hook": lambda m: m.act.register_forward_hook(lambda module, args, y: 2 * y),
    "pre-hook": lambda m: m.act.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
    "backward hook": lambda m: m.act.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "own forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "replaced": lambda m: setattr(m, "act", nn.Tanh()),
    "setting": lambda m: setattr(m.act, "approximate", "tanh"),
    "broadcast up": lambda m: m.w3.register_forward_hook(lambda module, args, y: y[..., :1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_patching_fall_back(name, device):
    mlp = MLP()
    mlp.act = nn.GELU()
    stock, mlp, report = twins(mlp.to(device))
    for module in (stock, mlp):
        CHANGES[name](module)
    check(stock, mlp, device)
    assert calls(report) == {"mlp": (0, 1)}


def test_global_hooks_see_the_activation(device):
    _, mlp, report = twins(MLP().to(device))
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        mlp(torch.ones(1, 8, device=device))
    assert mlp.act in seen
    assert calls(report) == {"mlp": (0, 1)}


class Quantised(nn.Module):
    """Its `weight` is not the matrix that it applies."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("weight", (100 * linear.weight.detach()).to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight / 100)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


WRAPPINGS = {
    "quantised": lambda m: setattr(m, "w1", Quantised(m.w1)),
    "hook": lambda m: m.w3.register_forward_hook(lambda module, args, y: y + 1),
    "backward hook": lambda m: m.w2.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "parametrised": lambda m: nn.utils.parametrizations.weight_norm(m.w2),
    "subclass": lambda m: setattr(m.w2, "__class__", Doubled),
    "own forward": lambda m: setattr(m.w1, "forward", lambda x: nn.Linear.forward(m.w1, 2 * x)),
    "bias": lambda m: setattr(m.w1, "bias", nn.Parameter(m.w1.weight.new_ones(12))),
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_projections_that_stop_being_plain_are_called_as_modules(name, device):
    stock, mlp, report = twins(MLP().to(device))
    assert check(stock, mlp, device)
    for module in (stock, mlp):
        WRAPPINGS[name](module)
    assert not check(stock, mlp, device)
    assert_all_fused(report, passes=2)


def test_plain_projections_compile(device):
    torch.compiler.reset()
    stock, mlp, _ = twins(MLP().to(device), strict=True)
    mlp.compile(fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 5, 8, device=device)
    assert_same(block_step(mlp, x), block_step(stock, x))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("body", [up_first, packed, functional])
def test_a_fallback_runs_each_projection_once_and_in_order(body, device):
    stock, mlp, report = twins(MLP(body).to(device))
    orders = {stock: [], mlp: []}
    for module, order in orders.items():
        for name in ("w1", "w3", "both", "w2"):
            getattr(module, name).register_forward_hook(lambda *_, name=name, order=order: order.append(name))
    x = torch.randn(3, 8, device=device).as_subclass(Subclass)
    y = mlp(x=x)
    assert type(y) is Subclass
    assert torch.equal(y, stock(x))
    assert orders[mlp] == orders[stock]
    assert report.calls["mlp"].reasons == {"an input is a Subclass, not a plain tensor": 1}


def test_an_expert_with_no_tokens(device):
    expert = modeling_mixtral.MixtralBlockSparseTop2MLP(tiny_config("mixtral")) if TRANSFORMERS_4 else MLP()
    stock, expert, report = twins(expert.to(device), strict=True)
    x = torch.empty(0, expert.w1.in_features, device=device)
    ours = block_step(expert, x)
    assert_same(ours, block_step(stock, x))
    assert not ours["w1.weight"].any()
    assert_all_fused(report)
