"""Joining neighbouring blocks within one forward, once the blocks themselves are patched."""

from typing import Any

from torch import nn

from . import lora
from .base import Survey, patch_of
from .join_tally import JoinTally
from .joins import Joins
from .mlp import MLPPatch
from .norm import NormPatch
from .peephole import LEAST_PROJECTIONS, Children
from .probe import UnrecognisedError, failures_as_unrecognised
from .rebuild import Plan, RebuiltForward, RebuiltPatch
from .report import Tally
from .rope import RoPEPatch, RotatingForward


class LayerPatch(RebuiltPatch):
    """A module that is no block itself. It is not in the report's counts, and falling back is no error."""

    kind = "layer"

    def __init__(self, module: nn.Module, tally: Tally, rebuilt: "LayerForward") -> None:
        super().__init__(module, tally)
        self.rebuilt = rebuilt
        self.require_stock_forward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["rebuilt"] is None:
            self.examined = None


class LayerForward(RebuiltForward):
    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.owner, self.plan)


def _restore(owner: type[nn.Module], plan: Plan) -> LayerForward | None:
    """None, for a copy that runs the class's forward, if that is no longer one that can be rebuilt."""
    try:
        with failures_as_unrecognised():
            return LayerForward(owner, {}, plan)
    except UnrecognisedError:
        return None


def join_layers(model: nn.Module, tally: JoinTally, attention: bool) -> None:
    """Rewrites each forward that has something to join. Norms take part if patched, projections if `attention`."""
    helpers = Joins(tally)
    survey = Survey(Tally(LayerPatch.kind, strict=False))
    for module in model.modules():
        if isinstance(block := patch_of(module), MLPPatch):
            block.joins = tally
        children = _children(module, attention)
        if (children.norms or children.share_input or children.may_adapt) and not _is_model(module):
            try:
                tally.sites += _join(module, Plan(children, helpers), survey).sites
            except UnrecognisedError:
                continue
    del tally.sites[lora.KIND]  # Every projection is one, with an adapter or not.


def _join(module: nn.Module, plan: Plan, survey: Survey) -> RebuiltForward:
    # One for all the layers that are alike, so that torch.compile can share one graph between them.
    owner, block = type(module), patch_of(module)
    if isinstance(block, RoPEPatch):
        known = block.rebuilt
        block.rebuilt = survey.once((known, plan), lambda: RotatingForward(owner, known.tally, plan, known.rotations))
        return block.rebuilt
    if block is not None:
        raise UnrecognisedError("it is patched as a block")
    rebuilt = survey.once((owner, plan), lambda: LayerForward(owner, {}, plan))
    if rebuilt.sites:
        LayerPatch(module, survey.tally, rebuilt).install()
    return rebuilt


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
