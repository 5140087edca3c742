"""A patched model's attention gives the stock results on the kernel, or is left to the model."""

import contextlib
import copy
import functools
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

import fusedops
from fusedops.hf.attention import interface, key_ranges, sdpa
from fusedops.hf.attention.lazy_mask import LazyMask
from fusedops.hf.core import UnrecognisedError
from tests.support.graphs import capture
from tests.support.memory import arguments_of, recorded_launches

from .attention_cases import MODELS, assert_fell_back, assert_like_stock, batch_of, counts, model_on, patched, results
from .batches import image_batch
from .models import (
    LAYERS,
    TRANSFORMERS_4,
    assert_all_fused,
    assert_as_accurate,
    assert_same,
    pickled,
    tiny,
    tokens,
    twins,
)
from .shrinking import tiny_model
from .sweep import examine
from .trainers import isolated

needs_5 = pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(LazyMask, "padded", lambda _: pytest.fail("a dense mask was built"))


def launched(run):
    with recorded_launches() as launches:
        run()
    return sum(name == "attention_forward" for name, _ in launches)


def test_it_is_on_by_default_and_transformers_4_says_why_it_is_left(device):
    stock, model, report = twins(model_on(device), attention=False)
    batch = batch_of("left", device)
    assert not launched(lambda: results(model, batch)) and "attention" not in str(report)
    report = fusedops.patch(model, strict=True)
    assert_like_stock(model, stock, batch, logits=False)
    assert report.counts["attention"] == report.calls["attention"].fused == (0 if TRANSFORMERS_4 else LAYERS)
    assert ("transformers 5's `get_interface`" in str(report)) == TRANSFORMERS_4


@needs_5
@pytest.mark.parametrize("name", MODELS)
def test_each_layout_matches_stock_with_no_dense_mask(name, device, no_dense_mask):
    stock, model, report = patched(device, name)
    for passes, layout in enumerate(("full", "right", "left", "packed"), 1):
        assert_like_stock(model, stock, batch_of(layout, device, count_pads=True))
        assert counts(report) == (passes * LAYERS, 0), report


def boundaries(model, batch):
    """The different ones that the forward and backward kernels get."""
    with recorded_launches() as launches:
        results(model, batch)
    found = [
        arguments_of(each)["bounds"] for each in launches if each[0] in ("attention_forward", "attention_gradients")
    ]
    assert len(found) == 2 * LAYERS
    return {None if each is None else tuple(each[:-1].tolist()) for each in found}


@needs_5
@pytest.mark.parametrize(("name", "changes"), [("sdpa", {}), ("window", {"sliding_window": 1}), ("chunks", {})])
def test_the_kernel_gets_the_real_documents_and_rows(name, changes, device):
    stock, model, report = patched(device, name, unpad=name != "chunks", **changes)
    packed = batch_of("packed", device)
    assert boundaries(model, packed) == {(0, 5, 6, 12, 24, 26, 36)}
    assert boundaries(model, batch_of("right", device)) == {None if name == "chunks" else (0, 3, 15, 24)}
    packed["position_ids"][2, 7:] = 0  # pads, each of which is a document to the model
    assert boundaries(model, packed) == {(0, 5, 6, 12, 24, 26, 31, 36)}
    ids = tokens(device, (1, 48))
    long = packed | {"input_ids": ids, "labels": ids, "position_ids": torch.arange(48, device=device)[None] % 30}
    assert boundaries(model, long) == {(0, 30, 48)}
    if not changes:  # With one key, a query's gradient is nothing but rounding.
        assert_like_stock(model, stock, packed)
    assert not report.calls["attention"].fell_back


@needs_5
@pytest.mark.parametrize("layout", ["packed", "right"])
def test_a_nan_stays_in_its_document_or_row(layout, device):
    _, model, _ = patched(device, unpad=True)
    batch = batch_of(layout, device)
    batch["input_ids"][0, 0] = 1
    model.model.embed_tokens.weight.detach()[1] = torch.nan
    spoilt = model(**batch).logits.isnan().any(-1).flatten().nonzero()[:, 0]
    assert spoilt.tolist() == list(range(5 if layout == "packed" else 3))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_when_sdpa_is_preferred(monkeypatch):
    assert sdpa.is_faster(1 << 15, 128, 128, True, True) and not sdpa.is_faster(1 << 15, 512, 512, True, False)
    assert sdpa.is_faster(4096, 128, 128, False, True) and not sdpa.is_faster(4096, 128, 128, True, True)
    assert not any(sdpa.is_faster(1023, 64, 64, causal, hopper) for causal in (False, True) for hopper in (False, True))
    monkeypatch.setattr(sdpa, "is_faster", lambda *_: True)
    monkeypatch.setattr(sdpa, "runs_hopper_kernels", lambda _: False)
    monkeypatch.setattr(sdpa, "capability", lambda _: (8, 0))
    prefers = functools.partial(sdpa.SpeedRule().prefers_sdpa, positions=4096, width=64, value_width=64, causal=True)
    assert prefers(torch.device("cuda")) and not prefers(torch.device("cpu"))
    for setting in (deterministic(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION])):
        with setting:
            assert not prefers(torch.device("cuda"))


@needs_5
def test_faster_sdpa_is_no_fallback_and_a_checkpoint_keeps_its_choice(device, monkeypatch):
    monkeypatch.setattr(sdpa, "is_faster", lambda *_: True)
    if device == "cpu":
        prefers = sdpa.SpeedRule.prefers_sdpa
        monkeypatch.setattr(sdpa, "runs_hopper_kernels", lambda _: False)
        monkeypatch.setattr(sdpa, "capability", lambda _: (8, 0))
        monkeypatch.setattr(sdpa.SpeedRule, "prefers_sdpa", lambda self, _, *a: prefers(self, torch.device("cuda"), *a))
    stock, model, report = twins(model_on(device), unpad=False, strict=True)
    assert_like_stock(model, stock, batch_of("full", device))
    assert counts(report) == (0, 0) and f"{LAYERS} x SDPA is faster" in str(report)
    assert_like_stock(model, stock, batch_of("right", device))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with sdpa_kernel(SDPBackend.MATH):
        loss = model(**batch_of("full", device)).loss
    loss.backward()
    assert counts(report) == (3 * LAYERS, 0) and report.calls["attention"].declined.total() == LAYERS


@needs_5
def test_one_kernel_that_gives_no_zeros_leaves_keyless_queries_to_sdpa(device, monkeypatch):
    batch = batch_of("left", device)
    batch["labels"][0, 7] = 5  # The last pad predicts the first token.
    monkeypatch.setattr(sdpa, "_gives_zeros", lambda kernel, _: kernel != SDPBackend.MATH)
    stock, model, report = patched(device, unpad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        results(model, batch)
    assert sum(event.name == "aten::scaled_dot_product_attention" for event in seen.events()) == LAYERS
    assert counts(report) == (LAYERS, 0)
    assert_fell_back(report, "the loss counts padding", 1, "unpad")
    assert_like_stock(model, stock, batch)


@needs_5
def test_a_lone_keyless_query_gives_what_it_does_among_others(device):
    """torch might choose another of SDPA's kernels for one query than for the stock call."""
    stock, model, report = patched(device)
    batch = batch_of("full", device)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["attention_mask"][1, 0] = 0
    assert_like_stock(model, stock, batch)
    assert counts(report) == (LAYERS, 0)


def _doubled_in_place(layer):
    layer.register_forward_pre_hook(lambda _, args: args[0].mul_(2))


# What is done to the output projection after patching, and whether attention's node still applies it.
OUTPUTS = {
    "biased": (lambda layer: setattr(layer, "bias", nn.Parameter(layer.weight[:, 0].detach().clone())), True),
    "frozen": (lambda layer: layer.requires_grad_(False), True),
    "hooked": (_doubled_in_place, False),
    "replaced": (lambda layer: setattr(layer, "forward", torch.sin), False),
}


@needs_5
@pytest.mark.parametrize("how", OUTPUTS)
def test_the_output_projection_joins_attention_only_if_it_is_plain(how, device):
    stock, model, report = patched(device, "eager", num_hidden_layers=1)
    (change, is_joined), nodes = OUTPUTS[how], []
    for each in (stock, model):
        change(each.model.layers[0].self_attn.o_proj)
    assert_like_stock(model, stock, batch_of("packed", device))
    layer = model.model.layers[0]
    layer.post_attention_layernorm.register_forward_pre_hook(
        lambda _, args: nodes.extend(args[0].grad_fn.next_functions)
    )
    model(**batch_of("packed", device))
    assert (type(nodes[1][0]).__name__ == "ModelAttentionFunctionBackward") == is_joined
    assert counts(report) == (2, 0)


@needs_5
def test_the_other_blocks_stay_fused_and_joined(device):
    _, model, report = patched(device, "eager")
    assert launched(lambda: results(model, batch_of("right", device))) == LAYERS
    assert_all_fused(report)
    assert report.joins.joined["qkv"] == report.joins.joined["norm_rope"] == LAYERS


@needs_5
@pytest.mark.parametrize("name", ["sdpa", "soft cap", "sinks"])
def test_autocast_and_bf16(name, device):
    stock, model, report = twins(model_on(device, name).float(), unpad=False, moe=False)
    batch = batch_of("left", device, count_pads=True)
    exact = results(stock, batch)
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate(results(model, batch), results(stock, batch), exact, torch.bfloat16)
    assert_like_stock(model.bfloat16(), stock.bfloat16(), batch)
    assert counts(report) == (2 * LAYERS, 0)


@needs_5
@pytest.mark.parametrize("class_name", ["Gemma3ForConditionalGeneration", "PaliGemmaForConditionalGeneration"])
def test_two_way_image_blocks(class_name, device, no_dense_mask):
    model = tiny_model(getattr(transformers, class_name))
    batch = image_batch(model) | {"attention_mask": batch_of("right", "cpu")["attention_mask"][1:]}
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    if hasattr(model.config.text_config, "sliding_window"):
        model.config.text_config.sliding_window = 3  # less than an image
    stock, model, report = twins(model.to(device, model_on(device).dtype), unpad=False)
    assert_like_stock(model, stock, batch)
    assert counts(report) == (report.counts["attention"], 0) and report.counts["attention"] > LAYERS


@needs_5
def test_the_sweep_with_three_axis_positions(device):
    outcome = examine("qwen2_vl with images", device, "left")
    assert not outcome.differences and outcome.marks["attention"] in ("yes", "part"), outcome


@needs_5
def test_ranges_are_the_mask_or_are_refused(device):
    masking, generator = transformers.masking_utils, torch.Generator().manual_seed(0)
    index, refused = torch.arange(9, device=device), 0

    def draw(high, shape=(2, 9)):
        return torch.randint(high, shape, generator=generator).to(device)

    def closure(depth):
        size, ids = 1 + draw(4, ()).item(), (draw(4) == 0).cumsum(1)
        if depth and draw(4, ()):
            return (masking.and_masks, masking.or_masks)[draw(2, ())](closure(depth - 1), closure(depth - 1))
        return [
            *(masking.causal_mask_function, masking.bidirectional_mask_function, masking.sliding_window_overlay(size)),
            *(masking.sliding_window_bidirectional_overlay(size), masking.chunked_overlay(size, draw(3, (2,)))),
            *(
                masking.packed_sequence_mask_function(ids % 4),
                masking.blockwise_overlay((ids % 5).where(ids % 2 == 0, -1)),
            ),
        ][draw(7, ())]

    for _ in range(300):
        function, padding = closure(2), (index >= draw(3, (2, 1))) & (index < 9 - draw(3, (2, 1))) & (draw(99) > 0)
        padding = padding if draw(2, ()) else None
        mask = function(index[:2, None, None], 0, index[:, None], index) & (
            True if padding is None else padding[:, None]
        )
        try:
            ranges, keyless, boundaries = key_ranges.read(function, padding, (2, 9), index.device)
        except UnrecognisedError:
            refused += 1
            continue
        assert (((ranges[..., :1] <= index) & (index < ranges[..., 1:])) == mask).all()
        assert (ranges.diff(dim=1) >= 0).all() and ((False if keyless is None else keyless) == ~mask.any(-1)).all()
        if boundaries is not None:
            documents = torch.bucketize(torch.arange(18, device=device), boundaries, right=True).view(2, 9)
            assert not (mask & (documents[..., None] != documents[:, None])).any()
    assert 10 < refused < 100


@needs_5
@pytest.mark.parametrize("name", ["sdpa", "sinks"])
def test_an_empty_cache_is_filled_and_a_used_one_is_left_to_the_model(name, device):
    stock, model, report = patched(device, name)
    batch = batch_of("left", device)

    def run(each):
        output = each(batch["input_ids"], batch["attention_mask"])
        cache = output.get("cache") or output.past_key_values
        keys = {f"keys {index}": layer.keys.clone() for index, layer in enumerate(cache.layers)}
        mask = nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
        return {"first": output.logits, "next": each(batch["input_ids"][:, :2], mask, None, cache).logits, **keys}

    assert_like_stock(model, stock, run)
    assert counts(report) == (LAYERS, 0) and f"{LAYERS} x its keys are not the queries' own" in str(report)


@needs_5
def test_positions_are_packing_only_where_the_stock_model_takes_them_so(device):
    stock, model, report = patched(device)
    packed = batch_of("packed", device)
    for changes in ({"use_cache": True}, {"attention_mask": torch.ones_like(packed["labels"])}, {"is_causal": False}):
        assert_like_stock(model, stock, packed | changes)
    assert counts(report) == (3 * LAYERS, 0)


def _dense(device):
    return {"attention_mask": (torch.rand(3, 1, 12, 12) > 0.5).to(device) | torch.eye(12, dtype=bool, device=device)}


# reason: (the model, its changes, the layout, a function of the device that gives the call's changes)
FALLBACKS = {
    "it has dropout": ("eager", {"attention_dropout": 0.3}, "right", lambda _: {}),
    "its mask has gaps": ("sdpa", {}, "gaps", lambda _: {}),
    "its mask is a dense tensor": ("sdpa", {}, "full", _dense),
    "the attention weights are asked for": ("soft cap", {}, "left", lambda _: {"output_attentions": True}),
    "does not take this `novelty`": ("sdpa", {}, "right", lambda _: {"novelty": 1}),
}


@needs_5
@pytest.mark.parametrize("reason", FALLBACKS)
def test_fallbacks_match_stock_and_strict_allows_them(reason, device):
    name, changes, layout, call = FALLBACKS[reason]
    stock, model, report = twins(model_on(device, name, **changes), unpad=False, strict=True)
    assert_like_stock(model, stock, batch_of(layout, device, count_pads=True) | call(device))
    assert_fell_back(report, reason, LAYERS)


@needs_5
@pytest.mark.parametrize("how", ["argument", "config", "hook"])
def test_attention_weights_reach_whoever_reads_them(how, device):
    stock, model, report = patched(device, "eager")

    def run(each):
        seen, options = [], {"output_attentions": True} if how == "argument" else {}
        each.config.output_attentions = how == "config"
        for layer in each.model.layers if how == "hook" else ():
            layer.self_attn.register_forward_hook(lambda _, args, output: seen.append(output[1]))
        output = each(**batch_of("right", device), **options)
        return dict(enumerate(output.attentions or seen[:LAYERS]))

    assert_like_stock(model, stock, run)
    assert counts(report) == (0, LAYERS)


@needs_5
@pytest.mark.parametrize("writes", [False, True])
def test_other_code_gets_the_stock_mask(writes, device):
    stock, model, report = patched(device)

    def hook(_, args, kwargs):
        mask = kwargs["attention_mask"]
        if writes:
            mask[1, 0, 5:, 2] = False
        return (args[0] * mask.sum(-1).transpose(1, 2) / 8, *args[1:]), kwargs

    for each in (stock, model):
        each.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    assert_like_stock(model, stock, batch_of("right", device))
    assert counts(report) == (LAYERS - writes, writes)


@needs_5
@pytest.mark.parametrize("replaced", ["eager function", "its helper", "registry entry", "torch's function", "mask"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_replaced_code_is_obeyed(replaced, when, device, monkeypatch):
    model = model_on(device, "eager" if replaced in ("eager function", "its helper") else "window")
    stock, file = copy.deepcopy(model), sys.modules[type(model).__module__]
    report = fusedops.patch(model, unpad=False) if when == "after" else None
    functions, masking = file.ALL_ATTENTION_FUNCTIONS, transformers.masking_utils
    if replaced == "eager function":
        eager = file.eager_attention_forward

        def eager_attention_forward(module, q, *others, **options):
            return eager(module, q.clamp(max=2.5), *others, **options)

        monkeypatch.setattr(file, "eager_attention_forward", eager_attention_forward)
    elif replaced == "its helper":
        monkeypatch.setattr(file, "repeat_kv", lambda x, groups: x.repeat(1, groups, 1, 1))
    elif replaced == "registry entry":
        sdpa = functions["sdpa"]
        monkeypatch.setitem(functions._global_mapping, "sdpa", lambda m, q, *a, **k: sdpa(m, 2 * q, *a, **k))
    elif replaced == "torch's function":
        sdpa = nn.functional.scaled_dot_product_attention
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda q, *a, **k: sdpa(2 * q, *a, **k))
    else:
        monkeypatch.setattr(masking, "sliding_window_overlay", lambda _: lambda b, h, q, k: (q - k) % 2 == 0)
    report = report or fusedops.patch(model, unpad=False)
    assert_like_stock(model, stock, batch_of("right", device))
    assert not report.calls["attention"].fused and (report.left or report.calls["attention"].fell_back)


@needs_5
def test_the_implementation_may_change_after_patching(device):
    stock, model, report = patched(device)
    for each in (stock, model):
        each.set_attn_implementation("eager")
        each.gradient_checkpointing_enable()  # The new function is probed within a checkpoint.
    assert_like_stock(model, stock, batch_of("left", device, count_pads=True))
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


def test_which_heads_have_a_fast_gpu_kernel():
    fast = [(8, 8), (72, 72), (264, 264), (512, 512), (192, 128), (64, 128)]
    assert all(interface.has_fast_gpu_kernel(dtype, *each) for each in fast for dtype in (torch.bfloat16, torch.half))
    assert not any(interface.has_fast_gpu_kernel(torch.bfloat16, *each) for each in [(12, 12), (12, 16), (16, 12)])
    assert not interface.has_fast_gpu_kernel(torch.float32, 64, 64)


@needs_5
@pytest.mark.cuda
def test_a_gpu_leaves_fp32_to_the_model():
    stock, model, report = twins(tiny(device="cuda"), unpad=False)
    assert_like_stock(model, stock, batch_of("right", "cuda"))
    assert_fell_back(report, "no fast kernel", LAYERS)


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
