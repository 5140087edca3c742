"""Every op and module, forward and backward, captured in a CUDA graph and replayed on new data."""

import pytest
import torch

import fusedops
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.cases import cases, state_of
from tests.support.graphs import capture, overwrite


# The second reaches the fast kernels, and sorts experts' tokens in several blocks.
@pytest.mark.parametrize(("tokens", "width"), [(29, 18), (2100, 128)], ids=["ragged", "fast"])
@cases()
def test_replays_follow_new_data(kernel_device, case, tokens, width, monkeypatch):
    """Labels, group sizes and expert ids change too. A launch on another stream would be left out of the graph."""
    case.choose_paths(monkeypatch)
    like = width, torch.bfloat16, kernel_device
    captured, eager = case.build(*like), case.build(*like)
    inputs, grads = case.draw(tokens, *like)
    graph, results = capture(lambda: case.step(captured, inputs, grads), kernel_device, case.needs_warm_up)
    if case.needs_warm_up:
        case.step(eager, inputs, grads)
    for _ in range(2):
        new_inputs, new_grads = case.draw(tokens, *like)
        assert not any(map(torch.equal, inputs.values(), new_inputs.values()))
        overwrite([*inputs.values(), *grads], [*new_inputs.values(), *new_grads])
        graph.replay()
        assert_same_results(results, case.step(eager, new_inputs, new_grads))
        assert_same_results(state_of(captured), state_of(eager))


def test_the_stand_in_is_as_strict_as_a_graph():
    x, factor = torch.ones(2, 8), [2.0]
    graph, y = capture(lambda: fusedops.rms_norm(x, None) * factor[0], "cpu")
    x[0, 0], factor[0] = 5.0, 3.0
    graph.replay()
    assert_same_bits(y, fusedops.rms_norm(x, None) * 2)
    with pytest.raises(AssertionError, match="would synchronise"):
        capture(lambda: x.sum().item(), "cpu")
