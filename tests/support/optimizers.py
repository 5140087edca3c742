"""Seeded parameters and gradients for the optimizer, and readers of its state that use none of its code."""

import torch

from tests.support.accuracy import assert_same_results

# Empty, within a thread's piece, around a block of scales, and past a GPU block's and a run of squares' values.
SHAPES = [(), (0, 3), (1,), (7,), (3, 11), (5, 64), (2, 3, 5), (8, 1024), (33, 1001)]
FORMS = {
    f"{name}-{bits}": (dtype, bits)
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
    for bits in (32, 8)
}


def drawn(shapes, seed, device, dtype):
    """The same values for any dtype and device, as they are exact in bf16."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).bfloat16().to(device, dtype) for shape in shapes]


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(each / 64) for each in drawn(shapes, 1000, device, dtype)]


def parameters_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def set_gradients(weights, seed):
    for weight, gradient in zip(weights, drawn([each.shape for each in weights], seed, "cpu", None), strict=True):
        weight.grad = gradient.to(weight)


def train(optimizer, seeds):
    for seed in seeds:
        set_gradients(parameters_of(optimizer), seed)
        optimizer.step()
    return optimizer


def master(optimizer, weight):
    """Its fp32 value."""
    if weight.dtype == torch.float32:
        return weight.detach()
    if weight.numel() == 0:
        return weight.detach().float()
    low = optimizer.state[weight]["remainder"].view(torch.int16).squeeze(-1)
    return (weight.detach().float().view(torch.int32) + low).view(torch.float32)


def moments(state):
    """The first, and the root of the second, in float64."""
    if "codes" not in state:
        return state["exp_avg"].double(), state["exp_avg_sq"].double().sqrt()
    first, root = state["codes"].view(-1, 2).long().unbind(1)
    scales = state["scales"].view(-1, 2).double().repeat_interleave(32, 0)[: len(first)]

    def level(code, steps):
        return 2.0 ** (code // steps + 1) * (1 + (code % steps).double() / steps) - 2

    values = level(first % 128, 16) * (1 - first // 128 * 2) * scales[:, 0], level(root, 32) * scales[:, 1]
    return tuple(each.view(state["codes"].shape[:-1]) for each in values)


def snapshot(optimizer):
    """A copy of every weight and all its state."""
    held = [{"weight": each, **optimizer.state.get(each, {})} for each in parameters_of(optimizer)]
    return {f"{name} {index}": each.detach().clone() for index, own in enumerate(held) for name, each in own.items()}


def assert_same_training(ours, expected):
    assert_same_results(snapshot(ours), snapshot(expected))


def off_alignment(tensor):
    """A copy that starts one element after an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())
