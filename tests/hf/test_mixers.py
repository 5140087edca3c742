"""The delta rule and the convolution in hybrid models: padding, packing, caches, and code that must stay stock."""

import sys

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops
from fusedops.hf.mixer.convolution import FusedConvolution
from fusedops.hf.mixer.delta_rule import FusedDeltaRule
from fusedops.hf.mixer.patch import CACHED
from tests.support.memory import recorded_launches

from .models import (
    TRANSFORMERS_4,
    assert_as_accurate,
    assert_same,
    block_step,
    gradients,
    pickled,
    step,
    tiny,
    tokens,
    train_step,
    twins,
)

pytestmark = pytest.mark.skipif(TRANSFORMERS_4, reason="its mixers call no global functions")

_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 8,
}
HYBRIDS = {
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS,
    "olmo_hybrid": _HYBRID,
}
CONVOLUTIONS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "mamba2": {"num_hidden_layers": 1, "num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}
each_hybrid = pytest.mark.parametrize("model_type", HYBRIDS)


@pytest.fixture(autouse=True)
def _exact_stock_convolutions():
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve in TF32.
        yield


def hybrid(model_type="qwen3_5_text", device="cpu"):
    model = tiny(model_type, "cpu", **(HYBRIDS | CONVOLUTIONS)[model_type])
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # The initial decay is so fast that a leak would hardly show.
            parameter.data.uniform_(-3, -1)
    return model.to(device)


def counts(report):
    return report.calls["delta_rule"].fused, report.calls["delta_rule"].fell_back


@pytest.mark.parametrize("model_type", HYBRIDS | CONVOLUTIONS)
def test_loss_and_gradients_match_stock(model_type, device):
    stock, model, report = twins(hybrid(model_type, device))
    with recorded_launches() as launches:
        ours = step(model, device)
    assert_same(ours, step(stock, device))
    kernels = dict(launches)
    assert "causal_conv1d_backward" in kernels and ("gated_delta_rule_gradients" in kernels) == (model_type in HYBRIDS)
    assert report.counts["delta_rule"] == 1 and counts(report) == (1, 0), report


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "olmo_hybrid", *CONVOLUTIONS])
def test_autocast_is_as_accurate_as_stock(model_type, device):
    def steps(model):
        """Several, since stock's error in a vector of four heads can be tiny by chance."""
        runs = [train_step(model, device, input_ids=ids, labels=ids) for ids in tokens(device, (6, 2, 12))]
        return {name: torch.stack([each[name] for each in runs]) for name in runs[0]}

    stock, model, report = twins(hybrid(model_type, device))
    exact = steps(stock)
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate(steps(model), steps(stock), exact, torch.bfloat16)
    assert counts(report) == (6, 0), report


@pytest.mark.parametrize("model_type", [*HYBRIDS, "lfm2"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_padding_is_dropped(model_type, checkpointed, device):
    stock, model, report = twins(hybrid(model_type, device))
    if checkpointed:
        model.gradient_checkpointing_enable()
    mask = torch.tensor([[1] * 7 + [0] * 5, [0] * 4 + [1] * 8], device=device)
    labels = tokens(device).where(mask.bool() & mask.roll(1, 1).bool(), -100)
    ours, expected = (train_step(each, device, attention_mask=mask, labels=labels) for each in (model, stock))
    assert_same(ours, expected)
    assert report.calls["unpad"].dropped == 9 and counts(report) == (1 + checkpointed, 0), report


def test_padding_with_adapters_and_the_default_cache(device):
    config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    stock, model, report = twins(peft.get_peft_model(hybrid(device=device), config))
    mask = torch.tensor([[1] * 7 + [0] * 5, [1] * 12], device=device)
    batch = {"attention_mask": mask, "labels": tokens(device).where(mask.bool(), -100)}
    for use_cache in (False, True):
        assert_same(*(train_step(each, device, use_cache=use_cache, **batch) for each in (model, stock)))
    assert report.calls["unpad"].fused == 2 and counts(report) == (2, 0), report


@pytest.mark.parametrize("how", ["modules_to_save", "target_modules"])
@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_a_convolution_that_peft_wraps(how, device):
    options = {"target_modules": ["in_proj_qkv"]}
    options[how] = [*options.get(how, ()), "conv1d"]
    config = peft.LoraConfig("CAUSAL_LM", r=96, init_lora_weights=False, **options)  # a multiple of the channels
    stock, model, report = twins(peft.get_peft_model(hybrid(device=device), config))
    assert_same(*(train_step(each, device, **right_padded(device)) for each in (model, stock)))
    assert counts(report) == (1, 0), report


def right_padded(device):
    """The second row's loss counts its first pad, which is therefore kept."""
    mask = torch.tensor([[1] * 7 + [0] * 5, [1] * 9 + [0] * 3], device=device)
    labels = tokens(device).where(mask.bool(), -100)
    labels[1, 10] = 5
    return {"attention_mask": mask, "labels": labels, "use_cache": False}


@each_hybrid
@pytest.mark.parametrize("checkpointed", [False, True])
@sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])  # With cuDNN, a counted pad stops unpadding.
def test_mixers_do_no_work_on_padding_at_the_end(model_type, checkpointed, device):
    stock, model, report = twins(hybrid(model_type, device))
    if checkpointed:
        model.gradient_checkpointing_enable()
    with recorded_launches() as launches:
        ours = train_step(model, device, **right_padded(device))
    assert_same(ours, train_step(stock, device, **right_padded(device)))
    assert report.calls["unpad"].dropped == 7 and counts(report) == (1 + checkpointed, 0), report
    assert {each[0].shape[:2] for name, each in launches if name.startswith(("causal", "gated_delta"))} == {(1, 17)}


@pytest.mark.parametrize("kind", [FusedConvolution, FusedDeltaRule])
def test_a_function_that_falls_back_keeps_the_rows_apart(kind, monkeypatch):
    stock, model, report = twins(hybrid())
    monkeypatch.setattr(kind, "obstacle", lambda *_: "a reason")
    assert_same(*(train_step(each, **right_padded("cpu")) for each in (model, stock)))
    assert report.calls["unpad"].fused == 1 and report.calls["delta_rule"].reasons == {"a reason": 1}


class Smoothed(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y + torch.cat([torch.zeros_like(y[:, :1]), y[:, :-1]], 1)


def test_a_mixer_with_a_further_way_between_tokens_keeps_the_padding():
    model = hybrid()
    model.model.layers[0].linear_attn.out_proj.__class__ = Smoothed
    stock, model, report = twins(model)
    assert_same(*(train_step(each, **right_padded("cpu")) for each in (model, stock)))
    assert list(report.calls["unpad"].reasons) == ["a recurrent layer does not keep its sequences apart"]


def test_a_compiled_mixer_is_one_fused_graph(device):
    stock, model, _ = twins(hybrid(device=device))
    ours, expected = (each.model.layers[0].linear_attn for each in (model, stock))
    x = torch.randn(2, 12, 64, device=device)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    results = block_step(compiled, x)
    assert_same({name.removeprefix("_orig_mod."): each for name, each in results.items()}, block_step(expected, x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        block_step(compiled, x)
    names = {each.name for each in profile.events()}
    assert {"fusedops::causal_conv1d_backward", "fusedops::gated_delta_rule_gradients"} <= names


def test_a_scan_of_the_models_own_keeps_the_padding():
    model = tiny("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False)
    stock, model, report = twins(model)
    assert_same(*(train_step(each, **right_padded("cpu")) for each in (model, stock)))
    assert list(report.calls["unpad"].reasons) == ["JambaMambaMixer mixes tokens outside attention"]


def test_a_mixer_that_ignores_its_mask_keeps_the_padding(monkeypatch):
    model = hybrid()
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_mask_to_padding_states", lambda x, mask: x)
    assert [each.kind for each in fusedops.patch(model).left if "affect a token" in each.reason] == ["unpad"]


def packed(lengths, device="cpu", without=None):
    """What TRL sends."""
    positions = torch.cat([torch.arange(each, device=device) for each in lengths])[None]
    packing = dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)) | {"position_ids": positions}
    lengths = torch.tensor(lengths, device=device)
    packing |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), F.pad(lengths.cumsum(0), (1, 0)).int())
    packing["seq_idx"] = torch.repeat_interleave(lengths).int()[None]
    return {name: each for name, each in packing.items() if name != without}


def assert_as_if_alone(model, stock, device, without=None):
    ids = tokens(device, (1, 76))
    ours = model(ids, use_cache=False, **packed([5, 1, 70, 0], device, without)).logits
    alone = torch.cat([stock(each, use_cache=False).logits for each in ids.split([5, 1, 70], 1)], 1)
    for logits in (ours, alone):
        logits.logsumexp(-1).mean().backward()
    assert_same({"logits": ours, **gradients(model)}, {"logits": alone, **gradients(stock)})


@pytest.mark.parametrize(
    ("model_type", "without"), [*((x, None) for x in (*HYBRIDS, "lfm2")), ("olmo_hybrid", "seq_idx")]
)
def test_packed_documents_are_as_if_alone(model_type, without, device):
    stock, model, report = twins(hybrid(model_type, device))
    assert_as_if_alone(model, stock, device, without)
    assert counts(report) == (1, 0), report


@pytest.mark.parametrize("kind", [FusedConvolution, FusedDeltaRule])
def test_a_function_that_falls_back_keeps_documents_apart(kind, monkeypatch):
    stock, model, report = twins(hybrid("olmo_hybrid"))
    monkeypatch.setattr(kind, "obstacle", lambda *_: "a reason")
    assert_as_if_alone(model, stock, "cpu")
    x, mixer = torch.randn(2, 7, 64), stock.model.layers[0].linear_attn
    ours = model.model.layers[0].linear_attn(x, cu_seq_lens_q=torch.tensor([0, 2, 7, 14]))
    alone = [mixer(each) for each in x.view(1, 14, 64).split([2, 5, 7], 1)]
    assert_same({"y": ours}, {"y": torch.cat(alone, 1).view_as(x)})
    assert report.calls["delta_rule"].reasons == {"a reason": 2}


def assert_same_outcome(run, model, stock):
    """Newer transformers refuse packing."""
    try:
        expected = run(stock)
    except ValueError:
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            run(model)
    else:
        assert_same({"y": run(model)}, {"y": expected})


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("lfm2", {"use_cache": True}, "pass use_cache=False"),
        ("qwen3_5_text", {"use_cache": True}, "pass use_cache=False"),
        ("qwen3_5_text", {"use_cache": False, "cu_seq_lens_q": None}, "has no `cu_seq_lens_q`"),
    ],
)
def test_packing_that_would_leak_elsewhere_is_left_to_the_model(model_type, options, reason):
    stock, model, report = twins(hybrid(model_type))
    ids, packing = tokens(shape=(1, 9)), packed([4, 5]) | options
    assert_same_outcome(lambda each: each(ids, **packing).logits, model, stock)
    assert [reason in each for each in report.calls["delta_rule"].reasons] == [True]


def test_packing_beside_another_kind_of_convolution_is_left_to_the_model(monkeypatch):
    model = hybrid("lfm2")
    file = sys.modules[type(model).__module__]
    monkeypatch.setattr(file, "dynamic_conv1d", file.causal_conv1d_update, raising=False)
    stock, model, report = twins(model)
    assert_same_outcome(lambda each: each(tokens(shape=(1, 9)), use_cache=False, **packed([4, 5])).logits, model, stock)
    assert counts(report) == (0, 1), report


def test_boundaries_that_skip_padding_are_left_to_the_model():
    stock, model, report = twins(hybrid())
    x, mask = torch.randn(2, 4, 64), torch.tensor([[1, 1, 0, 0], [1] * 4])
    packing = {"cu_seq_lens_q": torch.tensor([0, 2, 6])}
    assert_same_outcome(lambda each: each.model.layers[0].linear_attn(x, None, mask, **packing), model, stock)
    assert counts(report) == (0, 1), report


def test_a_scan_that_stays_stock_is_named_and_decides_on_packing():
    stock, model, report = twins(hybrid("mamba2"))
    x, documents = torch.randn(1, 9, 64), packed([4, 5])["seq_idx"]
    assert_same_outcome(lambda each: each.backbone.layers[0].mixer(x, seq_idx=documents), model, stock)
    assert counts(report) == (0, 1), report
    (left,) = [each for each in report.left if each.kind == "delta_rule"]
    assert left.name == "backbone.layers.0.mixer" and "its scan is not fused" in left.reason


@pytest.mark.parametrize("model_type", HYBRIDS | CONVOLUTIONS)
def test_training_fills_an_empty_cache(model_type, device):
    def results(model):
        output = model(tokens(device), use_cache=True)
        cache = output.cache_params if model_type == "mamba2" else output.past_key_values
        states = {name: getattr(cache.layers[0], name)[0] for name in ("conv_states", "recurrent_states")}
        states = {name: each for name, each in states.items() if each is not None}
        (output.logits.logsumexp(-1).mean() + sum(each.sin().sum() for each in states.values())).backward()
        return {"logits": output.logits, **states, **gradients(model)}

    stock, model, report = twins(hybrid(model_type, device))
    assert_same(results(model), results(stock))
    assert counts(report) == (1, 0), report


def test_a_cache_that_holds_tokens_keeps_the_models_recurrence(device):
    def logits(model):
        first, second = tokens(device).split([7, 5], 1)
        return {"logits": model(second, past_key_values=model(first, use_cache=True).past_key_values).logits}

    stock, model, report = twins(hybrid(device=device))
    assert_same(logits(model), logits(stock))
    assert counts(report) == (1, 1) and list(report.calls["delta_rule"].reasons) == ["the call has `initial_state`"]


def test_generation_keeps_the_models_code(device):
    stock, model, report = twins(hybrid(device=device).eval())
    ours, expected = (each.generate(tokens(device), max_new_tokens=3, min_new_tokens=3) for each in (model, stock))
    assert torch.equal(ours, expected)
    assert counts(report) == (0, 0) and report.calls["delta_rule"].declined == {CACHED: 3}


def test_the_option_and_copies():
    model = hybrid()
    assert "delta_rule" not in fusedops.patch(model, delta_rule=False).counts
    for is_fused in (False, True):
        with recorded_launches() as launches:
            train_step(pickled(model))
        assert ("causal_conv1d_forward" in dict(launches)) == is_fused
        fusedops.patch(model)


def test_graphs_leave_a_hybrid_model_alone():
    stock, model, report = twins(hybrid(), graphs=True)
    assert_same(train_step(model), train_step(stock))
    assert list(report.calls["graphs"].reasons) == ["its recurrent layers need the batch's own rows"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_recurrence_stays_stock(when, monkeypatch):
    stock, model, report = twins(hybrid())
    monkeypatch.setattr(sys.modules[type(model).__module__], "l2norm", lambda x, dim, eps: 0.1 * x)
    if when == "before":
        report = fusedops.patch(model, strict=False)
        assert [each.name for each in report.left if "not the gated" in each.reason] == ["model.layers.0.linear_attn"]
    assert_same(step(model), step(stock))
    assert counts(report) == ((1, 0) if when == "before" else (0, 1)), report


def test_another_activation_falls_back():
    model = hybrid()
    model.model.layers[0].linear_attn.activation = "relu"
    stock, model, report = twins(model)
    assert_same(step(model), step(stock))
    assert list(report.calls["delta_rule"].reasons) == ["its convolution has another activation than SiLU"]
