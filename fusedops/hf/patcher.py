"""Finding each module's patch and installing it, for a call of `patch` or for a copy of a patched model."""

from typing import Any

from torch import nn

from fusedops.fp8.recipe import Recipe
from fusedops.hf.attention.rope import RoPEPatch
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError, neutral_state
from fusedops.hf.layer.patch import Joiner
from fusedops.hf.linear.fp8 import Fp8State
from fusedops.hf.linear.projection import ProjectionPatch, linear_layers
from fusedops.hf.loss.patch import LossPatch
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.moe.expert_list import ExpertListPatch
from fusedops.hf.moe.experts import ExpertsPatch
from fusedops.hf.moe.llama4 import Llama4Patch
from fusedops.hf.norm.patch import NormPatch
from fusedops.hf.report import Left, Report

KINDS: list[type[Patch]] = [MLPPatch, RoPEPatch, NormPatch, ExpertsPatch, Llama4Patch, ExpertListPatch, LossPatch]


class Patcher:
    """`wanted` holds the names of the kinds to patch. It is not kept after use, since its findings could go stale."""

    def __init__(self, wanted: frozenset[str], recipe: Recipe | None, strict: bool, options: Any) -> None:
        self.recipe, self.options = recipe, options
        kinds: list[type[Patch]] = KINDS if recipe is None else [*KINDS, ProjectionPatch]
        self.report = Report({kind.kind: kind.counter_type(kind.kind, strict) for kind in kinds})
        self.caches = {kind: ProbeCache(self.report.calls[kind.kind]) for kind in KINDS if kind.kind in wanted}
        self.joiner = Joiner(self.report.joins, attention="rope" in wanted)

    def recognise(self, name: str, module: nn.Module) -> Patch | None:
        if type(module).__module__.startswith("fusedops."):  # fused already
            return None
        for kind, cache in self.caches.items():
            try:
                with neutral_state():
                    block = kind.recognise(module, cache)
                if block is not None:
                    block.require_stock_forward()
                    return block
            except UnrecognisedError as reason:
                # Some MoE blocks are named as MLPs are.
                if kind.resembles(module) and (kind.kind == "moe" or "experts" not in module._modules):
                    self.report.left.append(Left(kind.kind, name, type(module).__name__, str(reason)))
        return None

    def projection(self, name: str, module: nn.Module) -> Patch | None:
        try:
            return ProjectionPatch(module, self.report.calls["fp8"])
        except UnrecognisedError as reason:
            self.report.left.append(Left("fp8", name, type(module).__name__, str(reason)))
            return None

    def find_patches(self, model: nn.Module) -> list[Patch]:
        """The patches for `model`, not yet installed."""
        found = [self.recognise(name, module) for name, module in model.named_modules()]
        if self.recipe is None:
            return [block for block in found if block is not None]
        for name, module, kept in linear_layers(model):
            if kept is None:
                found.append(self.projection(name, module))
            else:
                self.report.kept.append(Left("fp8", name, type(module).__name__, kept))
        blocks = [block for block in found if block is not None]
        in_fp8 = {block.owner() for block in blocks if block.fp8_weights}
        for name, module in model.named_modules():
            experts = module._modules.get("experts")
            if experts is not None and in_fp8.isdisjoint((module, *experts.modules())):
                reason = "its experts are not patched as `moe`"
                self.report.kept.append(Left("fp8", name, type(module).__name__, reason))
        return blocks

    def install(self, block: Patch, earlier: Fp8State | None = None) -> None:
        counted = {block.kind} if block.counted else set()
        if self.recipe is not None and block.fp8_weights:
            block.fp8 = Fp8State(
                self.recipe, self.report.calls["fp8"], block.fp8_weights, block.gemm_counts()[0], earlier
            )
            counted.add("fp8")
        for kind in counted:
            self.report.counts[kind] += 1
        block.options = self.options
        block.install()

    def join(self, module: nn.Module) -> None:
        """After its children are patched."""
        if (layer := self.joiner.join(module)) is not None:
            layer.options = self.options
            layer.install()
