"""What a block that runs in FP8 keeps: its recipe, its scales and the tally of its calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.fp8.experts import fp8_experts
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.scaling import EAGER_ONLY, Scaling

from .report import Tally


class Fp8State:
    def __init__(self, recipe: Recipe, tally: Tally, weights: Sequence[str]) -> None:
        self.recipe, self.tally = recipe, tally
        self.scalings = {weight: Scaling() for weight in weights}

    @torch.compiler.disable(reason=EAGER_ONLY)
    def experts(
        self, x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, scores: Tensor, **options: Any
    ) -> Tensor:
        first, second = self.scalings.values()
        count = down.shape[0]
        for scaling in (first, second):
            # Only a call shows how many of the experts are on this rank.
            if scaling.gemms != count and not scaling.state_dict():
                scaling.gemms = count
        self.tally.count_fused()
        return fp8_experts(x, gate_up, down, index, scores, (first, second), self.recipe, **options)
