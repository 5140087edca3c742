"""Finding each module's patch and installing it, for a call of `patch` or for a copy of a patched model."""

import warnings
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from fusedops import runtime
from fusedops.hf.attention.masks import MaskStage
from fusedops.hf.attention.patch import AttentionPatch
from fusedops.hf.attention.rope import RoPEPatch
from fusedops.hf.core import hub_kernels, patch_of
from fusedops.hf.core.model import ModelPatch, Stage, stage_of
from fusedops.hf.core.patch import FORWARD_REPLACED, Patch, ProbeCache, Recogniser
from fusedops.hf.core.probe import UnrecognisedError, neutral_state
from fusedops.hf.graphs.patch import GraphStage
from fusedops.hf.heavy_blocks import HeavyBlocks
from fusedops.hf.layer.patch import Joiner
from fusedops.hf.linear.fp8_speed import SlowBlocks
from fusedops.hf.linear.projection import ProjectionPatch, linear_layers
from fusedops.hf.loss.backbone_graph import BackboneGraphStage
from fusedops.hf.loss.patch import LossStage
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.moe.expert_list import ExpertListPatch
from fusedops.hf.moe.experts import ExpertsPatch
from fusedops.hf.moe.llama4 import Llama4Patch
from fusedops.hf.norm.patch import NormPatch
from fusedops.hf.report import Left, PatchError, Report, left_lines
from fusedops.hf.takeovers import StrictStage, Takeovers
from fusedops.hf.unpad.backbone import BackboneStage
from fusedops.hf.unpad.patch import UnpadStage

# Stages come from the innermost outwards.
KINDS: list[type[Recogniser]] = [MLPPatch, RoPEPatch, NormPatch, ExpertsPatch, Llama4Patch, ExpertListPatch]
KINDS += [AttentionPatch, MixerPatch]
KINDS += [MaskStage, BackboneStage, BackboneGraphStage, LossStage, GraphStage, UnpadStage]
# What these cannot take is reported, but `strict` allows it. A report has them only if they were asked for.
LENIENT = frozenset({"attention", "unpad", "delta_rule", "graphs"})


class Patcher:
    """Works by `options`, an `Options` of pickles.py. It is not kept after use, as its probes could go stale."""

    def __init__(self, options: Any, report: Report | None = None) -> None:
        """`report` is that of earlier models with the same options, to which it adds."""
        self.recipe, self.options = options.recipe, options
        kinds = [kind for kind in KINDS if kind.kind not in LENIENT - options.wanted]
        kinds += [] if self.recipe is None else [ProjectionPatch]
        strict = {kind.kind: options.strict and kind.kind not in LENIENT for kind in kinds}
        counters = {kind.kind: kind.counter_type(kind.kind, strict[kind.kind]) for kind in kinds}
        self.report = report or Report(counters, Takeovers(), HeavyBlocks(options.wanted), SlowBlocks())
        self.takeovers = cast(Takeovers, self.report._takeovers)
        self.caches = {kind: ProbeCache(self.report.calls[kind.kind]) for kind in KINDS if kind.kind in options.wanted}
        self.joiner = Joiner(self.report.joins, "rope" in options.wanted, self.recipe is not None)

    def patch_models(self, models: Mapping[str, nn.Module]) -> None:
        """The report puts each model's name before those of its blocks."""
        for model in models.values():
            _warn_of_unusable_gpu(model)
        found = {prefix: self.find_patches(prefix, model) for prefix, model in models.items()}
        refused = [block for block in self.report.left if block.kind not in LENIENT]
        if self.options.strict and refused:
            raise PatchError("patch: strict=True, but these blocks cannot be fused:\n" + "\n".join(left_lines(refused)))
        for prefix, model in models.items():
            earlier = {module: old.fp8 for module in model.modules() if (old := patch_of(module)) is not None}
            remove_patches(model)
            kinds = {block.owner(): self.install(block, earlier.get(block.owner())) for block in found[prefix]}
            modules = dict(model.named_modules(prefix=prefix))
            for name, module in modules.items():
                self.join(module)
                self.probe_unpadding(name, module)
                cast(SlowBlocks, self.report._slow_blocks).watch(name, module)
            # A block of several kinds is listed under one that `strict` minds.
            listed = {module: min(counted - LENIENT or counted) for module, counted in kinds.items() if counted}
            self.takeovers.watch(modules, listed)
            hub_kernels.keep_patches(model)
            cast(HeavyBlocks, self.report._heavy_blocks).watch(prefix, model)

    def recognise(self, name: str, module: nn.Module) -> Patch | None:
        if type(module).__module__.startswith("fusedops."):  # fused already
            return None
        stages, rope = [], None
        for kind, cache in self.caches.items():
            if rope is not None and kind is not AttentionPatch:
                continue
            try:
                block = kind.recognise(module, cache)
                if isinstance(block, Stage):
                    stages.append(block)
                elif isinstance(block, Patch):
                    if not block.has_stock_forward():
                        raise UnrecognisedError(FORWARD_REPLACED)
                    if isinstance(block, AttentionPatch) and rope is not None:
                        return block.with_rotations(rope, cache)
                    for refusal in block.functions.refusals if isinstance(block, MixerPatch) else ():
                        self.report.left.append(Left(kind.kind, name, type(module).__name__, refusal))
                    if not isinstance(block, RoPEPatch):
                        return block
                    rope = block
            except UnrecognisedError as reason:
                # Some MoE blocks are named as MLPs are.
                if kind.resembles(module) and (kind.kind == "moe" or "experts" not in module._modules):
                    self.report.left.append(Left(kind.kind, name, type(module).__name__, str(reason)))
        if self.options.strict and rope is None and hasattr(type(module), "config_class"):
            stages.append(StrictStage(self.takeovers, LENIENT))
        return ModelPatch(module, stages) if stages else rope

    def projection(self, name: str, module: nn.Module) -> Patch | None:
        try:
            return ProjectionPatch(module, self.report.calls["fp8"])
        except UnrecognisedError as reason:
            self.report.left.append(Left("fp8", name, type(module).__name__, str(reason)))
            return None

    def find_patches(self, prefix: str, model: nn.Module) -> list[Patch]:
        """The patches for `model`, not yet installed."""
        with neutral_state():
            found = [self.recognise(name, module) for name, module in model.named_modules(prefix=prefix)]
        if self.recipe is None:
            return [block for block in found if block is not None]
        for name, module, kept in linear_layers(model, set(), prefix):
            if kept is None:
                found.append(self.projection(name, module))
            else:
                self.report.kept.append(Left("fp8", name, type(module).__name__, kept))
        blocks = [block for block in found if block is not None]
        in_fp8 = {block.owner() for block in blocks if block.fp8_weights}
        for name, module in model.named_modules(prefix=prefix):
            experts = module._modules.get("experts")
            if experts is not None and in_fp8.isdisjoint((module, *experts.modules())):
                reason = "its experts are not patched as `moe`"
                self.report.kept.append(Left("fp8", name, type(module).__name__, reason))
        return blocks

    def install(self, block: Patch, earlier: Any = None) -> set[str]:
        """Returns the kinds as which it counts. `earlier` is the FP8 state of the patch that it replaces."""
        counted = {s.kind for s in block.stages if s.counted} if isinstance(block, ModelPatch) else {block.kind}
        if isinstance(block, AttentionPatch) and block.rebuilt.rotations:
            counted.add("rope")
        if self.recipe is not None and block.fp8_weights:
            from fusedops.hf.linear.fp8 import Fp8State

            block.fp8 = Fp8State(self.recipe, self.report.calls["fp8"], block, earlier)
            counted.add("fp8")
        for kind in counted:
            self.report.counts[kind] += 1
        block.options = self.options
        block.install()
        return counted

    def probe_unpadding(self, name: str, module: nn.Module) -> None:
        """A call would do it, but FSDP1 may have flattened the weights by then. The children must be patched."""
        if (stage := stage_of(module, UnpadStage)) is not None and (reason := stage.obstacle(module)):
            self.report.left.append(Left("unpad", name, type(module).__name__, reason))

    def join(self, module: nn.Module) -> None:
        """Fuses neighbouring blocks in the forward of `module`, whose children must be patched already."""
        if (layer := self.joiner.join(module)) is not None:
            layer.options = self.options
            layer.install()


def remove_patches(model: nn.Module) -> None:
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
            warnings.warn(f"patch: nothing will be fused on {place}, as {reason}", RuntimeWarning, stacklevel=4)
