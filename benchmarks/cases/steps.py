"""Whole training steps: forward, backward and AdamW. "eager" is the stock model, and ours is `patch` alone."""

from dataclasses import replace
from functools import partial

from benchmarks import training
from benchmarks.case import Built, Case, Op, Variant
from benchmarks.targets import Memory, Speedup
from fusedops.fp8 import DelayedScaling


def _flops(workload):
    """Of the products that a step needs: nothing recomputed, and half of attention masked."""
    config = workload.config
    per_token = 6 * workload.ids.shape[1] * config["num_hidden_layers"] * config["num_attention_heads"]
    per_token *= config["head_dim"]
    for name, weight in workload.parameters.items():
        if weight.dim() > 1 and "embed_tokens" not in name:
            used = weight.numel() if weight.dim() == 2 else config["num_experts_per_tok"] * weight[0].numel()
            per_token += (6 if weight.requires_grad else 4) * used
    return per_token * workload.ids.numel()


STEP = Op(
    inputs=lambda *arguments, **sizes: [training.Workload(*arguments, **sizes)],
    ours=Built(training.patched),
    eager=Built(training.stock),
    compiled=Built(training.compiled),
    liger=Built(training.with_liger),
    traffic=lambda workload: 10 * sum(each.nbytes for each in workload.trained),  # AdamW's 7 passes, and 3 before.
    flops=_flops,
    shares_inputs=True,
    whole_step=True,
    cpu_sizes={
        "vocab_size": 96,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    },
    warm_sizes={"num_hidden_layers": 1, "optimizes": False},
)
_FP8_STEP = replace(STEP, variants={"fp8": Variant(Built(partial(training.patched, fp8=DelayedScaling())))})
_MOE_STEP = replace(STEP, cpu_sizes=STEP.cpu_sizes | {"moe_intermediate_size": 16, "num_experts": 16})

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_1B = _LLAMA | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, "head_dim": 128}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def _case(name, title, config, batch, length, targets, op=STEP, rounds=7, **options):
    name, title = f"step {name} {batch}x{length}", f"{title}\n{batch} x {length} tokens"
    return Case(name, op, batch * length, config | {"batch": batch}, targets, rounds=rounds, title=title, **options)


def _beating_peers(speedup):
    return Speedup(speedup), Memory(1.0)


_short = partial(
    _case,
    batch=1,
    length=256,
    targets=(Speedup(1.0, over="eager"),),
    rounds=31,
    host_bound=True,
    without=("compile", "liger"),
)
_8B = "Llama-3-8B, 8 layers"

CASES = [
    # First, since launches stay slower once --profile has started the profiler.
    _short("short llama-1b", "Llama-3.2-1B", _LLAMA_1B),
    _short("short qwen3-0.6b", "Qwen3-0.6B", _QWEN3),
    _case("llama-1b", "Llama-3.2-1B", _LLAMA_1B, 4, 2048, _beating_peers(1.05)),
    _case("qwen3-0.6b", "Qwen3-0.6B", _QWEN3, 8, 2048, _beating_peers(1.05)),
    _case("llama-8b", _8B, _LLAMA_8B, 2, 4096, (*_beating_peers(1.03), Speedup(1.2, of="fp8")), _FP8_STEP),
    _case("qwen3-moe", "Qwen3-30B-A3B, 4 layers", _QWEN3_MOE, 8, 2048, _beating_peers(1.15), _MOE_STEP),
    _case("lora", f"{_8B}\nLoRA, checkpointed", _LLAMA_8B | {"lora": True}, 2, 4096, _beating_peers(1.0)),
]
