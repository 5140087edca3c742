"""Swap fused kernels into a model, block by block, wherever a block is seen to compute what a kernel computes."""

import warnings

from torch import nn

# Loaded now, or a broken install would first fail inside a trial and pass for a block that is not recognised.
import fusedops.nn  # noqa: F401
from fusedops import runtime
from fusedops.fp8.recipe import Recipe, recipe_or_default

from . import hub_kernels
from .base import Patch, Survey, patch_of
from .expert_list import ExpertListPatch
from .experts import ExpertsPatch
from .fp8 import Fp8State
from .layers import join_layers
from .llama4 import Llama4Patch
from .loss import LossPatch
from .mlp import MLPPatch
from .norm import NormPatch
from .probe import UnrecognisedError, examining, neutral_state
from .projection import ProjectionPatch, linear_layers
from .report import Left, PatchError, Report
from .rope import RoPEPatch

__all__ = ["PatchError", "Report", "patch", "unpatch"]

KINDS: list[type[Patch]] = [
    MLPPatch,
    RoPEPatch,
    NormPatch,
    ExpertsPatch,
    Llama4Patch,
    ExpertListPatch,
    LossPatch,
]


def patch(
    model: nn.Module,
    mlp: bool = True,
    rope: bool = True,
    norm: bool = True,
    moe: bool = True,
    loss: bool = True,
    *,
    fp8: Recipe | None = None,
    strict: bool = False,
) -> Report:
    """Make the gated MLPs, rotary embeddings, norms, experts and loss of a model or a block run on fused kernels.

    Only these instances change: no class, global or parameter does. A block that is not recognised stays as it is,
    and a call that the kernels cannot serve runs the block's own code; the report lists both. With `strict`, either
    raises PatchError instead. Patching again replaces the earlier patch.

    With `loss`, a call with labels computes `outputs.logits` only if and when they are read.

    With a recipe as `fp8`, the attention and MLP projections and the experts multiply in FP8. Patching again with
    an equal recipe keeps their scales.
    """
    _require_module("patch", model)
    recipe = None if fp8 is None else recipe_or_default("patch: fp8", fp8)
    _warn_of_unusable_gpu(model)
    wanted = {"mlp": mlp, "rope": rope, "norm": norm, "moe": moe, "loss": loss}
    kinds: list[type[Patch]] = KINDS if recipe is None else [*KINDS, ProjectionPatch]
    report = Report({kind.kind: kind.tally_type(kind.kind, strict) for kind in kinds})
    surveys = {kind: Survey(report.calls[kind.kind]) for kind in KINDS if wanted[kind.kind]}

    with examining, neutral_state():
        found = [_recognise(name, module, surveys, report) for name, module in model.named_modules()]
    blocks = [block for block in found if block is not None]
    if recipe is not None:
        blocks += _projections(model, report)
        _note_other_experts(model, blocks, report)
    if strict and report.left:
        raise PatchError("patch: strict=True, but these blocks cannot be fused:\n" + "\n".join(report.left_lines()))

    earlier = {module: old.fp8 for module in model.modules() if (old := patch_of(module)) is not None}
    unpatch(model)
    for block in blocks:
        counted = {block.kind} if block.counted else set()
        if recipe is not None and block.fp8_weights:
            block.fp8 = Fp8State(
                recipe, report.calls["fp8"], block.fp8_weights, block.gemm_counts()[0], earlier.get(block.owner())
            )
            counted.add("fp8")
        block.install()
        for kind in counted:
            report.counts[kind] += 1
    join_layers(model, report.joins, attention=rope)
    hub_kernels.keep_patches(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Give every patched block of `model` its own forward back. Blocks that are not patched are skipped."""
    _require_module("unpatch", model)
    for module in model.modules():
        hub_kernels.release(module)
        if (block := patch_of(module)) is not None:
            block.remove()


def _recognise(name: str, module: nn.Module, surveys: dict[type[Patch], Survey], report: Report) -> Patch | None:
    if type(module).__module__.startswith("fusedops."):  # fused already
        return None
    for kind, survey in surveys.items():
        try:
            if (block := kind.recognise(module, survey)) is not None:
                block.require_stock_forward()
                return block
        except UnrecognisedError as reason:
            # Some MoE blocks are named as MLPs are.
            if kind.resembles(module) and (kind.kind == "moe" or "experts" not in module._modules):
                report.left.append(Left(kind.kind, name, type(module).__name__, str(reason)))
    return None


def _projections(model: nn.Module, report: Report) -> list[Patch]:
    blocks: list[Patch] = []
    for name, module, kept in linear_layers(model):
        if kept is not None:
            report.kept.append(Left("fp8", name, type(module).__name__, kept))
            continue
        try:
            blocks.append(ProjectionPatch(module, report.calls["fp8"]))
        except UnrecognisedError as reason:
            report.left.append(Left("fp8", name, type(module).__name__, str(reason)))
    return blocks


def _note_other_experts(model: nn.Module, blocks: list[Patch], report: Report) -> None:
    in_fp8 = {block.owner() for block in blocks if block.fp8_weights}
    for name, module in model.named_modules():
        experts = module._modules.get("experts")
        if experts is not None and in_fp8.isdisjoint((module, *experts.modules())):
            report.kept.append(Left("fp8", name, type(module).__name__, "its experts are not patched as `moe`"))


def _warn_of_unusable_gpu(model: nn.Module) -> None:
    # A model that is still on the CPU may be moved later. Asking about the cards would start CUDA before a fork.
    places: dict[str, int | None] = {"the GPU": None}
    if not runtime.driver_is_too_old():
        places = {str(each.device): each.device.index for each in model.parameters() if each.is_cuda}
    for place, index in places.items():
        if reason := runtime.unusable_reason("cuda", index):
            warnings.warn(f"patch: nothing will be fused on {place}, as {reason}", RuntimeWarning, stacklevel=3)


def _require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}")
