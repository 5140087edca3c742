"""The routing kernels, alone and inside the experts."""

import pytest
import torch

from fusedops.arrays.torch import DIRECT
from fusedops.ops import gate_pass
from fusedops.ops.gemm import Gate
from fusedops.ops.routing import route
from tests.sanitize.checks import MARKS, check_on
from tests.support.moe_references import GPT_OSS, MOE, ROUTED, transposed

pytestmark = MARKS


def test_route(kernel_device):
    """One block, several, and so many experts that a block has fewer warps."""
    for tokens, k, experts in ((0, 2, 3), (67, 3, 33), (1100, 4, 130), (1100, 4, 2000)):
        index, weights = torch.randint(experts + 1, (tokens, k)), torch.randn(tokens, k)
        moved = index.to(kernel_device), weights.to(kernel_device)
        ours, expected = (route(DIRECT, *each, experts, needs_slots=True) for each in (moved, (index, weights)))
        assert all(torch.equal(actual.cpu(), wanted) for actual, wanted in zip(ours, expected, strict=True))


@pytest.mark.parametrize("hidden", [41, 72])
def test_experts(kernel_device, hidden):
    for k in (1, 3, 8, 17):
        inputs = MOE.sample(260 // k, hidden, torch.bfloat16, experts=17, k=k, bias=k == 3)
        inputs["top_k_index"][::5, 0] = 17
        check_on(kernel_device, MOE, transposed(inputs) if k == 3 else inputs, **(GPT_OSS if k == 3 else {}))
    for permute in (False, True):
        inputs = ROUTED.sample(260, hidden, torch.bfloat16, k=1)
        inputs["top_k_index"][::5] = 4
        check_on(kernel_device, ROUTED, inputs, permute_x=permute, permute_y=permute)


@pytest.mark.parametrize("width", [41, 72])
def test_gate_passes(kernel_device, width):
    pre, offsets = torch.randn(67, 2 * width), torch.tensor([30, 67])

    def both(device, gate):
        arguments = pre.to(device), offsets.to(device), gate
        hidden = gate_pass.forward(DIRECT, *arguments)
        return hidden.cpu(), gate_pass.backward(DIRECT, torch.ones_like(hidden), *arguments).cpu()

    for layout in ("halves", "interleaved", "ungated"):
        gate = Gate("relu", layout, limit=1.0)  # Exact, so that both back ends give the same values.
        assert all(map(torch.equal, both(kernel_device, gate), both("cpu", gate)))
