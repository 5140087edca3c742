"""What a layer costs the host, forward and backward: autograd nodes, Python calls, torch's ops, and copies."""

import sys

import pytest
import torch
import transformers

from .models import TRANSFORMERS_4, assert_all_fused, small, twins

COPIES = {"aten::copy_", "aten::cat", "aten::index_select"}


def nodes_between(y, x):
    """Without those that accumulate a parameter's gradient."""
    seen, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) not in (None, x.grad_fn) and node not in seen and node.next_functions:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return sorted(type(node).__name__ for node in seen)


def work_of(model_type, batch, **options):
    """(the attention block's nodes, the layer's Python calls, its ops, its copies)."""
    _, model, report = twins(small(model_type, dtype=torch.bfloat16), loss=False, unpad=False, **options)
    layer, given, events = model.model.layers[0], {}, []
    hook = layer.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    positions = torch.arange(12)[None] % (7 if batch == "packed" else 12)
    model.model(torch.ones(2, 12, dtype=torch.long), position_ids=positions, use_cache=batch == "cached")
    hook.remove()
    x = torch.randn(2, 12, 64, dtype=torch.bfloat16, requires_grad=True)
    dy = torch.ones_like(x)

    def arguments():
        model.zero_grad()
        x.grad = None
        caches = [name for name, each in given.items() if isinstance(each, transformers.Cache)]
        return given | {name: transformers.DynamicCache(config=model.config) for name in caches}

    fresh = arguments()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x, **fresh).backward(dy)
    fresh = arguments()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        layer(x, **fresh).backward(dy)
    finally:
        sys.setprofile(None)
    for _ in range(2):
        model.model.norm(x)
    assert_all_fused(report, passes=3)
    assert not report.joins.apart

    ops = [each for each in profile.events() if each.name.startswith("aten::")]
    outermost = [each for each in ops if not (each.cpu_parent and each.cpu_parent.name.startswith("aten::"))]
    copies = [each for each in ops if each.name in COPIES and not (each.cpu_parent and each.cpu_parent.name in COPIES)]
    nodes = nodes_between(layer.self_attn(hidden := x * 1, **arguments())[0], hidden)
    return nodes, events.count("call"), len(outermost), len(copies)


# By model and batch: the most Python calls and ops.
LIMITS = {
    ("llama", "full"): (345, 88),
    ("llama", "packed"): (352, 98),
    ("qwen3", "full"): (367, 93),
    ("qwen3", "cached"): (370, 107),
}


@pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")
@pytest.mark.parametrize(("model_type", "batch"), LIMITS)
def test_attention_is_two_nodes_and_copies_only_into_a_cache(model_type, batch):
    nodes, calls, ops, copies = work_of(model_type, batch)
    stored = ["CatBackward0"] * 2 if batch == "cached" else []
    assert nodes == [*stored, "ModelAttentionFunctionBackward", "QKVRoPEFunctionBackward"]
    assert copies == 1 + len(stored)  # The one is of the first norm's weight.
    assert calls <= LIMITS[model_type, batch][0] and ops <= LIMITS[model_type, batch][1]


def test_a_layer_with_the_models_attention_makes_few_python_calls():
    assert work_of("llama", "full", attention=False)[1] <= 330
