"""Models and batches for the tests of attention and unpadding, and their comparison with the stock model."""

import copy

import pytest
import torch

from tests.support.memory import recorded_launches

from .models import TRANSFORMERS_4, assert_as_accurate, assert_same, gradients, tiny, tiny_moe, tokens, twins

needs_5 = pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")

_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_CAPPED = {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", **_WINDOWED}
MODELS = {
    "sdpa": lambda **on: tiny("llama", **on),
    "eager": lambda **on: tiny("qwen3", attn_implementation="eager", **on),
    "window": lambda **on: tiny("mistral", **{"sliding_window": 4, **on}),
    "soft cap": lambda **on: tiny("gemma2", **_CAPPED, **on),
    # Many heads, as two errors in a handful of sinks differ by chance.
    "sinks": lambda **on: tiny_moe("gpt_oss", num_attention_heads=32, **_WINDOWED, **on),
    "chunks": lambda **on: tiny_moe("llama4_text", attention_chunk_size=5, moe_layers=[], **on),
    "latent": lambda **on: tiny_moe("deepseek_v3", **on),
}


def model_on(device, name="sdpa", **changes):
    """A GPU's attention is fused only in 16 bits."""
    return MODELS[name](device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16, **changes)


def patched(device, name="sdpa", unpad=False, **changes):
    return twins(model_on(device, name, **changes), unpad=unpad)


def batch_of(layout, device, count_pads=False):
    """Three sequences of 12 tokens. With `count_pads`, the loss sees every position."""
    ids = tokens(device, (3, 12))
    batch = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if layout == "packed":
        lengths = [(5, 1, 6), (12,), (2, 10)]
        positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in lengths])
        positions[1] += 5  # A late start is no boundary.
        batch["position_ids"] = positions.to(device)
    elif layout != "full":
        batch["attention_mask"] = mask = torch.ones_like(ids)
        pads = {"right": (slice(3, None), slice(9, None)), "left": (slice(7), slice(2)), "gaps": (slice(4, 6), [1, 11])}
        mask[0, pads[layout][0]] = mask[2, pads[layout][1]] = 0
        if not count_pads:
            batch["labels"][(mask == 0) | (mask.roll(1, 1) == 0)] = -100
    return batch


def results(model, batch, logits=True):
    """The loss and every gradient, and the logits at every position, at those of a mask, or at none."""
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**batch)
    output.loss.backward()
    found = {name: output[name].detach() for name in ("loss", "aux_loss") if output.get(name) is not None}
    if logits is not False:
        found["logits"] = output.logits.detach()[logits]
    return found | {name: each.clone() for name, each in gradients(model).items()}


def assert_like_stock(model, stock, run, **options):
    """`run` is a function of a model, or a batch."""
    results_of = run if callable(run) else lambda each: results(each, run, **options)
    if stock.dtype == torch.float32:
        assert_same(results_of(model), results_of(stock))
    else:
        exact = results_of(copy.deepcopy(stock).float())  # First, as a call may leave what cannot be copied.
        assert_as_accurate(results_of(model), results_of(stock), exact, stock.dtype)


def launched(run):
    with recorded_launches() as launches:
        run()
    return sum(name == "attention_forward" for name, _ in launches)


def counts(report, kind="attention"):
    return report.calls[kind].fused, report.calls[kind].fell_back


def assert_fell_back(report, reason, times, kind="attention"):
    assert counts(report, kind) == (0, times), report
    assert all(reason in each for each in report.calls[kind].reasons), report
