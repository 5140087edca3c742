"""What a block that runs in FP8 keeps: its recipe, its scales and the count of its calls. Only this file loads FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.fp8 import fp8_linear, model_state
from fusedops.fp8.experts import fp8_experts
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.scaling import Scaling
from fusedops.hf.core import Patch
from fusedops.hf.report import CallCounter


@torch.compiler.disable(reason="with FP8 experts on several ranks, call the model once before compiling it")
def _recount(scaling: Scaling, experts: int) -> None:
    """Only a call shows how many of the experts are on this rank."""
    if not scaling.state_dict():
        scaling.gemms = experts


class Fp8State:
    attribute = model_state.ATTRIBUTE

    def __init__(self, recipe: Recipe, counter: CallCounter, patch: Patch, earlier: "Fp8State | None") -> None:
        """Takes over the scales of `earlier`, the state of the patch that this one replaces, if its recipe is equal."""
        self.recipe, self.counter, self.gemm_counts = recipe, counter, patch.gemm_counts
        kept = earlier.scalings if earlier is not None and earlier.recipe == recipe else {}
        gemms = self.gemm_counts(patch.owner())[0]
        self.scalings: dict[str, Scaling] = {name: kept.get(name) or Scaling(gemms) for name in patch.fp8_weights}

    def linear(self, x: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> Tensor:
        call = self.scalings["weight"].begin(x, self.recipe)
        assert call is not None
        self.counter.count_fused()
        return fp8_linear(x, [weight], biases, None, call)

    def experts(
        self, x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, scores: Tensor, **options: Any
    ) -> Tensor:
        first, second = self.scalings.values()
        count = down.shape[0]
        for scaling in (first, second):
            if scaling.gemms != count:
                _recount(scaling, count)
        self.counter.count_fused()
        return fp8_experts(x, gate_up, down, index, scores, (first, second), self.recipe, **options)
