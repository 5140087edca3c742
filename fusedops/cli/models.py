"""The stock model of `fusedops compare`: loaded, quantised, checkpointed and adapted as a training script would."""

import argparse
import warnings
from typing import Any

import torch
import transformers

from fusedops.cli import sources
from fusedops.cli.errors import attempt, require
from fusedops.cli.options import LORA_RANK
from fusedops.cli.results import InputError, Lora
from fusedops.cli.sources import Source


def is_four_bit(source: Source) -> bool:
    """Whether the checkpoint is so already."""
    return bool((getattr(source.config, "quantization_config", None) or {}).get("load_in_4bit"))


def new_lora(args: argparse.Namespace, source: Source) -> Lora | None:
    """The adapters to add, if any. 4-bit weights cannot be trained, so they imply some."""
    asked = any(each is not None for each in (args.lora, args.lora_alpha, args.lora_dropout, args.lora_targets))
    if source.adapter and asked:
        raise InputError(f"{source.adapter} is an adapter with settings of its own: leave out the --lora options")
    if source.adapter or not (asked or args.four_bit or is_four_bit(source)):
        return None
    rank, targets = args.lora or LORA_RANK, (args.lora_targets or "").replace(",", " ").split()
    return Lora(rank, args.lora_alpha or 2 * rank, args.lora_dropout or 0.0, targets or ["all-linear"])


def load(source: Source, lora: Lora | None, args: argparse.Namespace, device: torch.device, dtype: str) -> Any:
    if args.four_bit or is_four_bit(source):
        require("training in 4 bits", "bitsandbytes", "accelerate", "peft")
    if lora or source.adapter:
        require("training an adapter", "peft")
    torch.manual_seed(args.seed)
    with attempt(f"load {source.base or 'the small Llama'}"):
        model = _base(source, device, dtype, quantise=args.four_bit and not is_four_bit(source))
    if args.gradient_checkpointing:
        with attempt("turn on checkpointing"):
            enable_checkpointing(model)
    if source.adapter:
        with attempt(f"load the adapter {source.adapter}"):
            model = _with_adapter(model, source.adapter)
    elif lora:
        with attempt("add LoRA"):
            model = _with_lora(model, lora)
    return model.train()


def enable_checkpointing(model: Any, **options: Any) -> None:
    # transformers 5 renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False, **options})


def unwrapped(model: Any) -> Any:
    """The transformers model within PEFT's."""
    return model if isinstance(model, transformers.PreTrainedModel) else model.get_base_model()


def _base(source: Source, device: torch.device, dtype: str, quantise: bool) -> Any:
    loader = _loader(source)
    options: dict[str, Any] = {"dtype": torch.bfloat16 if dtype == "bfloat16" else torch.float32}
    if not sources.has_weights(source.base):
        with device:  # drawing a billion weights takes a CPU most of a minute
            model = loader.from_config(source.config, trust_remote_code=False, **options).to(device)
        if not quantise:
            return model
        # Only `from_pretrained` quantises.
        loader, options["state_dict"] = type(model), model.cpu().state_dict()
    if quantise:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=getattr(torch, dtype),
        )
    name = None if "state_dict" in options else source.base
    options |= {"config": source.config, "trust_remote_code": False}
    if quantise or is_four_bit(source):
        place = "cpu" if device.type == "cpu" else device.index or 0
        return loader.from_pretrained(name, device_map={"": place}, **options)
    return loader.from_pretrained(name, **options).to(device)


def _loader(source: Source) -> Any:
    whole = sources.is_vision_language(source.config)
    if whole and sources.is_causal(source.config) and sources.has_weights(source.adapter):
        import peft

        # Some load as text-only models too, whose layers have other names. The adapter shows which it was made for.
        whole = any("language_model" in name for name in peft.load_peft_weights(str(source.adapter), device="cpu"))
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def _with_adapter(model: Any, name: str) -> Any:
    import peft

    if not sources.has_weights(name):
        config = peft.PeftConfig.from_pretrained(name)
        config.inference_mode = False
        return peft.get_peft_model(model, config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # PEFT would go on without the trained weights.
        try:
            return peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")
        except UserWarning as warning:
            raise InputError(f"the adapter {name} does not fit its base model: {warning!s:.200}") from None


def _with_lora(model: Any, lora: Lora) -> Any:
    import peft

    def has(target: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules())

    layers: dict[str, Any] = {"target_modules": lora.targets}
    if lora.targets == ["all-linear"]:
        # Llama 4's router is an nn.Linear that returns a tuple, which PEFT cannot adapt.
        layers = {"target_modules": "all-linear", "exclude_modules": ["router"] if has("router") else None}
    elif unknown := [target for target in lora.targets if not has(target)]:  # PEFT minds only if none matches.
        raise InputError(f"--lora-targets: the model has no layer named {unknown[0]}")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, **layers
    )
    return peft.get_peft_model(model, config)
