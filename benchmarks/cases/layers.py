"""The linear layers. "eager" is a loop of torch's Linears, and every contender copies one stacked weight."""

from dataclasses import replace
from functools import partial

import torch

import fusedops
from benchmarks.building import leaf, parameter
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.cases.linear import LARGE, SMALL, grouped_flops, grouped_traffic
from benchmarks.targets import Speedup


def _inputs(device, tokens, groups, inputs, outputs):
    return [leaf(device, tokens, inputs), parameter(device, groups, outputs, inputs).detach()]


def _splits(x, weight):
    return [len(x) // len(weight)] * len(weight)


def _copying(weight, function, modules):
    function.leaves = [each for module in modules for each in module.parameters()]
    for each, values in zip(function.leaves, weight.flatten(0, 1).chunk(len(function.leaves)), strict=True):
        each.detach().copy_(values)
    return function


def _layer(x, weight, **options):
    groups, outputs, inputs = weight.shape
    options |= {"bias": False, "params_dtype": weight.dtype, "device": weight.device}
    if groups == 1:
        layer = fusedops.nn.Linear(inputs, outputs, **options)
        return _copying(weight, lambda x, weight: layer(x), [layer])
    layer, splits = fusedops.nn.BatchedLinear(groups, inputs, outputs, batch_count=2, **options), _splits(x, weight)
    return _copying(weight, lambda x, weight: layer(x, splits), [layer])


def _loop(x, weight):
    groups, outputs, inputs = weight.shape
    linears = [torch.nn.Linear(inputs, outputs, False, weight.device, weight.dtype) for _ in range(groups)]
    splits = _splits(x, weight)

    def loop(x, weight):
        if groups == 1:
            return linears[0](x)
        return torch.cat([linear(rows) for linear, rows in zip(linears, x.split(splits), strict=True)])

    return _copying(weight, loop, linears)


def _fused(x, weight):
    function = _layer(x, weight, fuse_wgrad_accumulation=True)
    weights, function.leaves = function.leaves, []
    for each in weights:
        each.main_grad = torch.zeros_like(each, dtype=torch.float32)
    function.main_grads = [each.main_grad for each in weights]
    return function


def _add(main_grad, gradient):
    main_grad.add_(gradient)


def _adding(build, x, weight):
    function = build(x, weight)
    function.main_grads = [torch.zeros_like(each, dtype=torch.float32) for each in function.leaves]
    for each, main_grad in zip(function.leaves, function.main_grads, strict=True):
        each.register_hook(partial(_add, main_grad))
    return function


LAYER = Op(
    inputs=_inputs,
    ours=Built(_layer),
    eager=Built(_loop),
    traffic=grouped_traffic,
    flops=grouped_flops,
    variants={"portable": Variant(Built(_layer), fusedops.portable_kernels)},
    shares_inputs=True,
    cpu_sizes={"inputs": 32, "outputs": 64},
)
MAIN_GRAD = replace(
    LAYER,
    ours=Built(_fused),
    eager=Built(partial(_adding, _loop)),
    variants={"separate-add": Variant(Built(partial(_adding, _layer)))},
)

_ONE = {"groups": 1, "inputs": 4096, "outputs": 11008}
_FASTER = (Speedup(1.0, over="separate-add"),)
_LEFT_OUT = ("compile", "portable")

CASES = [
    Case(
        "batched_linear 4096 rows",
        LAYER,
        4096,
        SMALL,
        (Speedup(4.0, over="eager"),),
        host_bound=True,
        without=("compile",),
    ),
    Case("batched_linear 65536 rows", LAYER, 65536, LARGE, without=_LEFT_OUT),
    Case("main_grad 65536 rows", MAIN_GRAD, 65536, LARGE, _FASTER, without=_LEFT_OUT),
    Case("main_grad 8192 rows", MAIN_GRAD, 8192, LARGE, _FASTER, without=_LEFT_OUT),
    Case("main_grad linear 4096 rows", MAIN_GRAD, 4096, _ONE, _FASTER, without=_LEFT_OUT),
]
