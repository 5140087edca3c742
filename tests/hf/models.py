"""Tiny models, and the comparison of a patched one with its stock twin."""

import copy
import io

import torch
import transformers

import fusedops

VOCAB = 96
LAYERS = 2
TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def tiny_config(model_type, **changes):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,  # large enough for attention to depend on positions
        "experts_implementation": "eager",
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.AutoConfig.for_model(model_type, **{**sizes, **changes})


def tiny(model_type="llama", device="cpu", dtype=torch.float32, **changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # A norm's initial ones or zeros would hide a weight that is misapplied.
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(device).train()


def small(model_type="llama", device="cpu", dtype=torch.float32, **changes):
    return tiny(model_type, device, dtype, num_hidden_layers=1, **changes)


LOSS_ONLY = {"mlp": False, "rope": False, "norm": False, "moe": False, "attention": False}

MOE_CONFIGS = {
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.05},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": False},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16},
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 80},
}
MOE_ONLY = {"mlp": False, "rope": False, "norm": False, "loss": False, "attention": False}


def tiny_moe(model_type, device="cpu", dtype=torch.float32, **changes):
    model = tiny(model_type, "cpu", dtype, **{**MOE_CONFIGS[model_type], **changes})
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):  # They start at 0. These are large enough to reach gpt-oss's clamps.
                parameter.normal_(0, 4 if "gate_up" in name else 0.2)
    return model.to(device)


FP8_MODELS = ("llama", "mixtral", "gpt_oss", "llama4_text")


def fp8_model(model_type, device="cpu", dtype=torch.float32, **changes):
    changes["attn_implementation"] = "eager"  # The GPU's fused attention does not promise the same bits twice.
    if model_type == "qwen2_moe":
        changes |= {"num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 32}
    return (tiny_moe if model_type in MOE_CONFIGS else tiny)(model_type, device, dtype, **changes)


def scales_of(model):
    return {name: entry["scaling"] for name, entry in fusedops.fp8.state_dict(model)["weights"].items()}


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def fused_nodes(model, device):
    """How many ops in the autograd graph are ours: evidence that does not rely on the report."""
    seen, pending = set(), [model(tokens(device)).logits.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    functions = [getattr(node, "_forward_cls", type) for node in seen]
    # Some blocks have a second node: for their down projection, their other projections, or attention after its RoPE.
    ours = [each.__name__ for each in functions if each.__module__.startswith("fusedops")]
    return sum("Down" not in name and name not in ("LinearFunction", "ModelAttentionFunction") for name in ours)


def twins(module, **options):
    """A stock copy of `module`, `module` patched, and the report."""
    stock = copy.deepcopy(module)
    return stock, module, fusedops.patch(module, **options)


def tokens(device="cpu", shape=(2, 12)):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(1)).to(device)


def step(model, device="cpu", **options):
    """The loss, logits and gradients of one batch, by name."""
    model.zero_grad()
    torch.manual_seed(2)
    ids = tokens(device)
    output = model(input_ids=ids, labels=ids, use_cache=False, **options)
    output.loss.backward()
    results = {name: output[name].detach() for name in ("loss", "logits", "aux_loss") if name in output}
    routers = {f"router {layer}": logits.detach() for layer, logits in enumerate(output.get("router_logits", ()))}
    return {**results, **routers, **gradients(model)}


def train_step(model, device="cpu", **options):
    """As `step`, but nothing reads the logits."""
    model.zero_grad()
    torch.manual_seed(2)
    ids = tokens(device)
    loss = model(**{"input_ids": ids, "labels": ids, "use_cache": False, **options})[0]
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def block_step(block, x, **options):
    block.zero_grad()
    x = x.detach().clone().requires_grad_()
    y = block(x, **options)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return {"y": y.detach(), "dx": x.grad, **gradients(block)}


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def assert_same(ours, stock):
    """Equal but for the order of fp32 sums."""
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
        assert (ours[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


def assert_as_accurate(ours, stock, exact, dtype):
    """In 16 bits: no further from a run in higher precision than twice the stock model is, plus one rounding."""
    assert ours.keys() == stock.keys()
    for name in stock:
        assert ours[name].dtype == stock[name].dtype, name
        reference = exact[name].double()
        error, stock_error = ((run[name].double() - reference).norm() for run in (ours, stock))
        assert error <= 2 * stock_error + torch.finfo(dtype).eps * reference.norm(), name


def assert_same_in_each_precision(run, model, stock, device):
    """Three calls of `run` on the patched model. Leaves both in bf16, and returns the exact results for that."""
    exact = run(stock, device)
    assert_same(run(model, device), exact)

    # fp32 weights under autocast, where the blocks meet mixed dtypes.
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate(run(model, device), run(stock, device), exact, torch.bfloat16)

    # The dtype may change after patching.
    stock, model = stock.bfloat16(), model.bfloat16()
    exact = run(copy.deepcopy(stock).float(), device)
    assert_as_accurate(run(model, device), run(stock, device), exact, torch.bfloat16)
    return exact


def attention_counts(blocks=LAYERS, models=1):
    """What `report.counts` has for attention, unpadding and mixers."""
    return {"attention": 0 if TRANSFORMERS_4 else blocks, "unpad": models, "delta_rule": 0}


_COUNTED_APART = ("loss", "attention", "unpad")  # Their calls depend on the batch, too.


def calls(report):
    """(fused, fell back) for each kind of block that has been called. See also `losses` and `assert_attention_ran`."""
    called = {kind: (c.fused, c.fell_back) for kind, c in report.calls.items() if c.fused or c.fell_back}
    return {kind: counts for kind, counts in called.items() if kind not in _COUNTED_APART}


def losses(report):
    """(fused, fell back, logits built)."""
    return report.calls["loss"].fused, report.calls["loss"].fell_back, report.logits_built


def assert_attention_ran(report, passes=None, unless=None):
    """On our kernel, but for later tokens in `generate`, fp32 on a GPU, and fallbacks whose reason has `unless`."""
    if not report.counts.get("attention"):
        return
    counter = report.calls["attention"]
    excuses = ["the GPU has no fast kernel for torch.float32", *([unless] if unless else [])]
    assert all(any(each in reason for each in excuses) for reason in counter.reasons), report
    assert counter.fused or counter.fell_back, report
    total = counter.fused + counter.fell_back + counter.declined.total()
    assert passes is None or total == passes * report.counts["attention"], report


def assert_all_fused(report, passes=1, unless=None):
    assert any(report.counts.values())
    blocks = {kind: count for kind, count in report.counts.items() if count and kind not in _COUNTED_APART}
    assert calls(report) == {kind: (passes * count, 0) for kind, count in blocks.items()}, report
    assert not report.calls["loss"].fell_back, report
    assert_attention_ran(report, passes, unless)
