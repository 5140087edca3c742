"""The gated MLP modules against Hugging Face's. Runs under transformers 4.57 and 5."""

from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from transformers import LlamaConfig, MixtralConfig, Phi3Config
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mixtral import modeling_mixtral
from transformers.models.phi3.modeling_phi3 import Phi3MLP

import fusedops
from tests.support import linear_ops, modules
from tests.support.accuracy import assert_allclose, assert_same_results
from tests.support.memory import recorded_launches
from tests.support.ops import flat_results, randn

TOLERANCES = {torch.float32: (1, 1e-5), torch.bfloat16: (1e4, 1e-2)}


class LocalMixtralExpert(torch.nn.Module):
    """For transformers 5, which no longer has a module for one expert."""

    def __init__(self, config):
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.w1, self.w2, self.w3 = (
            torch.nn.Linear(*sizes, bias=False) for sizes in ((hidden, inner), (inner, hidden), (hidden, inner))
        )
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, x):
        return self.w2(self.activation(self.w1(x)) * self.w3(x))


FAMILIES = {
    "llama": (LlamaConfig, "SwiGLUMLP", LlamaMLP),
    "phi3": (Phi3Config, "PackedSwiGLUMLP", Phi3MLP),
    "mixtral": (
        MixtralConfig,
        "BlockSparseTop2MLP",
        getattr(modeling_mixtral, "MixtralBlockSparseTop2MLP", LocalMixtralExpert),
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


# In the order of gated_mlp's arguments.
PROJECTIONS = {
    "SwiGLUMLP": ("gate_proj", "up_proj", "down_proj"),
    "PackedSwiGLUMLP": ("gate_up_proj", "down_proj"),
    "BlockSparseTop2MLP": ("w1", "w3", "w2"),
}


pytestmark = pytest.mark.usefixtures("any_size_is_enough")


def check_module(ours, theirs, x, **options):
    """With the terms of the products that a plain MLP sums."""
    names = [f"{name}.weight" for name in PROJECTIONS[type(ours).__name__]]
    op = linear_ops.GATED_MLP if len(names) == 3 else linear_ops.PACKED_MLP

    def terms(grads, x, *values):
        given = dict(zip(dict(ours.named_parameters()), values, strict=True))
        found = op.terms(grads, x, *(given[name] for name in names), activation=ours.activation)
        return found | {f"d{name}": found[f"d{own}"] for name, own in zip(names, op.parameters, strict=True)}

    return modules.check_module(ours, theirs, x, terms=terms, **options)


def runs_whole(module, x):
    with recorded_launches() as launches:
        module(x)
    return any(name == "dense_gemm" for name, _ in launches)


def build(family, hidden=64, intermediate=136, **settings):
    """Our module and Hugging Face's."""
    config_class, our_name, their_class = FAMILIES[family]
    config = config_class()
    for name, value in {"hidden_size": hidden, "intermediate_size": intermediate, **settings}.items():
        setattr(config, name, value)
    return getattr(fusedops.nn, our_name)(config), their_class(config)


@each_family
@pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(2, 256, 256, 512), (6, 42, 123, 431)], ids=str)
def test_reference_cases(device, family, dtype, shape):
    batch, seq, hidden, intermediate = shape
    with torch.device("meta"):
        # Configured for other sizes than the weights have: sizes and strides must come from the tensors.
        ours, _ = build(family, *((hidden, intermediate) if family == "mixtral" else (4096, 11008)))
        _, theirs = build(family, hidden, intermediate)
    ours.to_empty(device=device)
    for name, template in theirs.named_parameters():
        ours.get_parameter(name).data = torch.randn(template.shape[::-1]).to(device, dtype).T

    results, eager, _ = check_module(ours, theirs, randn((batch, seq, hidden), dtype, device))
    assert_allclose(results, eager, *TOLERANCES[dtype])


@each_family
def test_checkpoints_load_both_ways(family):
    ours, theirs = build(family)
    ours.load_state_dict(theirs.state_dict())
    assert_same_results(ours.state_dict(), theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@each_family
@pytest.mark.parametrize("hidden_act", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2"])
def test_honours_the_activation(device, family, hidden_act):
    ours, theirs = build(family, hidden_act=hidden_act)
    check_module(ours.to(device), theirs, randn((3, 11, 64), device=device))


def test_honours_mlp_bias(device):
    ours, theirs = build("llama", mlp_bias=True)
    check_module(ours.to(device), theirs, randn((3, 11, 64), device=device))


@each_family
def test_fp32_weights_under_autocast(device, family):
    ours, theirs = build(family)
    autocast = partial(torch.autocast, device, torch.bfloat16)
    check_module(ours.to(device), theirs, randn((3, 11, 64), device=device), context=autocast)


@each_family
def test_no_tokens_give_zero_weight_gradients(device, family):
    ours, _ = build(family)
    y = ours.to(device)(randn((0, 64), device=device))
    y.sum().backward()
    assert y.shape == (0, 64)
    assert not any(parameter.grad.any() for parameter in ours.parameters())


@each_family
def test_a_second_step_uses_the_new_weights(device, family):
    """Fused AdamW changes weights without bumping their version counter, so a cache would go stale."""
    ours, theirs = build(family)
    x = randn((33, 64), device=device)
    optimizer = torch.optim.AdamW(ours.to(device).parameters(), lr=0.1, fused=True)
    ours(x).square().sum().backward()
    optimizer.step()
    check_module(ours, theirs, x)


@each_family
def test_calls_its_projections_so_that_hooks_run(device, family):
    ours, theirs = build(family)
    for module in (*ours.modules(), *theirs.modules()):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, args, output: 2 * output)
    check_module(ours.to(device), theirs, randn((33, 64), device=device))


@each_family
def test_each_call_decides_whether_the_projections_are_plain(device, family):
    ours, x = build(family)[0].to(device), randn((5, 64), device=device)
    for projection in ours.children():
        assert runs_whole(ours, x)
        with projection.register_forward_pre_hook(lambda module, args: None):
            assert not runs_whole(ours, x)
    torch.nn.utils.parametrizations.weight_norm(projection)
    assert not runs_whole(ours, x)


@each_family
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_jit_trace_records_the_projections(device, family):
    ours, x = build(family)[0].to(device), randn((5, 64), device=device)
    traced = torch.jit.trace(ours, torch.zeros_like(x), check_trace=False)
    torch.testing.assert_close(traced(x), ours(x))


@pytest.mark.cuda
@each_family
def test_little_work_on_a_gpu_is_left_to_the_projections(monkeypatch, family):
    monkeypatch.setattr(fusedops.nn.plain, "LEAST_GPU_WORK", 6 * 64 * 136)
    ours, theirs = build(family)
    assert runs_whole(ours.cuda(), randn((2, 3, 64), device="cuda"))
    assert not runs_whole(ours, randn((5, 64), device="cuda"))
    check_module(ours, theirs, randn((5, 64), device="cuda"))


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(device, family, reentrant):
    ours = build(family)[0].to(device)
    inputs = {"x": randn((33, 64), device=device), **dict(ours.named_parameters())}
    dy = torch.randn_like(inputs["x"])
    plain = flat_results(ours(inputs["x"]), inputs, [dy])
    y = torch.utils.checkpoint.checkpoint(ours, inputs["x"], use_reentrant=reentrant)
    y.backward(dy)
    assert_same_results({"out0": y, **{f"d{name}": tensor.grad for name, tensor in inputs.items()}}, plain)
