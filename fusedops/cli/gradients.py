"""The first batch's gradients, stock against patched, judged by how far rounding alone moves the stock model's.

That is measured, by running the stock model again with its weights jittered by about one rounding. A fixed tolerance
would not do: the same rounding moves one gradient by 0.1%, and another that nearly cancels by all of its length.
"""

import statistics
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusedops.cli import training
from fusedops.cli.results import GradientGap, Setup
from fusedops.hf.attention import kept_tokens

# Relative. float32's also covers the order of long sums, and FP8's is that of two operands cast to E4M3.
_ROUNDING = {"float32": 2**-14, "float16": 2**-11, "bfloat16": 2**-8, "fp8": 0.04}


class Baseline:
    """The stock model's gradients at the weights `start`, and the noise in each."""

    def __init__(self, model: Any, start: dict[str, torch.Tensor], batch: torch.Tensor, setup: Setup) -> None:
        self.model, self.start, self.batch, self.setup = model, start, batch, setup
        self.routing = SameRouting(model)
        self.stock = {name: gradient.cpu() for name, gradient in self._gradients().items()}
        self.norms = {name: _norm(gradient) for name, gradient in self.stock.items()}
        size = _ROUNDING["fp8" if setup.fp8 else setup.dtype]
        if self.routing.may_flip:  # Reach every flip that rounding could.
            size = min(8 * size, _ROUNDING["fp8"])
        # Each draw with both signs, so that whatever lies next to a threshold (a ReLU's, a clamp's) crosses it in one.
        runs = [self._distances(self._gradients(sign * size, seed)) for seed in (0, 1) for sign in (1, -1)]
        self.noise = {name: max(run[name] for run in runs) for name in self.stock}

    def gaps(self) -> list[GradientGap]:
        """For the model as it is now."""
        least = 1e-7 * max(self.norms.values()) or 1e-30
        typical = statistics.median(self.noise[name] / (norm + least) for name, norm in self.norms.items())
        gaps, gradients = [], self._gradients()
        for name, distance in self._distances(gradients).items():
            norm = self.norms[name] + least
            noise = max(self.noise[name], typical * norm)
            # Four runs say less about the noise in a few numbers.
            allowed = 3 * noise * (1 + 4 / max(self.stock[name].numel(), 1)) + least
            # FP8's noise can be as long as the gradient, but it does not make one vanish.
            if _norm(gradients[name]) < 1e-3 * norm - least and not self.routing.may_flip:
                allowed = min(allowed, 0.9 * norm)
            gaps.append(GradientGap(name, distance / norm, allowed / norm))
        return gaps

    def _distances(self, gradients: dict[str, torch.Tensor]) -> dict[str, float]:
        return {name: _norm(each.float() - self.stock[name].to(each.device)) for name, each in gradients.items()}

    def _gradients(self, jitter: float = 0.0, seed: int = 0) -> dict[str, torch.Tensor]:
        self.model.load_state_dict(self.start)
        parameters = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        if jitter:
            generator = torch.Generator(self.batch.device).manual_seed(seed)
            with torch.no_grad():
                for each in parameters.values():
                    each.addcmul_(each, torch.empty_like(each).normal_(generator=generator), value=jitter)
        for scale in (training.LOSS_SCALE, 1.0) if self.setup.dtype == "float16" else (1.0,):
            torch.manual_seed(self.setup.seed)
            with self.routing.run():
                loss = training.loss_of(self.model, self.batch, self.setup)
            (scale * loss).backward()
            found = {name: torch.zeros_like(p) if p.grad is None else p.grad / scale for name, p in parameters.items()}
            self.model.zero_grad()
            if all(each.isfinite().all() for each in found.values()):
                break
        return found


class SameRouting(TorchFunctionMode):
    """Makes each `topk` choose as in the first run. One rounding could otherwise send a token to another expert."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
        self.first: list[tuple[torch.Tensor, torch.Tensor]] = []  # each call's scores and indices
        self.runs = self.next = 0

    @property
    def may_flip(self) -> bool:
        """Whether the router chose by other means, which are not held fixed."""
        return self.has_experts and not self.first

    def run(self) -> AbstractContextManager[Any]:
        self.runs, self.next = self.runs + 1, 0
        return self if self.has_experts else nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or not args:
            return result
        scores = args[0].detach().float().nan_to_num(0, 0, 0).flatten().cpu()
        if self.runs == 1:
            self.first.append((scores, result[1].flatten().cpu().clone()))
        elif self.next < len(self.first):
            expected, indices = self.first[self.next]
            if (kept := kept_tokens.state.kept) is not None:  # This run has dropped its padding.
                rows, index = kept.is_kept.numel(), kept.index.cpu()
                expected, indices = (each.view(rows, -1)[index].flatten() for each in (expected, indices))
            # A patched block may make further calls, on other scores.
            alike = scores.shape == expected.shape and indices.numel() == result[1].numel()
            if alike and _norm(scores - expected) < 0.7 * _norm(expected):
                self.next += 1
                indices = indices.to(result[1].device, copy=True).view_as(result[1])
                dim = args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
                return type(result)((args[0].gather(dim, indices), indices))
        return result


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32).item()
