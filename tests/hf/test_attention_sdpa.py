"""Where attention leaves work to SDPA by choice: calls on which that is faster, and queries that see no key."""

import contextlib
import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedops.hf.attention import sdpa

from .attention_cases import (
    assert_fell_back,
    assert_like_stock,
    batch_of,
    counts,
    model_on,
    needs_5,
    patched,
    results,
)
from .models import (
    LAYERS,
    twins,
)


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
