"""Joining neighbouring blocks within one forward, once the blocks themselves are patched."""

from contextlib import suppress

from torch import nn

from fusedops.hf.attention.rope import RoPEPatch, RotatingForward
from fusedops.hf.core.patch import Patch, ProbeCache, patch_of
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.layer.joins import Joins
from fusedops.hf.linear import lora
from fusedops.hf.mlp.patch import MLPPatch
from fusedops.hf.norm.patch import NormPatch
from fusedops.hf.report import CallCounter, JoinCounter
from fusedops.hf.rewrite.peephole import LEAST_PROJECTIONS, Children
from fusedops.hf.rewrite.rebuild import Plan, RebuiltForward, RebuiltPatch


class LayerPatch(RebuiltPatch):
    """A module that is no block itself. It is not in the report's counts, and falling back is no error."""

    kind = "layer"


class Joiner:
    """Rewrites each forward that has something to join. Norms take part if patched, projections if `attention`."""

    def __init__(self, counter: JoinCounter, attention: bool) -> None:
        self.helpers, self.attention = Joins(counter), attention
        self.cache = ProbeCache(CallCounter(LayerPatch.kind, strict=False))

    def join(self, module: nn.Module) -> Patch | None:
        """A patch to install, for a module that has none yet."""
        owner, block, counter = type(module), patch_of(module), self.helpers.counter
        if isinstance(block, MLPPatch):
            block.joins = counter
        plan = Plan(children := _children(module, self.attention), self.helpers)
        if not (children.norms or children.share_input or children.may_adapt) or _is_model(module):
            return None
        # One forward for all the layers that are alike, so that torch.compile can share one graph between them.
        new = None
        with suppress(UnrecognisedError):
            if isinstance(block, RoPEPatch):
                known = block.rebuilt
                block.rebuilt = self.cache.once(
                    (known, plan), lambda: RotatingForward(owner, known.counter, plan, known.rotations)
                )
                counter.sites += block.rebuilt.sites
            elif (
                block is None
                and (rebuilt := self.cache.once((owner, plan), lambda: RebuiltForward(owner, {}, plan))).sites
            ):
                layer = LayerPatch(module, self.cache.counter, rebuilt)
                layer.require_stock_forward()
                counter.sites += rebuilt.sites
                new = layer
        del counter.sites[lora.KIND]  # Every projection is one, with an adapter or not.
        return new


def _children(module: nn.Module, attention: bool) -> Children:
    norms, projections = set(), set()
    for name, child in module._modules.items():
        if child is None:
            continue
        patch = patch_of(child)
        if isinstance(patch, NormPatch) and patch.is_rms_norm and type(child).__call__ is nn.Module.__call__:
            norms.add(name)
        elif isinstance(child._modules.get("base_layer", child), nn.Linear):
            projections.add(name)
    share_input = attention and len(projections) >= LEAST_PROJECTIONS
    may_adapt = share_input or isinstance(patch_of(module), RoPEPatch)
    return Children(frozenset(norms), frozenset(projections), share_input, may_adapt)


def _is_model(module: nn.Module) -> bool:
    """Its forward is above the layers' boundaries, and trainers and `generate` read its signature."""
    holds_layers = any(isinstance(child, nn.ModuleList) for child in module.children())
    return holds_layers or hasattr(type(module), "config_class") or type(module).__module__.startswith("fusedops.")
