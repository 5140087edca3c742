"""A patched model's attention gives the stock results on the kernel, for each mask that it serves."""

import pytest
import torch
import transformers
from torch import nn

import fusedops
from fusedops.hf.attention import key_ranges
from fusedops.hf.core import UnrecognisedError
from tests.support.memory import arguments_of, recorded_launches

from .attention_cases import MODELS, assert_like_stock, batch_of, counts, launched, model_on, needs_5, patched, results
from .batches import image_batch
from .models import (
    LAYERS,
    TRANSFORMERS_4,
    assert_all_fused,
    assert_as_accurate,
    tokens,
    twins,
)
from .shrinking import tiny_model
from .sweep import examine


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
