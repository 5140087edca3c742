"""Joining neighbouring blocks within one forward, once the blocks themselves are patched."""

from contextlib import suppress

from torch import nn

from fusedops.hf.core import Patch, ProbeCache, UnrecognisedError, patch_of
from fusedops.hf.layer import narrowing
from fusedops.hf.layer.joins import Joins
from fusedops.hf.linear import lora
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.moe.experts import ExpertsPatch
from fusedops.hf.moe.llama4 import Llama4Patch
from fusedops.hf.norm.patch import NormPatch
from fusedops.hf.report import CallCounter, JoinCounter
from fusedops.hf.rewrite.peephole import LEAST_PROJECTIONS, Children
from fusedops.hf.rewrite.rebuild import RebuiltForward, RebuiltPatch


class Joiner:
    """Rewrites each forward that has something to join. Norms take part if patched, projections if `attention`."""

    def __init__(self, counter: JoinCounter, attention: bool, in_fp8: bool) -> None:
        self.helpers, self.attention = Joins(counter, in_fp8), attention
        self.cache = ProbeCache(CallCounter(RebuiltPatch.kind, strict=False))

    def join(self, module: nn.Module) -> Patch | None:
        """A patch to install, for a module that has none yet."""
        owner, block, counter = type(module), patch_of(module), self.helpers.counter
        if isinstance(block, MLPPatch | Llama4Patch):
            block.joins = counter
        if isinstance(block, MLPPatch | RebuiltPatch):
            with suppress(UnrecognisedError):
                block.input_readers = self.cache.once(owner, lambda: narrowing.input_readers(owner))
        if not (block is None or isinstance(block, RebuiltPatch)):
            return None
        rotations, registries = ({}, {}) if block is None else (block.rebuilt.rotations, block.rebuilt.registries)
        children = _children(module, self.attention, bool(rotations))
        if (
            not (children.norms or children.may_adapt or children.experts)
            or _is_model(module)
            or lora.is_wrapper(module)
        ):
            return None
        try:
            # One forward for all the layers that are alike, so that torch.compile can share one graph between them.
            key = owner if block is None else block.rebuilt, children
            edit = None if block is None else block.rebuilt.edit
            rebuilt = self.cache.once(
                key, lambda: RebuiltForward(owner, rotations, registries, children, self.helpers, edit)
            )
            layer = RebuiltPatch(module, self.cache.counter, rebuilt) if block is None and rebuilt.sites else None
        except UnrecognisedError:
            return None
        if layer is not None and not layer.has_stock_forward():
            return None
        if block is not None:
            block.rebuilt = rebuilt
        counter.sites += rebuilt.sites
        del counter.sites[lora.KIND]  # Every projection is such a site, with an adapter or not.
        return layer


def _children(module: nn.Module, attention: bool, rotates: bool) -> Children:
    norms, projections, experts = set(), set(), set()
    for name, child in module._modules.items():
        if child is None:
            continue
        patch = patch_of(child)
        if isinstance(patch, NormPatch) and patch.is_rms_norm and type(child).__call__ is nn.Module.__call__:
            norms.add(name)
        elif isinstance(base := lora.base_of(child), nn.Linear):
            projections.add(name)
        elif isinstance(patch_of(base), ExpertsPatch):
            experts.add(name)
    share_input = attention and len(projections) >= LEAST_PROJECTIONS
    return Children(frozenset(norms), frozenset(projections), share_input, share_input or rotates, frozenset(experts))


def _is_model(module: nn.Module) -> bool:
    """A whole model or stack of layers is not rewritten: trainers and `generate` read its forward's signature."""
    holds_layers = any(isinstance(child, nn.ModuleList) for child in module.children())
    return holds_layers or hasattr(type(module), "config_class") or type(module).__module__.startswith("fusedops.")
