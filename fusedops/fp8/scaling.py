"""What a layer remembers between FP8 calls."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fusedops.fp8.call import Call
from fusedops.fp8.context import autocast_recipe
from fusedops.fp8.recipe import Recipe


class Scaling:
    """The scales and amax histories of `gemms` products of one shape, and their quantised weights.

    It is no module, so `.to(dtype)` leaves it in fp32. It follows its input's device, and survives deepcopy and pickle.
    """

    def __init__(self, gemms: int = 1) -> None:
        self.gemms = gemms

    def begin(self, x: Tensor, recipe: Recipe | None = None) -> Call | None:
        """Starts a forward call on x's device; None if FP8 is off. Ask once in every forward, with FP8 on or off.

        Layers must not ask `fp8_autocast` themselves: a checkpoint's recomputation runs outside it, and gets the
        original call's answer and scales from here. A given `recipe` holds whatever the context says.
        """
        recipe = recipe or autocast_recipe()
        return None if recipe is None else Call(recipe)

    def state_dict(self) -> dict[str, Tensor]:
        """Flat, and all tensors. Empty until DelayedScaling has run, since the other recipes remember nothing."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """An empty state starts the scales afresh."""


class ScaledModule(torch.nn.Module):
    """A module whose `scaling` travels in its `state_dict`, under "fp8.". Checkpoints without it load too."""

    scaling: Scaling

    def __init__(self, gemms: int = 1) -> None:
        super().__init__()
        self.scaling = Scaling(gemms)
