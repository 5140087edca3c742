"""FP8 parameters under torch's optimizers."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch.nn import Parameter
from torch.optim import LBFGS, SGD, Adafactor, AdamW, Optimizer
from torch.optim.optimizer import _default_to_fused_or_foreach

from fusedops import fp8, nn
from tests.support.accuracy import assert_same_bits
from tests.support.fp8_parameters import assert_same_bytes, draw_weight, each_layout, reloaded, rounded_as
from tests.support.fp8_reference import each_recipe


class _ThroughData(Optimizer):
    """As older optimizers are written: on a copy of `.data`, and changing it before their state is filled."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.99)
            if not self.state[each]:
                self.state[each]["sum"] = torch.zeros_like(each)
            each.data.copy_(each.data.float().sub_(self.state[each]["sum"].add_(each.grad), alpha=1e-3))


_PATHS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPTIMIZERS = {
    "sgd": partial(SGD, lr=1e-2),
    **{f"sgd-{name}": partial(SGD, lr=1e-2, momentum=0.9, weight_decay=0.1, **path) for name, path in _PATHS.items()},
    **{f"adamw-{name}": partial(AdamW, weight_decay=0.1, **path) for name, path in _PATHS.items()},
    "adafactor": Adafactor,
    "through-data": _ThroughData,
}


def _step(optimizer, steps=1):
    for _ in range(steps):
        for each in optimizer.param_groups[0]["params"]:
            each.grad = torch.ones_like(each)
        optimizer.step()


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_master_moves_as_an_ordinary_parameter(device, make, dtype, blockwise):
    weight = draw_weight(device, blockwise, dtype)
    plain = Parameter(weight.dequantize().detach())
    groups = [[each, Parameter(torch.ones(5, dtype=dtype, device=device))] for each in (weight, plain)]
    optimizers = [make(group) for group in groups]
    for _ in range(4):
        gradients = [torch.randn_like(each) for each in groups[1]]
        for group, optimizer in zip(groups, optimizers, strict=True):
            for each, gradient in zip(group, gradients, strict=True):
                each.grad = gradient.clone()
            torch.nn.utils.clip_grad_norm_(group, 1.0)
            optimizer.step()
        assert_same_bits(optimizers[0].state[weight]["master_weight"], plain)
        assert_same_bytes(weight, rounded_as(weight, plain))
        assert_same_bits(groups[0][1], groups[1][1])


@each_layout
def test_steps_far_below_a_code_add_up(device, blockwise):
    weight = draw_weight(device, blockwise)
    with torch.no_grad():
        weight.fill_(1).masked_fill_(torch.arange(40, device=device) % 32 == 0, 3.5)
    before, optimizer = weight.detach().clone(), SGD([weight], lr=2**-8)
    weight.grad = (before == 1).float()
    optimizer.step()
    assert_same_bytes(weight, before)
    for _ in range(63):
        optimizer.step()
    assert weight.unique().tolist() == [0.75, 3.5]


@each_layout
def test_a_closure_sees_each_change(device, blockwise):
    weight, target = draw_weight(device, blockwise), torch.randn(12, 40, device=device)
    optimizer = LBFGS([weight], max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := (weight.dequantize() - target).square().sum()).backward()
        return loss

    assert optimizer.step(closure) > 100 * closure()


@each_layout
@pytest.mark.parametrize("part", [lambda w: w.data, lambda w: w.data[6:]], ids=["whole", "gemm"])
def test_an_assignment_overrules_the_master(device, blockwise, part):
    weight = draw_weight(device, blockwise)
    optimizer = SGD([weight], lr=2**-12)
    _step(optimizer)
    expected = Parameter(optimizer.state[weight]["master_weight"].clone())
    part(weight).fill_(7)
    part(expected).fill_(7)
    _step(optimizer)
    assert_same_bits(optimizer.state[weight]["master_weight"], expected - 2**-12)


def test_only_trained_weights_have_masters_and_a_new_value_frees_them(device):
    trained, idle = draw_weight(device, False), draw_weight(device, False)
    optimizer = AdamW([trained, idle])
    trained.grad = torch.ones_like(trained)
    optimizer.step()
    assert idle not in optimizer.state
    master = weakref.ref(optimizer.state[trained]["master_weight"])
    optimizer.state.clear()
    trained.data = type(trained).quantize(trained)
    assert master() is None
    with pytest.raises(RuntimeError, match="would round away"):
        trained.data.add_(1e-4)
    assert _default_to_fused_or_foreach([trained], False)[1] == (device == "cuda")


def test_a_master_of_another_shape_is_refused():
    weight = draw_weight("cpu", False)
    optimizer = SGD([weight])
    optimizer.state[weight]["master_weight"] = torch.zeros(1, 40)
    with pytest.raises(ValueError, match=r"master_weight has shape \[1, 40\], but its FP8 parameter \[12, 40\]"):
        _step(optimizer)


@each_layout
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_loss_scaler_skips_changes_nothing(device, blockwise, fused):
    weight = draw_weight(device, blockwise)
    optimizer, scaler = AdamW([weight], fused=fused), torch.amp.GradScaler(device)
    _step(optimizer)
    before, master = weight.detach().clone(), optimizer.state[weight]["master_weight"].clone()
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert_same_bytes(weight, before)
    assert_same_bits(optimizer.state[weight]["master_weight"], master)


def _run(device, recipe, dtype):
    with fp8.fp8_model_init(recipe=recipe):
        layer = nn.BatchedLinear(4, 40, 24, params_dtype=dtype, device=device)
    return layer, AdamW(layer.parameters(), fused=True)


def _train(layer, optimizer, recipe, batches):
    for x in batches:
        optimizer.zero_grad()
        with fp8.fp8_autocast(fp8_recipe=recipe):
            y = layer(x, [5, 0, 20, 7])
        y.float().square().mean().backward()
        optimizer.step()


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", ["model first", "optimizer first", "rewound", "deepcopy"])
def test_resuming_gives_the_bits_of_an_unbroken_run(device, recipe, dtype, how):
    batches, unbroken = torch.randn(6, 32, 40, device=device).to(dtype), _run(device, recipe, dtype)
    _train(*unbroken, recipe, batches[:3])
    states = reloaded([each.state_dict() for each in unbroken], map_location="cpu")
    resumed = copy.deepcopy(unbroken) if how == "deepcopy" else _run(device, recipe, dtype)
    if how == "rewound":
        _train(*resumed, recipe, batches[:2])
    if how != "deepcopy":
        for index in (1, 0) if how == "optimizer first" else (0, 1):
            resumed[index].load_state_dict(states[index])
    for run in (unbroken, resumed):
        _train(*run, recipe, batches[3:])
    for name in ("weight0", "weight1"):
        ours, expected = getattr(resumed[0], name), getattr(unbroken[0], name)
        assert_same_bytes(ours, expected)
        assert_same_bits(resumed[1].state[ours]["master_weight"], unbroken[1].state[expected]["master_weight"])


@pytest.mark.cuda
@each_layout
def test_a_step_is_captured_in_a_cuda_graph(blockwise):
    captured = draw_weight("cuda", blockwise)
    eager = copy.deepcopy(captured)
    optimizers = [AdamW([each], fused=True, capturable=True) for each in (captured, eager)]
    _step(optimizers[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizers[0].step()
    for _ in range(5):
        graph.replay()
    _step(optimizers[1], 6)
    assert_same_bytes(captured, eager)
