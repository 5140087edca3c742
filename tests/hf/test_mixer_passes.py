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


def _convolve(mixer, x):
    return causal_conv1d_fn(x, mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias, "silu")


def _convolve_and_edit(mixer, x, edit):
    y = _convolve(mixer, x)
    edit(y)
    return y


def _edit_and_mix(y, edit, options):
    edit(y)
    q, k, v = y.mT.unflatten(2, (4, 4))[:, :, 1:].split(1, 2)
    return delta_rule(q, k, v, options["g"], options["beta"], use_qk_l2norm_in_kernel=True)[0]


_FORWARD = """
def forward(self, x, cache=None, edit=None):
    x, gates = torch.cat([self.keys(x), self.values(x)], 2).mT, self.gates(x)
    options = dict(g=-gates[..., :1].exp(), beta=gates[..., 1:].sigmoid(), use_qk_l2norm_in_kernel=True)
    y = _convolve(self, x)
    {}
    q, k, v = y.mT.unflatten(2, (4, 4))[:, :, 1:].split(1, 2)
    return delta_rule(q, k, v, **options)[0]
"""


def edited(lines, folder):
    """A mixer that runs `lines` between its convolution, from x to y, and its delta rule."""
    file, scope = folder / "forward.py", {}
    file.write_text(_FORWARD.format(lines.replace("\n", "\n    ")))
    exec(compile(file.read_text(), file, "exec"), globals(), scope)
    return type("Edited", (Mixer,), scope)()


def _scale_without_a_trace(x):
    x.data.mul_(2)


_HARMLESS = ["pass", "y = y[:, :, -y.shape[2] :]", "edit(gates.new_ones(1))"]
_EDITS = [
    "y.mul_(2)",
    "y *= 2",
    "x.detach().mul_(2)",
    "y.data = 2 * y.data",
    "y = y.clone()",
    "edit(y)",
    "edit(x=y[:, 8:].mT)",
    "_, part = torch.split(y, 8, 1)\nedit(part)",
    "if cache is None:\n    part = y\nedit(part)",
    "if cache is not None:\n    pass\nelif edit(y):\n    pass",
    "for each in [y]:\n    edit(each)",
    "options['y'] = y\nedit(options.pop('y'))",
    "later = lambda: edit(z)\nz = y\nlater()",
    "edit(locals()['y'])",
    "with torch.enable_grad():\n    z = _convolve(self, x)\nedit(z)\ny = z",
    "y = _convolve_and_edit(self, x, edit)",
    "return _edit_and_mix(y, edit, options)",
]


@pytest.mark.parametrize("lines", _HARMLESS + _EDITS)
def test_a_result_that_may_have_been_edited_is_saved(lines, device, tmp_path):
    stock, mixer, report = twins(edited(lines, tmp_path))
    x, edit = torch.randn(2, 7, 6), _scale_without_a_trace
    # With hooks that copy, autograd allows a write to what it has saved.
    with recorded_launches() as launches, torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        expected, ours = block_step(stock, x, edit=edit), block_step(mixer.to(device), x.to(device), edit=edit)
    assert_same({name: each.cpu() for name, each in ours.items()}, expected)
    names = [name for name, _ in launches]
    assert ("causal_conv1d_forward" in names[names.index("gated_delta_rule_forward") :]) == (lines in _HARMLESS)
    assert counts(report) == (1, 0), report


def test_backward_checks_the_convolutions_inputs_and_refuses_a_second_derivative(device, tmp_path):
    _, mixer, _ = twins(edited("pass", tmp_path).to(device))
    y = mixer(torch.randn(2, 7, 6, device=device))
    (gradient,) = torch.autograd.grad(y.sum(), mixer.gates.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gradient.sum(), mixer.conv1d.weight, retain_graph=True)
    mixer.conv1d.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), mixer.gates.weight)
