"""Swap fused kernels into a model, block by block, wherever a block is seen to compute what a kernel computes."""

from torch import nn

# Loaded now, or a broken install would first fail inside a trial and pass for a block that is not recognised.
import fusedops.autograd  # noqa: F401

from .base import Patch, Survey, patch_of
from .expert_list import ExpertListPatch
from .experts import ExpertsPatch
from .llama4 import Llama4Patch
from .mlp import MLPPatch
from .norm import NormPatch
from .probe import UnrecognisedError, neutral_state
from .report import Left, PatchError, Report, Tally
from .rope import RoPEPatch

__all__ = ["PatchError", "Report", "patch", "unpatch"]

KINDS: list[type[Patch]] = [
    MLPPatch,
    RoPEPatch,
    NormPatch,
    ExpertsPatch,
    Llama4Patch,
    ExpertListPatch,
]


def patch(
    model: nn.Module, mlp: bool = True, rope: bool = True, norm: bool = True, moe: bool = True, *, strict: bool = False
) -> Report:
    """Make the gated MLPs, rotary embeddings, norms and experts of `model`, or of one block, run on fused kernels.

    Only these instances change: no class, global or parameter does. A block that is not recognised stays as it is,
    and a call that the kernels cannot serve runs the block's own code; the report lists both. With `strict`, either
    raises PatchError instead. Patching again replaces the earlier patch.
    """
    _require_module("patch", model)
    wanted = {"mlp": mlp, "rope": rope, "norm": norm, "moe": moe}
    report = Report({kind.kind: Tally(kind.kind, strict) for kind in KINDS})
    surveys = {kind: Survey(report.calls[kind.kind]) for kind in KINDS if wanted[kind.kind]}

    with neutral_state():
        found = [_recognise(name, module, surveys, report) for name, module in model.named_modules()]
    if strict and report.left:
        raise PatchError("patch: strict=True, but these blocks cannot be fused:\n" + "\n".join(report.left_lines()))

    unpatch(model)
    for block in found:
        if block is not None:
            block.install()
            report.counts[block.kind] += 1
    return report


def unpatch(model: nn.Module) -> None:
    """Give every patched block of `model` its own forward back. Blocks that are not patched are skipped."""
    _require_module("unpatch", model)
    for module in model.modules():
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


def _require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, not {type(model).__name__}")
