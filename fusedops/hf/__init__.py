"""Swap fused kernels into a model, block by block, wherever a block is seen to compute what a kernel computes.

patcher.py offers each module to every kind of patch. Each kind has a folder, and builds on core/.
"""

import warnings
from typing import TYPE_CHECKING

from torch import nn

# Loaded now, or a broken install would first fail inside a probe and pass for a block that is not recognised.
import fusedops.nn  # noqa: F401
from fusedops import runtime
from fusedops.hf import old_pickles
from fusedops.hf.core import hub_kernels, patch_of
from fusedops.hf.patcher import LENIENT, Patcher
from fusedops.hf.pickles import Options
from fusedops.hf.report import PatchError, Report

if TYPE_CHECKING:
    from fusedops.fp8 import Recipe

__all__ = ["PatchError", "Report", "patch", "unpatch"]

old_pickles.register()


def patch(
    model: nn.Module,
    mlp: bool = True,
    rope: bool = True,
    norm: bool = True,
    moe: bool = True,
    loss: bool = True,
    *,
    attention: bool = True,
    unpad: bool = True,
    fp8: "Recipe | None" = None,
    strict: bool = False,
) -> Report:
    """Make the attention, gated MLPs, rotary embeddings, norms, experts and loss of a model run on fused kernels.

    Only these instances change: no class, global or parameter does. A block that is not recognised stays as it is,
    and a call that the kernels cannot serve runs the block's own code; the report lists both. With `strict`, either
    raises PatchError instead. Patching again replaces the earlier patch.

    With `loss`, a call with labels computes `outputs.logits` only if and when they are read.

    With `attention`, padded, packed or windowed batches build no dense mask. With `unpad` as well, a training call
    with labels drops the padding that no loss sees, whose logits are then zeros. `strict` allows whatever these two
    leave to the model.

    With a recipe as `fp8`, the attention and MLP projections and the experts multiply in FP8. Patching again with
    an equal recipe keeps their scales.
    """
    _require_module("patch", model)
    if fp8 is not None:
        from fusedops import fp8 as package

        package.recipe.recipe_or_default("patch: fp8", fp8)
    _warn_of_unusable_gpu(model)
    wanted = {"mlp": mlp, "rope": rope, "norm": norm, "moe": moe, "loss": loss, "attention": attention}
    wanted["unpad"] = unpad and attention
    patcher = Patcher(Options(frozenset(kind for kind in wanted if wanted[kind]), fp8, bool(strict)))
    blocks, report = patcher.find_patches(model), patcher.report
    if strict and (lines := report.left_lines(LENIENT)):
        raise PatchError("patch: strict=True, but these blocks cannot be fused:\n" + "\n".join(lines))

    earlier = {module: old.fp8 for module in model.modules() if (old := patch_of(module)) is not None}
    unpatch(model)
    for block in blocks:
        patcher.install(block, earlier.get(block.owner()))
    for name, module in model.named_modules():
        patcher.join(module)
        patcher.probe_unpadding(name, module)
    hub_kernels.keep_patches(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Give every patched block of `model` its own forward back. Blocks that are not patched are skipped."""
    _require_module("unpatch", model)
    for module in model.modules():
        hub_kernels.release(module)
        if (block := patch_of(module)) is not None:
            block.remove()


def _warn_of_unusable_gpu(model: nn.Module) -> None:
    # A model that is still on the CPU may be moved later. Asking about the GPUs would start CUDA before a fork.
    places: dict[str, int | None] = {"the GPU": None}
    if not runtime.driver_is_too_old():
        places = {str(each.device): each.device.index for each in model.parameters() if each.is_cuda}
    for place, index in places.items():
        if reason := runtime.unusable_reason("cuda", index):
            warnings.warn(f"patch: nothing will be fused on {place}, as {reason}", RuntimeWarning, stacklevel=3)


def _require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}")
