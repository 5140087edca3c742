"""What MODEL names: a model or an adapter, in a folder or on the hub, and which files it comes with."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from fusedops.cli import files
from fusedops.cli.errors import attempt
from fusedops.cli.results import InputError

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
_ADAPTER_CONFIG = "adapter_config.json"


class Source(NamedTuple):
    base: str | None  # None for the small Llama
    adapter: str | None
    config: Any

    def folders(self) -> list[Path]:
        """Where its files are. Those from the hub are in the cache."""
        configs = [_file(self.base, "config.json"), _file(self.adapter, _ADAPTER_CONFIG)]
        return [path.parent for path in configs if path]

    def tokenizer(self) -> str | None:
        """Whose to load. An adapter's may have more tokens than its base's, or another template."""
        if _file(self.adapter, "tokenizer_config.json"):
            return self.adapter
        return self.base if _has(self.base, _TOKENIZER_FILES) else None


def find(name: str | None) -> Source:
    if name is None:
        return Source(None, None, transformers.LlamaConfig(**_SMALL_LLAMA))
    if (path := _file(name, _ADAPTER_CONFIG)) is None:
        return Source(name, None, _config(name, name))
    with attempt(f"read {path}"):
        base = json.loads(files.read_text(path)).get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise InputError(f'{path} names no base model: set its "base_model_name_or_path"')
    return Source(base, name, _config(base, f"{base}, the base model in {path}"))


def has_weights(name: str | None) -> bool:
    return _has(name, _WEIGHT_FILES)


def is_vision_language(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _is_local(name: str) -> bool:
    return os.path.exists(name) or name.startswith((".", os.sep))


def _file(name: str | None, filename: str) -> Path | None:
    if name is None:
        return None
    if _is_local(name):
        return Path(name, filename) if Path(name, filename).is_file() else None
    with suppress(OSError, ValueError):
        return Path(str(transformers.utils.cached_file(name, filename)))
    return None


def _has(name: str | None, patterns: tuple[str, ...]) -> bool:
    """Whether the model comes with such files. One on the hub is expected to."""
    if name is None:
        return False
    found = (path for pattern in patterns for path in Path(name).glob(pattern) if path.name != "training_args.bin")
    return not Path(name).is_dir() or any(found)


def _config(name: str, title: str) -> Any:
    if _is_local(name) and not Path(name, "config.json").is_file():
        raise InputError(f"cannot load {title}: it is not a folder with a config.json")
    with attempt(f"load {title}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not (is_causal(config) or is_vision_language(config)):
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model or a vision-language one")
    return config
