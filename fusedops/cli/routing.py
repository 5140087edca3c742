"""Holding a mixture of experts to one routing. One rounding could otherwise send a token to another expert."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedops.hf.attention import kept_tokens


class SameRouting:
    """Makes each `topk` choose as in the first run."""

    def __init__(self, model: Any) -> None:
        self.has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
        self.first: list[tuple[Tensor, Tensor]] = []  # each call's scores and indices
        self.imposed: list[Tensor | None] = []  # on each call of this run
        self.runs = self.next = 0

    @property
    def may_flip(self) -> bool:
        """Whether the router chose by other means, which are not held fixed."""
        return self.has_experts and not self.first

    def run(self) -> AbstractContextManager[Any]:
        self.runs, self.next, self.imposed = self.runs + 1, 0, []
        return _Imposing(self._choose) if self.has_experts else nullcontext()

    def for_checkpoint(self) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """A checkpoint's `context_fn`. Its recomputation comes after `run`, and must choose as its first pass did."""
        later = (self.imposed[index] for index in itertools.count(len(self.imposed)))
        return nullcontext(), _Imposing(lambda scores, indices: next(later))

    def _choose(self, scores: Tensor, indices: Tensor) -> Tensor | None:
        self.imposed.append(self._as_at_first(scores.detach().float().nan_to_num(0, 0, 0).flatten().cpu(), indices))
        return self.imposed[-1]

    def _as_at_first(self, scores: Tensor, own: Tensor) -> Tensor | None:
        if self.runs == 1:
            self.first.append((scores, own.flatten().cpu().clone()))
        elif self.next < len(self.first):
            expected, indices = self.first[self.next]
            if (kept := kept_tokens.state.kept) is not None:  # This run has dropped its padding.
                rows, index = kept.is_kept.numel(), kept.index.cpu()
                expected, indices = (each.view(rows, -1)[index].flatten() for each in (expected, indices))
            # A patched block may make further calls, on other scores.
            alike = scores.shape == expected.shape and indices.numel() == own.numel()
            if alike and (scores - expected).norm() < 0.7 * expected.norm():
                self.next += 1
                return indices
        return None


class _Imposing(TorchFunctionMode):
    """`choose` gets each `topk`'s scores and indices, and may give other indices."""

    def __init__(self, choose: Callable[[Tensor, Tensor], Tensor | None]) -> None:
        super().__init__()
        self.choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args or (indices := self.choose(args[0], result[1])) is None:
            return result
        indices = indices.to(result[1].device, copy=True).view_as(result[1])
        dim = args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        return type(result)((args[0].gather(dim, indices), indices))
