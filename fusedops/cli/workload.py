"""The job of `fusedops compare`: its model, its batches, and its settings with their defaults filled in."""

import argparse
import inspect
import re
from typing import Any

import torch

from fusedops import runtime
from fusedops.cli import batches, files, models, records, sources
from fusedops.cli.batches import Batch
from fusedops.cli.results import InputError, Setup
from fusedops.cli.tokens import BuiltInTokenizer, ModelTokenizer


class Job:
    def __init__(self, setup: Setup, model: Any, batches: list[Batch]) -> None:
        self.setup, self.model, self.batches = setup, model, batches
        self.device = torch.device(setup.device)
        # Kept on the host, where it does not count towards any run's GPU memory.
        self.start = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._state().items()}

    def weights(self) -> dict[str, torch.Tensor]:
        """Frozen ones too, but not quantised ones, whose bytes may pose as any dtype."""
        parameters = self.model.named_parameters()
        return {
            name: each for name, each in parameters if each.is_floating_point() and not hasattr(each, "quant_state")
        }

    @torch.no_grad()
    def reset(self) -> None:
        self.model.zero_grad()
        for name, tensor in self._state().items():
            tensor.copy_(self.start[name])

    def _state(self) -> dict[str, torch.Tensor]:
        saved = self.model.state_dict().keys()  # Other buffers are caches, which may change their shape.
        return self.weights() | {name: each for name, each in self.model.named_buffers() if name in saved}


def prepare(args: argparse.Namespace, source: sources.Source, device: torch.device) -> Job:
    on_gpu = device.type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    steps = args.steps or (50 if on_gpu else 20)
    batch_size = args.batch_size or (4 if on_gpu else 2)
    positions = getattr(source.config.get_text_config(), "max_position_embeddings", None) or -1
    seq_len = args.seq_len or (512 if on_gpu else 128)
    if 0 < positions < seq_len:
        if args.seq_len:
            raise InputError(f"--seq-len is {seq_len}, but the model has {positions} positions")
        seq_len = positions

    lora = models.new_lora(args, source)
    on_host, about_data = _batches(args, source, (steps, batch_size, seq_len))
    model = models.load(source, lora, args, device, dtype)
    random_weights = not sources.has_weights(source.base)
    default_lr = 2e-4 if lora or source.adapter else 2e-5
    if random_weights:
        # Adam moves every weight by about lr, so a layer's output by lr times its width. A rate that makes the loss
        # spike would magnify any difference in rounding, and say nothing about the kernels.
        default_lr = 0.1 / model.get_input_embeddings().weight.shape[1]

    setup = Setup(
        model=args.model or "a small Llama",
        parameters=model.num_parameters(),
        random_weights=random_weights,
        trained_parameters=sum(each.numel() for each in model.parameters() if each.requires_grad),
        base_model=source.base if source.adapter else None,
        vision_language=sources.is_vision_language(source.config),
        lora=lora,
        four_bit=args.four_bit or models.is_four_bit(source),
        gradient_checkpointing=args.gradient_checkpointing,
        **about_data,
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
    return Job(setup, model, [_for_model(batch, model, setup) for batch in on_host])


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


def _batches(
    args: argparse.Namespace, source: sources.Source, shape: batches.Shape
) -> tuple[list[Batch], dict[str, Any]]:
    """And what `Setup` says of them."""
    path = args.data or args.text
    origin = str(path or "Python's language reference")
    has_records = args.data or (path and path.suffix.lower() in records.SUFFIXES)
    found, text = (records.read(path), "") if has_records else ([], files.read_text(path))
    name, vocab_size = source.tokenizer(), source.config.get_text_config().vocab_size
    texts = [record.whole for record in found] or [text]
    tokenizer = ModelTokenizer(name, vocab_size) if name else BuiltInTokenizer(texts, vocab_size)

    layout = "packed" if args.packed else "padded" if args.padded or found else "full"
    if layout == "full":
        ids = tokenizer.encode(text)
        made, count = batches.windows(ids, shape, args.seed), len(ids)
    else:
        if found:
            supply = batches.from_records(found, tokenizer, args.seed)
        else:
            supply = batches.from_paragraphs(text, tokenizer, shape, args.seed)
        documents = batches.enough(supply, shape, origin)
        made = (batches.packed if args.packed else batches.padded)(documents, shape)
        count = sum(len(document.ids) for document in documents)
    return made, {
        "text": origin,
        "records": len(found) or None,
        "tokenizer": "model's" if name else "built-in",
        "text_tokens": count,
        "layout": layout,
        "padding": 1 - sum(batch.tokens for batch in made) / sum(batch.inputs["input_ids"].numel() for batch in made),
    }


def _for_model(batch: Batch, model: Any, setup: Setup) -> Batch:
    inputs = {name: each.to(setup.device) for name, each in batch.inputs.items()}
    if setup.vision_language and "token_type_ids" in inspect.signature(models.unwrapped(model).forward).parameters:
        # Its processor would send these. Gemma 3 marks images with 1, and PaliGemma the text that is causal.
        is_marked = model.config.model_type == "paligemma"
        inputs["token_type_ids"] = torch.full_like(inputs["input_ids"], is_marked)
    return Batch(inputs, batch.tokens)
