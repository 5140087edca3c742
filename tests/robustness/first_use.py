"""A program whose threads all make their first call at once: `python -m tests.robustness.first_use DEVICE`."""

import multiprocessing
import random
import sys

import torch
import torch._dynamo  # The adapter needs it. Here it is loaded once for all rounds.

import fusedops
from tests.robustness.threads import at_once


def _calls(device):
    def draw(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    x, weight, stack, heads = draw(64, 64), draw(64, 64), draw(2, 64, 64), draw(1, 2, 64, 64)
    labels, offsets = torch.arange(64, device=device), torch.tensor([24, 64], device=device)

    def fp8_layer():
        layer = fusedops.nn.Linear(64, 64, bias=False, params_dtype=x.dtype, device=device)
        layer.weight.detach().copy_(weight)
        with fusedops.fp8.fp8_autocast():
            return layer(x)

    def patched():
        norm = torch.nn.RMSNorm(64, 1e-6, device=device, dtype=x.dtype)
        fusedops.patch(norm)
        return norm(x)

    return [
        lambda: fusedops.swiglu(x, x),
        lambda: fusedops.ops.rms_norm.forward(x, weight[0]),
        lambda: fusedops.rope(heads, heads, x, x)[0],
        lambda: fusedops.gated_mlp(x, weight, weight, weight),
        lambda: fusedops.packed_gated_mlp(x, weight, weight[:, :32]),
        lambda: fusedops.grouped_linear(x, stack, offsets),
        lambda: fusedops.moe_experts(x, stack, stack[..., :32], labels[:, None] % 2, x[:, :1]),
        lambda: fusedops.cross_entropy(x, labels),
        lambda: fusedops.linear_cross_entropy(x, weight, labels),
        lambda: fusedops.autograd.SwiGLUFunction.apply(x, x),
        lambda: fusedops.fp8.is_fp8_available() and x,
        fp8_layer,
        patched,
    ]


def _race(device, seed):
    assert "fusedops.autograd" not in sys.modules
    calls = _calls(device)
    random.Random(seed).shuffle(calls)
    for call, result in zip(calls, at_once(calls, device), strict=True):
        assert torch.equal(result, call())


if __name__ == "__main__":
    # Before this process has made a call itself. CUDA does not survive a fork.
    for seed in range(1, 3) if sys.argv[1] == "cpu" else ():
        process = multiprocessing.get_context("fork").Process(target=_race, args=("cpu", seed), daemon=True)
        process.start()
        process.join(120)
        assert process.exitcode == 0, f"seed {seed} ended with {process.exitcode}"
    _race(sys.argv[1], 0)
