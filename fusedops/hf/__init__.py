"""Swap fused kernels into a model, block by block, wherever a block is seen to compute what a kernel computes.

patcher.py offers each module to every kind of patch. Each kind has a folder, and builds on core/.
"""

from typing import TYPE_CHECKING, Any

from torch import nn

# Loaded now, or a broken install would first fail inside a probe and pass for a block that is not recognised.
import fusedops.nn  # noqa: F401
from fusedops.hf import old_pickles
from fusedops.hf.patcher import Patcher, remove_patches
from fusedops.hf.pickles import Options
from fusedops.hf.report import PatchError, Report
from fusedops.hf.trainers import patch as trainers

if TYPE_CHECKING:
    from fusedops.fp8 import Recipe

__all__ = ["PatchError", "Report", "patch", "unpatch"]

old_pickles.register()


def patch(
    model: Any,
    mlp: bool = True,
    rope: bool = True,
    norm: bool = True,
    moe: bool = True,
    loss: bool = True,
    *,
    attention: bool = True,
    unpad: bool = True,
    delta_rule: bool = True,
    graphs: bool = False,
    optimizer: bool = False,
    fp8: "Recipe | None" = None,
    strict: bool = False,
) -> Report:
    """Make the attention, gated MLPs, rotary embeddings, norms, experts and loss of a model run on fused kernels.

    `model` is a torch.nn.Module, or a trainer of transformers' or TRL's. A trainer's policy, reference and teacher are
    patched alike, its label smoothing is fused, its checkpoints get FP8's scales, and it logs the report once.

    Only these instances change: no class, global or parameter does. A block that is not recognised stays as it is,
    and a call that the kernels cannot serve runs the block's own code; the report lists both. With `strict`, either
    raises PatchError instead. Patching again replaces the earlier patch.

    With `loss`, a call with labels computes `outputs.logits` only if and when they are read.

    With `attention`, padded, packed or windowed batches build no dense mask. With `unpad` as well, a training call
    with labels drops the padding that no loss sees, whose logits are then zeros. `strict` allows whatever these two
    leave to the model.

    With `delta_rule`, calls without a cache fuse the gated delta rule and the short convolution of hybrid models.
    `strict` allows whatever it leaves, too.

    With `graphs`, which needs `attention` and `unpad`, a training call of up to 8192 tokens replays its layers from
    CUDA graphs.

    With `optimizer`, a trainer builds `fusedops.optim.AdamW` in place of the AdamW that its `optim` names, with
    8-bit state for an 8-bit one.

    With a recipe as `fp8`, the attention and MLP projections and the experts multiply in FP8. Patching again with
    an equal recipe keeps their scales.
    """
    kinds = {"mlp": mlp, "rope": rope, "norm": norm, "moe": moe, "loss": loss, "attention": attention, "unpad": unpad}
    _require_model("patch", model)
    options = Options.of(kinds | {"delta_rule": delta_rule, "graphs": graphs}, fp8, strict)
    if trainers.is_trainer(model):
        return trainers.TrainerPatch(options, None, logs_report=True, selects_optimizer=optimizer).install(model)
    if optimizer:
        raise TypeError("patch: optimizer=True needs a Trainer. In a loop of your own, use fusedops.optim.AdamW")
    patcher = Patcher(options)
    patcher.patch_models({"": model})
    return patcher.report


def unpatch(model: Any) -> None:
    """Give every patched block of a model, or of a trainer's models, its own forward back."""
    _require_model("unpatch", model)
    if trainers.is_trainer(model):
        trainers.unpatch(model)
    else:
        remove_patches(model)


def _require_model(caller: str, model: object) -> None:
    if not (isinstance(model, nn.Module) or trainers.is_trainer(model)):
        raise TypeError(
            f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}. It may also be a Trainer"
        )
