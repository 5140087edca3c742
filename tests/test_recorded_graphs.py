"""A recorded graph gives eager's values, and eager's gradient or an error. Gradients with no memory work too."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusedops
from tests.support.accuracy import as_tuple, assert_same_results
from tests.support.cases import cases

RECORDERS = {
    "export": lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
    "strict": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "decomposed": lambda module, inputs: torch.export.export(module, inputs).run_decompositions().module(),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "pre_dispatch": lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
}
SOME = cases("RMSNorm", "rope", "gated_mlp", "moe_experts", "linear_cross_entropy", "GroupedLinear", "Linear-current")


class WithSkip(torch.nn.Module):
    """The skip connection gives x a gradient even if the op drops its share."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x, *others):
        return as_tuple(self.op(x, *others))[0] + x.sum()


def recorded(case, record, device, grad_mode):
    module = WithSkip(case.build(32, torch.float32, device))
    sample, inputs = (tuple(case.sample(40, 32, torch.float32, device).values()) for _ in range(2))
    with case.context():
        with torch.set_grad_enabled(grad_mode):
            graph = record(module, sample)
        ours, eager = graph(*inputs), module(*inputs)
    torch.testing.assert_close(ours, eager)
    return ours, eager, inputs[0]


@SOME
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("recorder", "grad_mode"), [*((name, True) for name in RECORDERS), ("export", False)])
def test_backward_through_a_recorded_graph_raises(case, recorder, grad_mode, device):
    ours, _, _ = recorded(case, RECORDERS[recorder], device, grad_mode)
    with pytest.raises(RuntimeError, match="only the forward kernels"):
        ours.sum().backward()


def test_a_recorded_backward_is_eagers(device):
    def gradient(x, weight):
        return torch.autograd.grad((x + fusedops.rms_norm(x, weight)).square().sum(), x)[0]

    sample, inputs = ([torch.randn(size, device=device).requires_grad_() for size in ((3, 8), 8)] for _ in range(2))
    assert torch.equal(make_fx(gradient)(*sample)(*inputs), gradient(*inputs))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@cases("RMSNorm", "rope", "gated_mlp", "moe_experts", "linear_cross_entropy", "GroupedLinear")
@pytest.mark.parametrize("grad_mode", [True, False])
def test_jit_trace(case, grad_mode, device):
    def record(module, inputs):
        return torch.jit.trace(module, inputs, check_trace=False)

    if case.name in ("gated_mlp", "moe_experts"):
        with pytest.raises(RuntimeError, match="cannot record"):
            recorded(case, record, device, grad_mode)
        return
    *results, x = recorded(case, record, device, grad_mode)
    torch.testing.assert_close(*[torch.autograd.grad(each.sum(), x) for each in results])


@cases()
@pytest.mark.parametrize("sliced", [False, True])
def test_a_gradient_with_no_memory(case, sliced, device, monkeypatch):
    """`sgn`'s gradient is one. A slice of it has an offset from the null pointer."""
    case.choose_paths(monkeypatch)
    inputs, grads = case.draw(136, 128, torch.bfloat16, device)
    zeros = [torch._efficientzerotensor((2, *each.shape), dtype=each.dtype, device=device)[+sliced] for each in grads]
    ours, expected = (
        case.step(case.build(128, torch.bfloat16, device), inputs, given)
        for given in (zeros, [torch.zeros_like(each) for each in grads])
    )
    assert_same_results(ours, expected)


def test_an_input_with_no_memory(device):
    gate = torch._efficientzerotensor((3, 8), device=device)
    assert torch.equal(fusedops.swiglu(gate, torch.ones(3, 8, device=device)), torch.zeros(3, 8, device=device))
