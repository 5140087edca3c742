"""One training step of a tiny model of one type, stock and patched, and what the report says of it."""

import contextlib
import copy
import statistics
import warnings
from typing import NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_map_only
from transformers.models.auto import modeling_auto

import fusedops
from fusedops.cli.gradients import SameRouting

from .batches import VISION_LANGUAGE, image_batch, laid_out, text_batch
from .models import gradients
from .shrinking import tiny_model

KINDS = ("loss", "rope", "norm", "mlp", "moe", "attention", "delta_rule")
WITH_IMAGES = " with images"

CLASS_NAMES = dict(sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items())) | {
    model_type + WITH_IMAGES: class_name
    for model_type, class_name in sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items())
    if model_type in VISION_LANGUAGE
}


class Outcome(NamedTuple):
    # By kind: "yes" if every block and call was fused, "part" if some were, "no" if none was, "" without such blocks.
    marks: dict[str, str]
    joins: list[str]
    reasons: list[str]  # for whatever was not fused
    differences: list[str]
    untested: str = ""  # why the stock model took no step


def examine(name, device="cpu", layout=None):
    """`name` is a key of CLASS_NAMES. With a `layout` for `laid_out`, unpadding gets a mark too."""
    kinds = KINDS if layout is None else (*KINDS, "unpad")
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve in TF32.
        warnings.simplefilter("ignore")
        try:
            stock = tiny_model(getattr(transformers, CLASS_NAMES[name]))
            batch = (image_batch if name.endswith(WITH_IMAGES) else text_batch)(stock)
            if layout is not None:
                batch = laid_out(batch, layout)
                _remove_noise(stock)
            model = copy.deepcopy(stock.to(device))  # before the step, in which some models change their weights
            routing = SameRouting(stock)
            expected = _step(stock, batch, routing)
        except Exception as error:
            return Outcome({}, [], [], [], f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        report = fusedops.patch(model, unpad=layout is not None)  # Only a layout has padding.
        ours = _step(model, batch)
        if differences := _differences(ours, expected):  # The stock model's own fp32 error may be that large.
            differences = _differences(ours, expected, _step(copy.deepcopy(stock).double(), batch))
        differences += _differences_in_bf16(model, stock, batch, expected, routing)
    marks = {kind: _mark(report, kind) for kind in kinds}
    joins = sorted(join for join, count in report.joins.joined.items() if count)
    return Outcome(marks, joins, _reasons(report, kinds), differences)


def _remove_noise(model):
    """Attention with dropout falls back, and an unpadded call draws other numbers."""
    kept = "router_jitter_noise" if model.config.model_type == "phimoe" else None  # See config_changes.py.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, getattr(module, "config", module)):
            for name, value in vars(holder).items():
                if type(value) is float and ("drop" in name or "jitter" in name) and name != kept:
                    vars(holder)[name] = 0.0


def _step(model, batch, routing=None):
    def placed(value):
        return value.to(model.device, model.dtype if value.is_floating_point() else value.dtype, copy=True)

    model.zero_grad()
    torch.manual_seed(2)
    with routing.run() if routing else contextlib.nullcontext():
        output = model(**tree_map_only(torch.Tensor, placed, batch))
    loss = output.loss if "labels" in batch else output.logits.float().square().mean()
    loss.backward()
    results = {"loss": loss.detach(), **gradients(model)}
    if not all(each.isfinite().all() for each in results.values()):
        raise FloatingPointError("the loss or a gradient is not finite")
    return results


def _differences(ours, stock, exact=None):
    """Beyond the order of fp32 sums. A gradient that is 0 in theory, such as a key bias's, holds only noise."""
    noise = 1e-6 * max(each.norm() for name, each in stock.items() if name != "loss")
    found = [f"{name} has no gradient" for name in stock.keys() - ours.keys()]
    for name, value in ours.items():
        expected = stock.get(name, torch.zeros_like(value))  # An expert that no token chose may have none.
        error = (value - expected).norm()
        is_off = error > 1e-4 * expected.norm() + noise
        if is_off and name in (exact or {}):
            is_off = (value - exact[name]).norm() > 2 * (expected - exact[name]).norm()
        if value.dtype != expected.dtype or value.shape != expected.shape or is_off:
            found.append(f"{name} is off by {error:.1e} in {expected.norm():.1e}")
    return found


def _differences_in_bf16(model, stock, batch, exact, routing):
    """Beyond three times the stock model's own error. The loss alone would not do: any random model's is near ln V."""
    try:
        expected = _step(stock.bfloat16(), batch, routing)
    except RuntimeError:  # The stock model cannot.
        return []
    ours = _step(model.bfloat16(), batch, routing)
    sizes = {name: value.float().norm() for name, value in expected.items()}
    errors = {name: (value.float() - exact.get(name, 0)).norm() for name, value in expected.items()}
    typical = statistics.median(errors[name] / size for name, size in sizes.items() if size)
    least = 1e-4 * max(size for name, size in sizes.items() if name != "loss")
    found = []
    for name, size in sizes.items():
        value = ours.get(name, torch.zeros_like(expected[name])).float()
        if not routing.may_flip:
            error = (value - expected[name]).norm()
            noise = max(errors[name], (2**-8 if name == "loss" else typical) * size)
            allowed = 3 * noise * (1 + 4 / max(value.numel(), 1))  # One run says less about the noise in a few numbers.
        elif "expert" not in name:  # A token may have gone to another expert, so only the lengths are alike.
            error, allowed = abs(value.norm() - size), 0.8 * max(value.norm(), size)
        else:
            continue
        if error > allowed + least:
            found.append(f"{name} in bf16 is off by {error:.1e} in {size:.1e}")
    return found


def _mark(report, kind):
    counter = report.calls[kind]
    missed = counter.fell_back or any(block.kind == kind for block in report.left)
    if kind == "loss":
        missed = missed or report.logits_built
    return ("part" if missed else "yes") if counter.fused else "no" if missed else ""


def _reasons(report, kinds):
    found = [(block.kind, block.reason) for block in report.left]
    found += [(kind, reason) for kind, counter in report.calls.items() for reason in counter.reasons]
    found += [("loss", reason) for reason in report.calls["loss"].built]
    return [f"{kind}: {reason}" for kind, reason in sorted(set(found)) if kind in kinds]
