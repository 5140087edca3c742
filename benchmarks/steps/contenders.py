"""How each contender makes a job's model. It has the process to itself, so it may patch whatever it likes."""

import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.steps import models

_PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth", "torchao": "torchao"}
_GPU_ONLY = ("liger", "unsloth", "torchao", "flex", "flash")


class Contender(NamedTuple):
    model: torch.nn.Module
    review: Callable = lambda: None  # After the steps: a note on the figures. Raises if they are not to be trusted.
    autocast: bool = False
    optimizer: Callable = partial(torch.optim.AdamW, fused=True)
    settling: int = 0  # Steps on each batch before it is as fast as it gets, whenever the weights have moved.


def why_absent(job, name, device):
    """Why a contender cannot run a job here, or None."""
    if name in _GPU_ONLY and device != "cuda":
        return "needs a GPU"
    needed = _PACKAGES.get(name), job.lora and "peft", job.nf4 and "bitsandbytes"
    missing = [package for package in needed if package and importlib.util.find_spec(package) is None]
    return f"{missing[0]} is not installed" if missing else None


def eager(job, device, folder):
    return Contender(models.stock(job, device))


def fusedops(job, device, folder, **options):
    import fusedops

    model = models.stock(job, device)
    report = fusedops.patch(model, fp8=fusedops.fp8.DelayedScaling() if job.fp8 else None, **options)

    def review():
        if report.logits_built or not report.calls["loss"].fused or (job.fp8 and not report.calls["fp8"].fused):
            raise RuntimeError(f"the step did not run fused. {report}")
        if options.get("graphs") and device == "cuda" and not report.calls["graphs"].fused:
            raise RuntimeError(f"no layer was replayed. {report}")
        reasons = [f"{block.kind} left: {block.reason}" for block in report.left]
        reasons += [
            f"{kind} fell back: {reason}" for kind, counter in report.calls.items() for reason in counter.reasons
        ]
        reasons += [f"{kind} ran apart: {reason}" for kind, each in report.joins.reasons.items() for reason in each]
        return "; ".join(dict.fromkeys(reasons))

    return Contender(model, review)


def adamw8(job, device, folder):
    from fusedops.optim import AdamW

    return fusedops(job, device, folder)._replace(optimizer=partial(AdamW, state_bits=8))


def graphs(job, device, folder):
    return fusedops(job, device, folder, graphs=True)._replace(settling=3)


def baseline(job, device, folder):
    """The package of another checkout, which is `folder`."""
    sys.path.insert(0, str(folder))
    contender = fusedops(job, device, None)
    if not (found := sys.modules["fusedops"].__file__).startswith(str(folder / "fusedops")):
        raise ImportError(f"fusedops came from {found}, not from {folder}")
    return contender


def _compiled(model):
    """Each decoder layer and the loss function. A checkpoint is inside its layer's graph, which recomputes least."""
    causal_lm, counters = models.causal_lm(model), torch._dynamo.utils.counters
    counters.clear()
    layers = causal_lm.model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, dynamic=False)
    causal_lm.loss_function = torch.compile(causal_lm.loss_function, dynamic=False)
    return Contender(model, lambda: f"{counters['stats']['unique_graphs']} graphs")


def compile(job, device, folder):
    return _compiled(models.stock(job, device))


def flex(job, device, folder):
    return _compiled(models.stock(job, device, "flex_attention"))


def flash(job, device, folder):
    """Compiled, with torch's FlashAttention-2. Each document, row and run of padding is a sequence."""
    from torch.nn.attention.varlen import varlen_attn
    from transformers import AttentionInterface

    rows = models.row_lengths(job).tolist()
    lengths = job.documents or [each for row in rows for each in (row, job.length - row) if each]
    bounds, longest = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device), max(lengths)

    def attention(module, q, k, v, mask, scaling=None, **options):
        tokens = [each.transpose(1, 2).flatten(0, 1).contiguous() for each in (q, k, v)]
        out = varlen_attn(*tokens, bounds, bounds, longest, longest, scale=scaling, window_size=(-1, 0))
        return out.unflatten(0, (len(q), -1)), None

    AttentionInterface.register("torch_varlen", attention)  # No mask is built for a name that has no mask function.
    return _compiled(models.stock(job, device, "torch_varlen"))


def torchao(job, device, folder):
    """Compiled, with a scale for each tensor. The head stays in bf16, as ours does."""
    if sys.modules.get("torchao") is None:  # The fork server hides it.
        sys.modules.pop("torchao", None)
    from torchao.float8 import convert_to_float8_training

    model = models.stock(job, device)
    convert_to_float8_training(model.model)
    return _compiled(model)


def liger(job, device, folder):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model = models.stock(job, device)
    _apply_liger_kernel_to_instance(models.causal_lm(model), fused_linear_cross_entropy=True)
    return Contender(model)


def unsloth(job, device, folder):
    """It must be imported before transformers, and loads only checkpoints: another process is writing `folder`."""
    os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{folder}-{job.name}-compiled"
    from unsloth import FastLanguageModel

    while not folder.exists():
        time.sleep(0.2)
    model, _ = FastLanguageModel.from_pretrained(
        str(folder),
        max_seq_length=job.length,
        dtype=torch.bfloat16,
        load_in_4bit=job.nf4,
        fix_tokenizer=False,
        full_finetuning=not job.lora,
        float32_mixed_precision=None if job.lora else False,
        use_gradient_checkpointing=job.checkpointed,
    )
    if job.lora:
        # Its default targets are all the linear layers of a Llama.
        options = {key: value for key, value in job.lora.items() if value != "all-linear"}
        model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=True, **models.LORA, **options)
    FastLanguageModel.for_training(model, use_gradient_checkpointing=job.checkpointed)
    return Contender(models.fill_adapters(model).train(), autocast=True)  # As its trainers run it.


_OURS, _PEERS = (fusedops, adamw8, graphs, baseline), (eager, compile, liger, unsloth, torchao, flex, flash)
BUILDERS = {each.__name__: each for each in (*_OURS, *_PEERS)}
