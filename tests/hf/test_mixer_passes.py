"""The passes around a mixer's two functions: that they are gone, and that code which reads them gets stock's values."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.memory import recorded_launches

from .models import TRANSFORMERS_4, assert_same, block_step, twins
from .test_mixers import counts, each_hybrid, hybrid

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="its mixers call no global functions")

_PASSES = {"aten::repeat_interleave", "aten::softplus", "aten::slice_backward", "aten::exp"}


@each_hybrid
@pytest.mark.parametrize("is_cached", [False, True])
def test_no_pass_is_left_between_the_projections_and_the_norm(model_type, is_cached):
    from transformers import DynamicCache

    _, model, report = twins(hybrid(model_type))
    mixer, x = model.model.layers[0].linear_attn, torch.randn(2, 12, 64, requires_grad=True)
    cache = DynamicCache(config=model.config) if is_cached else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        mixer(x, cache).sum().backward()
    names = [each.name for each in profile.events()]
    assert counts(report) == (1, 0) and not _PASSES.intersection(names)
    # One joins the taps' gradients, or the channels if a cache takes them. Qwen3-Next interleaves two projections too.
    assert names.count("aten::cat") == {"olmo_hybrid": 1, "qwen3_next": 3}.get(model_type, 0)


def causal_conv1d_fn(x, weight, bias=None, activation=None, **kwargs):
    y = F.conv1d(x, weight.unsqueeze(1), bias, padding=weight.shape[-1] - 1, groups=x.shape[1])[:, :, : x.shape[2]]
    return y if activation is None else F.silu(y)


def delta_rule(q, k, v, g, beta, chunk_size=64, output_final_state=False, use_qk_l2norm_in_kernel=False, **kwargs):
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, y = torch.zeros(k.shape[0], *k.shape[2:], v.shape[3]), torch.zeros_like(v)
    for at in range(v.shape[1]):
        state = state * g[:, at, :, None, None].exp()
        update = beta[:, at, :, None] * (v[:, at] - (state * k[:, at, :, :, None]).sum(2))
        state = state + k[:, at, :, :, None] * update[:, :, None]
        y[:, at] = (state * q[:, at, :, :, None]).sum(2) * q.shape[3] ** -0.5
    return y, state if output_final_state else None


class Mixer(torch.nn.Module):
    """`look` gets the variable that `at` names."""

    def __init__(self):
        super().__init__()
        self.keys, self.values, self.gates = (torch.nn.Linear(6, width) for width in (8, 8, 2))
        self.conv1d = torch.nn.Conv1d(16, 16, 3, groups=16)
        self.A_log, self.dt_bias = (torch.nn.Parameter(torch.randn(2)) for _ in range(2))

    def forward(self, x, cache=None, at=None, look=None):
        keys, gates, seen = self.keys(x), self.gates(x), 0
        joined = torch.cat([keys, self.values(x)], dim=-1)
        if at == "joined":
            seen = look(joined)
        joined = joined.transpose(1, 2)
        if at == "transposed":
            seen = look(joined)
        if at == "part":
            seen = look(keys)
        joined = causal_conv1d_fn(joined, self.conv1d.weight.squeeze(1), self.conv1d.bias, "silu")
        q, k, v = torch.split(joined.transpose(1, 2), [4, 4, 8], dim=-1)
        if at == "split":
            seen = look(k)
        q, k, v = (each.unflatten(2, (-1, 4)) for each in (q, k, v))
        q = q.repeat_interleave(2, dim=2)
        k = k.repeat_interleave(2, dim=2)
        if at == "repeated":
            seen = look(k)
        g = -self.A_log.float().exp() * F.softplus(gates.float() + self.dt_bias)
        y, _ = delta_rule(q, k, v, g=g, beta=gates.sigmoid(), use_qk_l2norm_in_kernel=True)
        return y + seen


def _read(x):
    return x.sin().mean()


def _hook(x):
    x.register_hook(lambda gradient: gradient.flip(-1))
    return 0


def _overwrite(x):
    x[:, 1, :2] = 0.5
    return 0


def _read_without_grad(x):
    with torch.no_grad():
        return x.sum()


@pytest.mark.parametrize(
    ("at", "look"),
    [
        (None, None),
        *(
            (at, look)
            for at in ("joined", "transposed", "repeated", "split")
            for look in (_read, _hook, _read_without_grad)
        ),
        *((at, _overwrite) for at in ("joined", "transposed", "repeated")),
    ],
)
def test_code_that_uses_a_spared_copy_gets_stocks_results(at, look, device):
    stock, mixer, report = twins(Mixer())
    x = torch.randn(2, 7, 6)
    expected = block_step(stock, x, at=at, look=look)
    ours = block_step(mixer.to(device), x.to(device), at=at, look=look)
    assert_same({name: each.cpu() for name, each in ours.items()}, expected)
    assert counts(report) == (1, 0), report


def test_a_write_to_what_a_spared_copy_is_made_from_raises():
    _, mixer, _ = twins(Mixer())
    with pytest.raises(RuntimeError, match=r"whose copy was put off.*delta_rule=False"):
        mixer(torch.randn(2, 7, 6), at="part", look=_overwrite)


class Edited(Mixer):
    """`edit` gets the convolution's input and its result, and may return another result."""

    def forward(self, x, cache=None, edit=None):
        x, gates = torch.cat([self.keys(x), self.values(x)], 2).mT, self.gates(x)
        y = causal_conv1d_fn(x, self.conv1d.weight.squeeze(1), self.conv1d.bias, "silu")
        q, k, v = edit(x, y).mT.unflatten(2, (4, 4))[:, :, 1:].split(1, 2)
        return delta_rule(q, k, v, -gates[..., :1].exp(), gates[..., 1:].sigmoid(), use_qk_l2norm_in_kernel=True)[0]


class EditedThroughData(Mixer):
    def forward(self, x, cache=None):
        x, gates = torch.cat([self.keys(x), self.values(x)], 2).mT, self.gates(x)
        y = causal_conv1d_fn(x, self.conv1d.weight.squeeze(1), self.conv1d.bias, "silu")
        y.data.mul_(2)
        q, k, v = y.mT.unflatten(2, (4, 4))[:, :, 1:].split(1, 2)
        return delta_rule(q, k, v, -gates[..., :1].exp(), gates[..., 1:].sigmoid(), use_qk_l2norm_in_kernel=True)[0]


def _scale_detached(x, y):
    y.detach()[:, 8:].mul_(2)
    return y


def _scale_the_input(x, y):
    x.detach().mul_(2)
    return y


def _assign_data(x, y):
    y.data = 2 * y.data
    return y


EDITS = {
    "none": lambda x, y: y,
    "in place": lambda x, y: y.mul_(2),
    "detached": _scale_detached,
    "the input": _scale_the_input,
    "assigned": _assign_data,
    "copied": lambda x, y: y.clone(),
}


@pytest.mark.parametrize("edit", [*EDITS, "through data"])
def test_a_result_that_was_edited_is_saved(edit, device):
    stock, mixer, report = twins(Edited() if edit in EDITS else EditedThroughData())
    x, options = torch.randn(2, 7, 6), {"edit": EDITS[edit]} if edit in EDITS else {}
    # With hooks that copy, autograd allows a write to what it has saved.
    with recorded_launches() as launches, torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        expected, ours = block_step(stock, x, **options), block_step(mixer.to(device), x.to(device), **options)
    assert_same({name: each.cpu() for name, each in ours.items()}, expected)
    assert [name for name, _ in launches].count("causal_conv1d_forward") == 1 + (edit == "none")
    assert counts(report) == (1, 0), report


def test_backward_checks_the_convolutions_inputs_and_refuses_a_second_derivative(device):
    _, mixer, _ = twins(Edited().to(device))
    y = mixer(torch.randn(2, 7, 6, device=device), edit=EDITS["none"])
    (gradient,) = torch.autograd.grad(y.sum(), mixer.gates.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gradient.sum(), mixer.conv1d.weight, retain_graph=True)
    mixer.conv1d.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), mixer.gates.weight)
