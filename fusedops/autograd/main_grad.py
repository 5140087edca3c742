"""Weight gradients that go to each weight's `main_grad`, by Transformer Engine's and Megatron's conventions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _torch

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _is_lazy(weight: Tensor) -> bool:
    """Whether `get_main_grad()` gives the buffer. Megatron's FSDP allocates it then, so only backward may ask."""
    return hasattr(weight, "get_main_grad") and (
        hasattr(weight, "__fsdp_param__") or getattr(weight, "main_grad", None) is None
    )


def _overwrites(weight: Tensor) -> bool:
    return bool(getattr(weight, "overwrite_main_grad", False))


def _main_grad(weight: Any, index: int, owners: dict[int, int]) -> Tensor:
    if _is_lazy(weight):
        if is_dynamo_compiling():
            _torch.graph_break(msg="get_main_grad() must be called when backward runs")
        main_grad = weight.get_main_grad()
        if hasattr(weight, "__fsdp_param__"):
            weight.main_grad = main_grad
    else:
        main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ValueError(
            f"linear: fuse_wgrad_accumulation is on, but weight {index} has no main_grad; attach one, as in "
            "`weight.main_grad = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)`"
        )
    if main_grad.dtype not in _DTYPES:
        raise TypeError(
            f"linear: weight {index}'s main_grad has dtype {main_grad.dtype} but must be float32, bfloat16 or float16"
        )
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"linear: weight {index}'s main_grad is {list(main_grad.shape)} on {main_grad.device} "
            f"but must be {list(weight.shape)} on {weight.device}"
        )
    if not is_dynamo_compiling() and (owner := owners.setdefault(id(main_grad), index)) != index:
        raise ValueError(
            f"linear: weights {owner} and {index} have the same main_grad, but one launch writes "
            "both gradients; tie a layer's weights only with fuse_wgrad_accumulation off"
        )
    return main_grad


class MainGrads:
    """Made before a Function is called, and kept on its context. Saved tensors would lose the weights' attributes."""

    def __init__(self, weights: Sequence[Any], is_first_microbatch: bool | None) -> None:
        self.weights, self.is_lazy = weights, any(_is_lazy(weight) for weight in weights)
        self._overwrites = [is_first_microbatch or _overwrites(weight) for weight in weights]
        if not torch.is_grad_enabled():
            return
        owners: dict[int, int] = {}
        for index, weight in enumerate(weights):
            if weight.requires_grad and not _is_lazy(weight):
                _main_grad(weight, index, owners)
                if is_dynamo_compiling() and hasattr(weight, "grad_added_to_main_grad"):
                    weight.grad_added_to_main_grad = True  # A compiled backward can set no attribute.

    def fill(
        self,
        needed: Sequence[bool],
        into: Callable[[list[Tensor], bool], object],
        apart: Callable[[], Sequence[Tensor]],
    ) -> list[Tensor | None]:
        """Takes the `needed` gradients, from `into(fp32 targets, accumulate)` or else from `apart()`, in fp32.

        Returns what backward does for the weights: None, or for Megatron's, a tensor that makes its hook run.
        """
        owners: dict[int, int] = {}
        weights = self.weights
        targets = {index: _main_grad(weight, index, owners) for index, weight in enumerate(weights) if needed[index]}
        adds = [not (self._overwrites[index] or _overwrites(weights[index])) for index in targets]
        # Inductor misplaces a kernel's output that is a view into a larger input, as these are.
        if is_dynamo_compiling() or any(adds) != all(adds) or any(each.itemsize != 4 for each in targets.values()):
            gradients = apart()
            for (index, target), add in zip(targets.items(), adds, strict=True):
                target.copy_(target + gradients[index] if add else gradients[index])
        else:
            like = next(iter(targets.values()))  # One launch serves all, so a frozen weight gets scratch.
            into([targets[index] if wanted else torch.empty_like(like) for index, wanted in enumerate(needed)], adds[0])
        return [
            _stand_in(weight, targets[index]) if needed[index] and hasattr(weight, "grad_added_to_main_grad") else None
            for index, weight in enumerate(weights)
        ]


def _stand_in(weight: Any, like: Tensor) -> Tensor:
    if not is_dynamo_compiling():
        weight.grad_added_to_main_grad = True
        if not getattr(weight, "zero_out_wgrad", False):
            return like.new_empty(weight.shape, dtype=weight.dtype)
    return like.new_zeros(weight.shape, dtype=weight.dtype)
