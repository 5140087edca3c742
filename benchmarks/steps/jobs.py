"""The jobs: a model, a batch and a way to train, with the peers to time and the targets."""

from dataclasses import dataclass, replace
from functools import partial

from benchmarks.targets import OURS, GpuTime, Memory, OverGpuTime, Speedup

_USUAL = ("eager", "compile", "liger")
_SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_experts": 16,
    "num_local_experts": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_SMALL_LENGTH = 32


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    config: dict  # These override the model type's defaults.
    batch: int
    length: int
    goals: tuple
    peers: tuple = _USUAL
    slow_peers: tuple = ("unsloth",)  # They apply too, but take long to start and have not been the best.
    mixed: bool = False  # fp32 weights under autocast, and clipped gradients.
    fp8: bool = False
    nf4: bool = False
    lora: dict | None = None  # What PEFT's LoraConfig takes besides the rank. LoRA is always checkpointed.
    checkpointed: bool = False
    padded: bool = False  # The rows' lengths go evenly from an eighth of `length` to all of it.
    changing: bool = False  # Each step has another width, up to `length`, and its last row is padded.
    documents: tuple = ()  # The lengths of those packed into the one row.
    distinct_layers: int = 2  # The first so many layers need every kernel that the model does.
    warm_gib: float = 6  # About what those layers and the head need, with their gradients, beyond usual activations.
    host_bound: bool = False
    holds_outputs: bool = False  # Also measure our memory with the model's outputs kept through backward.

    @property
    def case(self):
        return f"step {self.name}"

    @property
    def targets(self):
        return (*self.goals, Memory(1.05))

    @property
    def loss_tolerance(self):
        """Relative. From random weights, a different function moves the loss by only about a thousandth."""
        return 2.5e-3 if self.fp8 or (self.lora or {}).get("lora_dropout") else 4e-4

    def contenders(self, every_peer=False):
        ours = dict.fromkeys([OURS, *(getattr(goal, "of", OURS) for goal in self.goals)])
        return (*ours, *self.peers, *(self.slow_peers if every_peer else ()))

    def small(self):
        """The same job at a size for the CPU."""
        config = {key: _SMALL.get(key, value) for key, value in self.config.items()}
        config["num_hidden_layers"] = min(config["num_hidden_layers"], self.distinct_layers + 1)
        return replace(self, config=config, length=_SMALL_LENGTH, documents=self.documents and (5, 16, 11))


def _config(model_type, classes, layers, width, heads, kv_heads, head_dim, **others):
    return others | {
        "model_type": model_type,
        "vocab_size": classes,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


_tied = partial(_config, tie_word_embeddings=True)
_1B = _tied("llama", 128256, 16, 2048, 32, 8, 64, intermediate_size=8192)
_8B = _config("llama", 128256, 8, 4096, 32, 8, 128, intermediate_size=14336, max_position_embeddings=32768)
_QWEN3 = _tied("qwen3", 151936, 28, 1024, 16, 8, 128, intermediate_size=3072)
_MOE = _config("qwen3_moe", 151936, 4, 2048, 32, 4, 128, moe_intermediate_size=768, norm_topk_prob=True)
_MOE |= {"num_experts": 128, "num_experts_per_tok": 8}
_GEMMA4 = _tied("gemma4_text", 262144, 6, 2304, 8, 4, 256, intermediate_size=9216, global_head_dim=512)
_GEMMA4 |= {"final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0}
_GPT_OSS = _config("gpt_oss", 201088, 4, 2880, 64, 8, 64, intermediate_size=2880, num_local_experts=32)
_QWEN3_5 = _tied("qwen3_5_text", 248320, 8, 2560, 16, 4, 256, intermediate_size=9216)
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}

_DOCUMENTS = (387, 2062, 1343, 318, 4096, 580, 575, 1376, 1042, 730, 256, 375, 3244)
_ALL_LINEAR = {"target_modules": "all-linear"}
_DROPOUT = _ALL_LINEAR | {"lora_dropout": 0.05}
_ON_EXPERTS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def _job(name, title, config, batch, length, *goals, **options):
    goals = tuple(Speedup(goal) if isinstance(goal, float) else goal for goal in goals)
    return Job(name, title, config, batch, length, goals, **options)


_with_unsloth = partial(_job, peers=(*_USUAL, "unsloth"), slow_peers=())
_lora = partial(_with_unsloth, lora=_ALL_LINEAR, checkpointed=True)
_against_stock = partial(_job, peers=("eager",), slow_peers=(), host_bound=True)
_with_graphs = partial(OverGpuTime, of="graphs")
_with_8_bit_adamw = partial(Speedup, of="adamw8")

JOBS = [
    _job("llama-1b", "Llama-3.2-1B", _1B, 4, 2048, _with_8_bit_adamw(1.08), holds_outputs=True),
    _job("qwen3-0.6b", "Qwen3-0.6B", _QWEN3, 8, 2048, 1.08, host_bound=True),
    _job("llama-8b", "Llama-3-8B, 8 layers", _8B, 2, 4096, _with_8_bit_adamw(1.06)),
    _job("moe", "Qwen3-30B-A3B, 4 layers", _MOE, 8, 2048, _with_8_bit_adamw(1.22), warm_gib=9),
    _lora("lora", "Llama 8B, LoRA", _8B, 2, 4096, 1.15),
    _job("fp8", "Llama 8B, FP8", _8B, 2, 4096, 1.15, fp8=True, peers=("torchao",), slow_peers=()),
    _job("mixed", "Llama 1B, fp32, autocast", _1B, 4, 2048, 1.03, mixed=True, slow_peers=()),
    _job("short", "Qwen3-0.6B", _QWEN3, 2, 512, 1.2, _with_graphs(1.4), host_bound=True),
    _against_stock("changing", "Qwen3-0.6B, new lengths", _QWEN3, 2, 576, _with_graphs(1.4), changing=True),
    _with_unsloth("padded", "Llama 1B, 44% padding", _1B, 8, 2048, 1.6, padded=True, slow_peers=("flex", "flash")),
    _job(
        "packed",
        "Qwen3-0.6B, 13 documents",
        _QWEN3,
        1,
        16384,
        1.25,
        documents=_DOCUMENTS,
        peers=(*_USUAL, "flash"),
        slow_peers=("flex",),  # It needs minutes to start.
    ),
    _job("long", "Llama 8B, checkpointed", _8B, 1, 32768, 1.04, checkpointed=True),
    _job("gemma4", "Gemma 4, 6 layers", _GEMMA4, 2, 4096, 1.5, distinct_layers=6, slow_peers=("unsloth", "flex")),
    _job("gpt-oss", "gpt-oss-20B, 4 layers", _GPT_OSS, 2, 2048, 1.08, peers=(*_USUAL, "flex"), warm_gib=16),
    _lora("dropout", "Llama 8B, LoRA with dropout", _8B, 2, 4096, 1.15, lora=_DROPOUT),
    _lora(
        "qlora", "Llama 8B in NF4, LoRA", _8B, 1, 2048, 1.3, GpuTime(52), _with_graphs(1.15), nf4=True, host_bound=True
    ),
    _lora(
        "expert-lora",
        "Qwen3-30B, LoRA on experts",
        _MOE,
        2,
        2048,
        1.4,
        GpuTime(32),
        Speedup(1.4, of="graphs"),
        lora=_ON_EXPERTS,
        host_bound=True,
    ),
    _job(
        "qwen3.5",
        "Qwen3.5, 8 layers",
        _QWEN3_5,
        2,
        4096,
        1.25,
        peers=("eager", "liger", "unsloth"),
        slow_peers=("compile",),  # It unrolls the delta rule's loops.
        distinct_layers=4,
        warm_gib=14,
    ),
    _against_stock("llama-256", "Llama-3.2-1B", _1B, 1, 256, 1.0),
    _against_stock("qwen3-256", "Qwen3-0.6B", _QWEN3, 1, 256, 1.0),
]
