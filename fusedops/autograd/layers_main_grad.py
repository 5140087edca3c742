"""Weight gradients that go to each weight's fp32 `main_grad`, with Megatron's conventions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


def _main_grad(weight: Tensor, index: int) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ValueError(
            f"linear: fuse_wgrad_accumulation is on, but weight {index} has no main_grad; attach one, as in "
            "`weight.main_grad = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)`"
        )
    if main_grad.dtype is not torch.float32:
        raise TypeError(f"linear: weight {index}'s main_grad has dtype {main_grad.dtype} but must be torch.float32")
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"linear: weight {index}'s main_grad is {list(main_grad.shape)} on {main_grad.device} "
            f"but must be {list(weight.shape)} on {weight.device}"
        )
    return main_grad


class MainGrads:
    """Made before a Function is called, and kept on its context. Saved tensors would lose the weights' attributes."""

    def __init__(self, weights: Sequence[Any], is_first_microbatch: bool | None) -> None:
        self.weights, self.accumulate = weights, not is_first_microbatch
        if not torch.is_grad_enabled():
            return
        owners: dict[int, int] = {}
        for index, weight in enumerate(weights):
            if weight.requires_grad:
                main_grad = _main_grad(weight, index)
                if not is_dynamo_compiling():
                    if (owner := owners.setdefault(id(main_grad), index)) != index:
                        raise ValueError(
                            f"linear: weights {owner} and {index} have the same main_grad, but one launch writes "
                            "both gradients; tie a layer's weights only with fuse_wgrad_accumulation off"
                        )
                elif hasattr(weight, "grad_added_to_main_grad"):
                    weight.grad_added_to_main_grad = True  # A compiled backward can set no attribute.

    def targets(self, needed: Sequence[bool]) -> list[Tensor]:
        """Where the product goes, if any weight is `needed`. One launch serves all, so a frozen one gets scratch."""
        found = {index: _main_grad(weight, index) for index, weight in enumerate(self.weights) if needed[index]}
        like = next(iter(found.values()))
        return [found[index] if needed[index] else torch.empty_like(like) for index in range(len(self.weights))]

    def take(self, targets: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """For compiled code: Inductor misplaces a kernel's output that is a view into a larger input, as these are."""
        for target, gradient in zip(targets, gradients, strict=True):
            target.copy_(target + gradient if self.accumulate else gradient)

    def stand_ins(self, needed: Sequence[bool]) -> list[Tensor | None]:
        """What backward returns for the weights: None, or for Megatron's, a tensor that makes its hook run."""
        return [
            _stand_in(weight) if wanted and hasattr(weight, "grad_added_to_main_grad") else None
            for weight, wanted in zip(self.weights, needed, strict=True)
        ]


def _stand_in(weight: Any) -> Tensor:
    if not is_dynamo_compiling():
        weight.grad_added_to_main_grad = True
        if not getattr(weight, "zero_out_wgrad", False):
            return weight.main_grad.new_empty(weight.shape, dtype=weight.dtype)
    return weight.main_grad.new_zeros(weight.shape, dtype=weight.dtype)
