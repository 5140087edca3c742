"""The linear layers under torch.compile, in CUDA graphs and on other streams."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.compiler import INDUCTOR
from tests.support.graphs import no_synchronisation
from tests.support.layers import SPLITS, assert_main_grads, build, each_kind, forward, named, sample, step


def compiled(layer, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, **(INDUCTOR if backend == "inductor" else {"backend": backend}))


def with_main_grads(layer, results):
    weights = named(layer, "weight").items() if layer.fuse_wgrad_accumulation else ()
    return results | {name: weight.main_grad.clone() for name, weight in weights}


@each_kind
def test_compile_under_autocast(device, kind):
    layer = build(kind, dtype=torch.float32, device=device)
    x, dy = sample(layer, 3, 100)
    context = partial(torch.autocast, device, torch.bfloat16)
    arguments = x, dy.bfloat16(), SPLITS, context
    assert_same_results(step(compiled(layer), *arguments), step(layer, *arguments))


def test_a_list_of_splits_changes_without_recompiling(device):
    layer, counter = build("batched", device=device, gemms=4), CompileCounterWithBackend("aot_eager")
    function = compiled(layer, counter)
    for splits in ([2, 3, 4, 5], [7, 6, 9, 8], [0, 1, 0, 50], [9, 9, 9, 0]):
        arguments = *sample(layer, sum(splits)), splits
        assert_same_results(step(function, *arguments), step(layer, *arguments))
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("kind", "backend"), [("linear", "aot_eager"), ("grouped", "aot_eager"), ("batched", "inductor")]
)
def test_main_grad_under_compile(device, kind, backend):
    layer = build(kind, device=device, gemms=6, fuse_wgrad_accumulation=True)
    weights, (x, dy) = list(named(layer, "weight").values()), sample(layer)
    buffer = torch.ones(len(weights), *weights[0].shape, device=device)
    for weight, main_grad in zip(weights, buffer, strict=True):
        weight.main_grad, weight.zero_out_wgrad, weight.grad_added_to_main_grad = main_grad, True, False
    ours = step(compiled(layer, backend), x, dy)
    assert all(weight.grad_added_to_main_grad for weight in weights)
    assert_same_results(ours, step(layer, x, dy))
    assert_main_grads(layer, x, dy, 1, 2)


def test_the_first_microbatch_under_compile(device):
    layer = build("batched", device=device, fuse_wgrad_accumulation=True)
    layer.weight1.requires_grad = False
    x, dy = sample(layer)
    step(compiled(layer), x, dy, is_first_microbatch=True)
    assert_main_grads(layer, x, dy, 0, 1)
    assert (layer.weight1.main_grad == 1).all()


@pytest.mark.cuda
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_cuda_graph(as_tensor, fused):
    layer = build("batched", device="cuda", fuse_wgrad_accumulation=fused)
    x, dy = sample(layer)
    splits = torch.tensor(SPLITS, device="cuda") if as_tensor else list(SPLITS)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_synchronisation():
        step(layer, x, dy, splits)
    with torch.cuda.graph(graph, stream=stream):
        captured = with_main_grads(layer, step(layer, x, dy, splits, is_first_microbatch=True))
    if as_tensor:
        splits.copy_(splits.flip(0))
    x.detach().normal_()
    step(layer, x, dy, [50] * 6)  # Must leave no trace in the graph.
    graph.replay()
    assert_same_results(captured, with_main_grads(layer, step(layer, x, dy, splits, is_first_microbatch=True)))


@pytest.mark.cuda
@each_kind
def test_a_side_stream(kind):
    layer, stream = build(kind, device="cuda").requires_grad_(False), torch.cuda.Stream()
    x = sample(layer)[0].detach()
    expected = forward(layer, 2 * x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        y = forward(layer, 2 * x)
    stream.synchronize()
    assert_same_bits(y, expected)
