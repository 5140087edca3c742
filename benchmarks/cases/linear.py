"""gated_mlp and grouped_linear."""

import math
from unittest import mock

import torch
import torch.nn.functional as F

import fusedops
from benchmarks.building import leaf, liger_swiglu, parameter
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Speedup
from tests.support import references


def _mlp_inputs(device, tokens, hidden, inner):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return [leaf(device, tokens, hidden), *(parameter(device, *shape) for shape in shapes)]


def _linears_around(swiglu):
    return lambda x, gate, up, down: F.linear(swiglu(F.linear(x, gate), F.linear(x, up)), down)


def _without_epilogue():
    return mock.patch.object(fusedops.ops.gated_mlp, "EPILOGUE_TOKENS", math.inf)


GATED_MLP = Op(
    inputs=_mlp_inputs,
    ours=fusedops.gated_mlp,
    eager=references.gated_mlp,
    traffic=lambda x, gate, up, down: 5 * x.nbytes + 9 * gate.nbytes,
    flops=lambda x, gate, up, down: 18 * len(x) * gate.numel(),
    liger=_linears_around(liger_swiglu),
    variants={
        "no-epilogue": Variant(fusedops.gated_mlp, _without_epilogue),
        "activation-only": Variant(_linears_around(fusedops.swiglu)),
    },
    shares_inputs=True,
    cpu_sizes={"hidden": 32, "inner": 64},
)


def _grouped_inputs(device, tokens, groups, inputs, outputs, ragged=False):
    if ragged:
        ends = torch.cat((torch.randint(tokens, (groups - 1,)).sort().values, torch.tensor([tokens])))
    else:
        ends = torch.arange(1, groups + 1) * (tokens // groups)
    return [leaf(device, tokens, inputs), parameter(device, groups, outputs, inputs), ends.to(device, torch.int32)]


def _loop_of_linears(x, weight, offsets):
    """It knows the sizes on the host, which spares it a synchronisation."""
    sizes = offsets.diff(prepend=offsets.new_zeros(1)).tolist()
    return lambda x, weight, offsets: torch.cat([F.linear(*pair) for pair in zip(x.split(sizes), weight, strict=True)])


def grouped_traffic(x, weight, offsets=None):
    return 3 * (x.nbytes + weight.nbytes) + 2 * len(x) * weight.shape[1] * x.itemsize


def grouped_flops(x, weight, offsets=None):
    return 6 * len(x) * weight[0].numel()


GROUPED_LINEAR = Op(
    inputs=_grouped_inputs,
    ours=fusedops.grouped_linear,
    eager=Built(_loop_of_linears),
    traffic=grouped_traffic,
    flops=grouped_flops,
    native=lambda x, weight, offsets: torch._grouped_mm(x, weight.mT, offsets),
    bmm=lambda x, weight, offsets: torch.bmm(x.unflatten(0, (len(weight), -1)), weight.mT).flatten(0, 1),
    variants={"portable": Variant(fusedops.grouped_linear, fusedops.portable_kernels)},
    shares_inputs=True,
    cpu_sizes={"inputs": 32, "outputs": 64},
)

_LLAMA_7B, _QWEN3_SMALL = {"hidden": 4096, "inner": 11008}, {"hidden": 1024, "inner": 3072}
LARGE = {"groups": 16, "inputs": 4096, "outputs": 4096}
SMALL = {"groups": 8, "inputs": 768, "outputs": 3072}
_PAR = (Speedup(1.0),)

CASES = [
    Case("gated_mlp 8192x4096x11008", GATED_MLP, 8192, _LLAMA_7B, (Speedup(1.04),)),
    Case("gated_mlp 16384x1024x3072", GATED_MLP, 16384, _QWEN3_SMALL, (Speedup(1.12),)),
    Case("gated_mlp 512x4096x11008", GATED_MLP, 512, _LLAMA_7B, without=("compile",)),
    Case("gated_mlp 2048x1024x3072", GATED_MLP, 2048, _QWEN3_SMALL, host_bound=True, without=("compile",)),
    Case("tiny gated_mlp 8x1024x3072", GATED_MLP, 8, _QWEN3_SMALL, host_bound=True, without=("compile", "no-epilogue")),
    Case("grouped_linear 65536 rows", GROUPED_LINEAR, 65536, LARGE, _PAR, without=("compile",)),
    Case("grouped_linear 4096 rows", GROUPED_LINEAR, 4096, SMALL, _PAR, host_bound=True, without=("compile", "bmm")),
    Case("grouped_linear ragged", GROUPED_LINEAR, 65536, {**LARGE, "ragged": True}, without=("compile", "bmm")),
]
