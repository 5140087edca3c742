"""Every op of `torch.ops.fusedops` passes `torch.library.opcheck`, on arguments that the public API gave it."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops import _C, fp8, nn
from fusedops.arrays.torch import DISPATCHED
from fusedops.fp8 import dense, traced
from fusedops.ops.fp8 import norm_forward
from tests.support.cases import CASES
from tests.support.graphs import KernelMode
from tests.support.kernel_calls import optimize
from tests.support.layers import SPLITS

STATEFUL = {
    "fp8_begin": lambda x, handle: (x, handle, "current HYBRID", []),
    "fp8_reduce": lambda x, handle: (x,),
    "fp8_read_scales": lambda x, handle: (x, handle, traced.GRADIENT),
    "fp8_move_scales": lambda x, handle: (x, x / 2, handle, traced.GRADIENT),
}


class _Launches(KernelMode):
    """For each kernel, a copy of its arguments in the launch that gave it the most arrays."""

    def __init__(self):
        super().__init__()
        self.fullest = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusedops" and _arrays(args) > _arrays(self.fullest.get(op._opname, ())):
            self.fullest[op._opname] = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), args)
        return op(*args, **(kwargs or {}))


def _arrays(arguments):
    return sum(isinstance(each, torch.Tensor) for each in tree_leaves(arguments))


@functools.cache
def launches_on(device):
    like = 32, torch.bfloat16, device
    with _Launches() as launches:
        for case in CASES:
            with pytest.MonkeyPatch.context() as monkeypatch:
                case.choose_paths(monkeypatch)
                case.step(case.build(*like), *case.draw(19, *like))
        layer = nn.GroupedLinear(len(SPLITS), 8, 8, device=device)
        layer(torch.randn(sum(SPLITS), 8, device=device), SPLITS)
        calls = [fp8.Scaling().begin(layer.weight0, fp8.DelayedScaling()) for _ in range(3)]
        weights = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(4)]
        dense.gated_mlp(weights[3], calls, weights[:3], "silu").sum().backward()
        x, scales = torch.randn(9, 16, device=device), torch.ones(1, device=device)
        norm_forward(DISPATCHED, x, x + 1, x[0] + 1, torch.empty_like(x), scales, 1e-6, transposed=True)
        for blockwise in (False, True):
            fp8.Fp8Tensor.quantize(layer.weight0.detach(), blockwise=blockwise).rounded()
        optimize(device)
    return launches.fullest


def test_every_registered_op_is_checked():
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {name for namespace, _, name in names if namespace == "fusedops"} == {
        *_C.KERNELS,
        *STATEFUL,
        "recorded_result",
    }


@pytest.mark.parametrize("kernel", _C.KERNELS)
def test_kernel(device, kernel):
    assert kernel in launches_on(device), "no case of tests/support/cases.py launches this kernel"
    torch.library.opcheck(getattr(torch.ops.fusedops, kernel).default, launches_on(device)[kernel])


def test_the_op_that_marks_a_recorded_result(device):
    x = torch.rand(3, device=device)
    torch.library.opcheck(torch.ops.fusedops.recorded_result.default, (2 * x, [x]))


@pytest.mark.parametrize("name", STATEFUL)
def test_stateful_op(device, name):
    scaling, x = fp8.Scaling(3), torch.rand(3, device=device)
    torch.ops.fusedops.fp8_begin(x, scaling._handle, "delayed HYBRID max", [0, 1])
    torch.library.opcheck(getattr(torch.ops.fusedops, name).default, STATEFUL[name](x, scaling._handle))
