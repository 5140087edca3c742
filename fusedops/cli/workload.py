"""The model, batches and settings of `fusedops compare`."""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from fusedops import runtime
from fusedops.cli import memory
from fusedops.cli.results import InputError, Setup

_SMALL_LLAMA: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.index.json")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")


def prepare(args: argparse.Namespace, device: torch.device, text: str) -> tuple[Setup, Any, torch.Tensor]:
    """The settings with their defaults filled in, the model on its device, and token ids [steps, batch, seq]."""
    on_gpu = device.type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    steps = args.steps or (50 if on_gpu else 20)
    batch_size = args.batch_size or (4 if on_gpu else 2)

    config = _config(args.model)
    text_config = config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or -1
    seq_len = args.seq_len or (512 if on_gpu else 128)
    if 0 < positions < seq_len:
        if args.seq_len:
            raise InputError(f"--seq-len is {seq_len}, but the model has {positions} positions")
        seq_len = positions

    own_tokenizer = _has(args.model, _TOKENIZER_FILES)
    tokens = _tokenize(args.model, text) if own_tokenizer else word_tokens(text, text_config.vocab_size)
    if len(tokens) < batch_size * seq_len:
        raise InputError(f"too little text: {len(tokens)} tokens, but a batch takes {batch_size} x {seq_len}")
    if max(tokens) >= text_config.vocab_size:
        raise InputError(f"the tokenizer gives id {max(tokens)}, but the model has {text_config.vocab_size} tokens")

    random_weights = not _has(args.model, _WEIGHT_FILES)
    torch.manual_seed(args.seed)
    weight_dtype = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    model = _model(args.model, config, random_weights, device, weight_dtype)
    # Adam moves every weight by about lr, so a layer's output by lr times its width. A rate that makes the loss
    # spike would magnify any difference in rounding, and say nothing about the kernels.
    default_lr = 0.1 / model.get_input_embeddings().weight.shape[1] if random_weights else 2e-5

    setup = Setup(
        model=args.model or "a small Llama",
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        random_weights=random_weights,
        text=str(args.text or "Python's language reference"),
        tokenizer="model's" if own_tokenizer else "built-in",
        text_tokens=len(tokens),
        device=str(device),
        device_name=torch.cuda.get_device_name(device) if on_gpu else f"the CPU (threads: {torch.get_num_threads()})",
        dtype=dtype,
        steps=steps,
        batch_size=batch_size,
        seq_len=seq_len,
        lr=default_lr if args.lr is None else args.lr,
        seed=args.seed,
        fp8=args.fp8,
    )
    generator = torch.Generator().manual_seed(args.seed)
    starts = torch.randint(len(tokens) - seq_len + 1, (steps, batch_size, 1), generator=generator)
    return setup, model, torch.tensor(tokens)[starts + torch.arange(seq_len)].to(device)


def word_tokens(text: str, vocab_size: int) -> list[int]:
    """The built-in tokenizer: ids below 256 are bytes, and the rest go to the text's commonest words."""
    words = re.findall(r" ?\w+|[^\w\s]+|\s+", text)
    common = Counter(word for word in words if len(word) > 1).most_common(max(0, vocab_size - 256))
    ids = {word: [index] for index, (word, _) in enumerate(common, 256)}
    return [token for word in words for token in ids.get(word) or [byte % vocab_size for byte in word.encode()]]


def device_named(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    if reason := runtime.unusable_reason(device.type, device.index or 0):
        raise InputError(f"the kernels cannot run on {name}: {reason}")
    return device


def folder_of(name: str | None) -> Path | None:
    """Where the model's files are. Those of one on the hub are in the cache, if they have been fetched."""
    if name is None or os.path.isdir(name):
        return Path(name) if name else None
    with suppress(OSError, ValueError):
        return Path(str(transformers.utils.cached_file(name, "config.json", local_files_only=True))).parent
    return None


def _has(name: str | None, patterns: tuple[str, ...]) -> bool:
    """Whether the model comes with such files. One on the hub is expected to."""
    if name is None:
        return False
    found = (path for pattern in patterns for path in Path(name).glob(pattern) if path.name != "training_args.bin")
    return not Path(name).is_dir() or any(found)


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """transformers, the hub's client and the file formats each have exceptions of their own, many lines long."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenPipeError) or memory.ran_out(error):
            raise
        # The first line, and the next too if the first only announces it.
        detail = re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0] or type(error).__name__
        if isinstance(cause := error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            detail += f" It must be JSON in UTF-8 with no byte-order mark: {cause}"
        raise InputError(f"cannot {what}: {detail}") from error


def _config(name: str | None) -> Any:
    if name is None:
        return transformers.LlamaConfig(**_SMALL_LLAMA)
    path = Path(name)
    if (path.exists() or path.is_absolute() or name.startswith(".")) and not (path / "config.json").is_file():
        raise InputError(f"cannot load {name}: it is not a folder with a config.json")
    with attempt(f"load {name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model")
    return config


def _tokenize(name: str, text: str) -> list[int]:
    with attempt(f"load the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _model(name: str | None, config: Any, random_weights: bool, device: torch.device, dtype: torch.dtype) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    with attempt(f"load {name or 'the small Llama'}"):
        if not random_weights:
            return loader.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False).to(device)
        with device:  # drawing a billion weights takes a CPU most of a minute
            model = loader.from_config(config, dtype=dtype, trust_remote_code=False)
        return model.to(device)
