"""Fused attention under checkpointing, compilation, copying, selection by name and CUDA graphs."""

import contextlib
import copy
import functools
import sys

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils import checkpoint

import fusedops
from tests.support.graphs import capture

from .attention_cases import (
    assert_like_stock,
    batch_of,
    counts,
    launched,
    model_on,
    needs_5,
    patched,
    results,
)
from .models import (
    LAYERS,
    assert_same,
    pickled,
    tiny,
    tokens,
    train_step,
    twins,
)
from .trainers import isolated


@needs_5
def test_the_implementation_may_change_after_patching(device):
    stock, model, report = patched(device)
    for each in (stock, model):
        each.set_attn_implementation("eager")
        each.gradient_checkpointing_enable()  # The new function is probed within a checkpoint.
    assert_like_stock(model, stock, batch_of("left", device, count_pads=True))
    assert counts(report) == (2 * LAYERS, 0)


@needs_5
def test_a_checkpoint_that_fills_the_cache_twice(device):
    """transformers turns its cache off only for checkpoints of its own."""
    stock, model, report = twins(tiny("llama", device, model_on(device).dtype))
    for each in (stock, model):
        apply_activation_checkpointing(each, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    assert_like_stock(model, stock, lambda each: train_step(each, each.device, use_cache=True))
    assert counts(report) == (2 * LAYERS, 0)


@needs_5
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])  # GPT-2's mask is a positional argument of the checkpoint.
def test_checkpointing(model_type, reentrant, device, no_dense_mask):
    model = tiny(model_type, device, model_on(device).dtype, attn_pdrop=0.0)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock, model, report = twins(model, unpad=False)

    def run(each):  # Each recomputation needs its own batch's layout.
        each.zero_grad()
        torch.manual_seed(2)
        sum(each(**batch_of(layout, device)).loss for layout in ("left", "packed")).backward()
        return {name: parameter.grad for name, parameter in each.named_parameters()}

    assert_like_stock(model, stock, run)
    assert counts(report) == (4 * LAYERS, 0)


@needs_5
@pytest.mark.parametrize(("model_type", "how"), [("llama", "selective"), ("llama", "offloaded"), ("gpt2", "offloaded")])
def test_other_checkpoints(model_type, how, device):
    stock, model, report = twins(tiny(model_type, device, model_on(device).dtype, attn_pdrop=0.0), unpad=False)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"context_fn": contexts} if how == "selective" else {}
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": False, **options})
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if how == "offloaded" else contextlib.nullcontext():
        assert_like_stock(model, stock, batch_of("left", device))
    assert counts(report) == ((0, 2 * LAYERS) if model_type == "gpt2" else (2 * LAYERS, 0))


@needs_5
@pytest.mark.parametrize("pack", [torch.clone, lambda x: x.to("cpu", copy=True)], ids=["clone", "to"])
def test_any_copy_of_a_checkpoints_mask(pack, device):
    stock, model, _ = twins(tiny("gpt2", device, model_on(device).dtype, attn_pdrop=0.0), unpad=False)
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (pack(x), x.device), lambda saved: saved[0].to(saved[1])):
        assert_like_stock(model, stock, batch_of("left", device))


@needs_5
@pytest.mark.parametrize("what", ["model", "layers", "wrapped layers", "by name"])
def test_compiled_code_runs_the_models_attention(what, device):
    stock, model, _ = twins(model_on(device, "eager", num_hidden_layers=1))
    if what == "by name":
        fusedops.unpatch(model)
        model.set_attn_implementation("fusedops")
    layer, options = model.model.layers[0], {"backend": "eager", "fullgraph": True}
    if what == "wrapped layers":
        layer.forward = functools.partial(
            checkpoint.checkpoint, torch.compile(layer.forward, **options), use_reentrant=False
        )
    else:
        (layer if what == "layers" else model).compile(**options)
    with isolated():
        assert_like_stock(model, stock, batch_of("left", device))


@needs_5
def test_copies_are_patched_and_unpatch_leaves_nothing(device):
    model = model_on(device)
    file = sys.modules[type(model).__module__]

    def state():
        own = [set(vars(each)) for each in model.modules()]
        shared = [dict(vars(each)) for each in (file, transformers.masking_utils, type(model.model), model.config)]
        return own, shared, dict(file.ALL_ATTENTION_FUNCTIONS)

    before, batch = state(), batch_of("left", device)
    stock, model, _ = twins(model)
    for twin in (copy.deepcopy(model), pickled(model)):
        assert_like_stock(twin, stock, batch, logits=False)
        assert launched(lambda twin=twin: results(twin, batch)) == LAYERS
        assert not results(twin, batch, batch["attention_mask"] == 0)["logits"].any()
    assert state()[1:] == before[1:]
    fusedops.unpatch(model)
    assert state() == before
    assert not launched(lambda: assert_same(results(model, batch), results(stock, batch)))


@needs_5
@pytest.mark.parametrize("name", ["soft cap", "sinks"])
def test_selected_by_name(name, device, no_dense_mask):
    stock = model_on(device, name)
    config = copy.deepcopy(stock.config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="fusedops", dtype=stock.dtype)
    model.to(device).load_state_dict(stock.state_dict())
    for layout in ("left", "packed"):
        batch = batch_of(layout, device, count_pads=True)
        assert_like_stock(model, stock, batch)
        assert launched(lambda batch=batch: results(model, batch)) == LAYERS
    report = fusedops.patch(model, unpad=False)
    assert_like_stock(model, stock, batch)
    assert counts(report) == (LAYERS, 0)


@needs_5
@pytest.mark.cuda
@pytest.mark.parametrize("use_cache", [False, True])  # Without a cache, a captured call may be packed, and has a mask.
def test_a_cuda_graph_after_a_warm_up_on_our_kernel(use_cache):
    stock, model, report = patched("cuda", unpad=True)
    ids = tokens("cuda")
    with torch.no_grad():
        graph, logits = capture(lambda: model(ids, use_cache=use_cache).logits, "cuda", warm_up=True)
        ids.copy_(ids.roll(1))
        graph.replay()
        assert_like_stock(model, stock, lambda each: {"logits": logits if each is model else each(ids).logits})
    assert report.calls["attention"].fused >= LAYERS
