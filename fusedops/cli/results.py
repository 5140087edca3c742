"""What `fusedops compare` ran and found, and how that is printed."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fusedops.hf import Report

TOLERANCE = 0.01  # of the stock loss, at every step
FP8_TOLERANCE = 0.02
_ROWS = 10  # of the table of losses, beside its first and worst steps


class InputError(Exception):
    """Something that the user can put right, said in one line."""


@dataclass(frozen=True)
class Setup:
    model: str
    parameters: int
    random_weights: bool
    text: str
    tokenizer: str
    text_tokens: int
    device: str
    device_name: str
    dtype: str
    steps: int
    batch_size: int
    seq_len: int
    lr: float
    seed: int
    fp8: str | None  # the recipe of the patched run

    @property
    def tolerance(self) -> float:
        return TOLERANCE if self.fp8 is None else FP8_TOLERANCE

    @property
    def untimed_steps(self) -> int:
        """The first steps also load kernels, make the optimizer's state and grow the allocator's pool."""
        return min(2, self.steps - 1)

    def __str__(self) -> str:
        weights = "random" if self.random_weights else "pretrained"
        fp8 = "" if self.fp8 is None else f", patched with FP8 ({self.fp8})"
        return (
            f"Model:    {self.model}, {self.parameters / 1e6:,.1f}M parameters, from {weights} weights\n"
            f"Text:     {self.text}, {self.text_tokens:,} tokens by the {self.tokenizer} tokenizer\n"
            f"Training: {self.steps} steps of {self.batch_size} x {self.seq_len} tokens, AdamW at {self.lr:.2g}, "
            f"{self.dtype} on {self.device_name}{fp8}"
        )


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float
    peak_memory_bytes: int


class GradientGap(NamedTuple):
    """How far a parameter's patched gradient is from the stock one, and may be, as shares of the stock one's norm."""

    name: str
    gap: float
    allowed: float

    @property
    def excess(self) -> float:
        """Above 1 where rounding does not explain the gap."""
        return self.gap / self.allowed if math.isfinite(self.gap + self.allowed) else math.inf


@dataclass(frozen=True)
class Comparison:
    setup: Setup
    report: "Report"
    stock: Run
    patched: Run
    gradients: list[GradientGap]

    @property
    def gaps(self) -> list[float]:
        return [_gap(stock, patched) for stock, patched in zip(self.stock.losses, self.patched.losses, strict=True)]

    @property
    def worst_gradients(self) -> list[GradientGap]:
        return sorted(self.gradients, key=lambda each: -each.excess)

    @property
    def agrees(self) -> bool:
        return max(self.gaps) <= self.setup.tolerance and self.worst_gradients[0].excess <= 1

    def __str__(self) -> str:
        return "\n\n".join(["\n" + str(self.report), self._curves(), self._costs(), self._verdict()])

    def _curves(self) -> str:
        gaps, steps = self.gaps, self.setup.steps
        shown = {0, gaps.index(max(gaps)), *range(steps - 1, 0, -math.ceil(steps / _ROWS))}
        lines = [f"{'step':>6}{'stock loss':>14}{'patched loss':>14}{'gap':>11}"]
        for step in sorted(shown):
            stock, patched = self.stock.losses[step], self.patched.losses[step]
            lines.append(f"{step + 1:>6}{stock:>14.5f}{patched:>14.5f}{gaps[step]:>11.4%}")
        return "\n".join(lines)

    def _costs(self) -> str:
        rows = {
            "tokens a second": (self.stock.tokens_per_second, self.patched.tokens_per_second),
            "peak memory, MiB": (self.stock.peak_memory_bytes / 2**20, self.patched.peak_memory_bytes / 2**20),
        }
        lines = [f"{'':<18}{'stock':>12}{'patched':>12}{'ratio':>8}"]
        lines += [f"{name:<18}{a:>12,.1f}{b:>12,.1f}{b / a:>7.2f}x" for name, (a, b) in rows.items()]
        lines.append(f"Speed is timed from step {self.setup.untimed_steps + 1}. Memory is that held by tensors.")
        return "\n".join(lines)

    def _verdict(self) -> str:
        if not all(map(math.isfinite, self.stock.losses)):
            return "The stock loss is not finite, so the curves cannot be compared: try a smaller --lr."
        gap, worst = max(self.gaps), self.worst_gradients[0]
        wrong = sum(each.excess > 1 for each in self.gradients)
        # Close curves prove little: Adam undoes a wrong scale, and a few steps barely move some parameters.
        curves = "DISAGREE" if gap > self.setup.tolerance else "are close" if wrong else "agree"
        gradients = f"DISAGREE for {wrong} of" if wrong else "agree for all"
        verdict = (
            f"The curves {curves}: the largest gap is {gap:.4%}, "
            f"at step {self.gaps.index(gap) + 1}; the tolerance is {self.setup.tolerance:.0%}.\n"
            f"The first step's gradients {gradients} {len(self.gradients)} parameters: the worst is {worst.name}, "
            f"off by {worst.gap:.4%} where rounding explains {worst.allowed:.4%}."
        )
        if not any(calls.fused for calls in self.report.calls.values()):
            verdict += " No call ran fused, so both runs were stock."
        return verdict


def _gap(stock: float, patched: float) -> float:
    if not (math.isfinite(stock) and math.isfinite(patched)):
        return math.inf
    return abs(patched - stock) / max(abs(stock), 1e-12)
