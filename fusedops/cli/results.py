"""What `fusedops compare` ran and found, and how that is printed."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fusedops.hf import Report

TOLERANCE = 0.01  # of the stock loss, at every step
FP8_TOLERANCE = 0.02
_ROWS = 10  # of the table of losses, beside its first and worst steps


class InputError(Exception):
    """Something that the user can put right, said in one line."""


def untimed_steps(steps: int) -> int:
    """The first steps also load kernels, make the optimizer's state and grow the allocator's pool."""
    return min(2, steps - 1)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: int
    dropout: float
    targets: list[str]

    def __str__(self) -> str:
        return f"LoRA of rank {self.rank}, alpha {self.alpha} and dropout {self.dropout:g} on {', '.join(self.targets)}"


@dataclass(frozen=True)
class Setup:
    model: str
    parameters: int
    random_weights: bool
    trained_parameters: int
    base_model: str | None  # if `model` is an adapter
    vision_language: bool
    lora: Lora | None  # if adapters were added
    four_bit: bool
    gradient_checkpointing: bool
    text: str
    records: int | None
    tokenizer: str
    text_tokens: int  # of the documents that were drawn, unless the layout is full
    layout: str  # full, padded or packed
    padding: float  # its share of the batches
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
    def has_adapter(self) -> bool:
        return bool(self.lora or self.base_model)

    def __str__(self) -> str:
        weights = "random" if self.random_weights else "pretrained"
        fp8 = "" if self.fp8 is None else f", patched with FP8 ({self.fp8})"
        bits = " in 4 bits" if self.four_bit else ""
        records = f"{self.records:,} records, " if self.records else ""
        drawn = "" if self.layout == "full" else " drawn,"
        checkpointed = "checkpointed, " if self.gradient_checkpointing else ""
        shape = f"{self.batch_size} x {self.seq_len}"
        batch = {"padded": f"up to {shape} tokens ({self.padding:.0%} padding)", "packed": f"{shape} packed tokens"}
        lines = [
            f"Model:    {self.base_model or self.model}, {self.parameters / 1e6:,.1f}M parameters, "
            f"from {weights} weights{bits}",
            f"Text:     {self.text}, {records}{self.text_tokens:,} tokens{drawn} by the {self.tokenizer} tokenizer",
            f"Training: {self.steps} steps of {batch.get(self.layout, f'{shape} tokens')}, {checkpointed}"
            f"AdamW at {self.lr:.2g}, {self.dtype} on {self.device_name}{fp8}",
        ]
        if self.has_adapter:
            lines.append(f"Adapter:  {self.lora or self.model}; {self.trained_parameters:,} parameters are trained")
        if self.vision_language:
            lines.append("Images:   none, so only the language model is run and compared")
        return "\n".join(lines)


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float  # without padding
    peak_memory_bytes: int


@dataclass(frozen=True)
class PeerRun(Run):
    warm_up_seconds: float


class GradientGap(NamedTuple):
    """How far a parameter's patched gradient is from the stock one, and may be, as shares of the stock one's norm."""

    name: str
    gap: float
    allowed: float

    @property
    def excess(self) -> float:
        """Above 1 where rounding does not explain the gap."""
        return self.gap / self.allowed if math.isfinite(self.gap + self.allowed) else math.inf


@dataclass
class Comparison:
    setup: Setup
    report: "Report"
    stock: Run
    patched: Run
    gradients: list[GradientGap]
    redrawn: Run | None = None  # stock again, with other draws for dropout
    peers: dict[str, PeerRun | str] = field(default_factory=dict)  # each one's run, or why it has none

    @property
    def gaps(self) -> list[float]:
        return self._gaps_of(self.patched)

    @property
    def tolerance(self) -> float:
        """A patched model may draw other masks than stock does, so the curves may differ as two seeds' do."""
        chance = max(self._gaps_of(self.redrawn or self.stock))
        return self.setup.tolerance + (3 * chance if math.isfinite(chance) else 0)

    @property
    def worst_gradients(self) -> list[GradientGap]:
        return sorted(self.gradients, key=lambda each: -each.excess)

    @property
    def agrees(self) -> bool:
        return max(self.gaps) <= self.tolerance and self.worst_gradients[0].excess <= 1

    def __str__(self) -> str:
        return "\n\n".join(["\n" + str(self.report), self._curves(), self._costs(), self._verdict()])

    def beside_peers(self) -> str:
        lines = [f"{'':<10}{'tokens a second':>16}{'ratio':>8}{'peak MiB':>12}{'ratio':>8}{'largest loss gap':>18}"]
        notes = []
        for name, run in {"stock": self.stock, "patched": self.patched, **self.peers}.items():
            if isinstance(run, str):
                lines.append(f"{name:<10}did not run: {run}")
                continue
            speed, peak = run.tokens_per_second, run.peak_memory_bytes
            lines.append(
                f"{name:<10}{speed:>16,.1f}{speed / self.stock.tokens_per_second:>7.2f}x"
                f"{peak / 2**20:>12,.1f}{peak / self.stock.peak_memory_bytes:>7.2f}x{max(self._gaps_of(run)):>18.4%}"
            )
            if isinstance(run, PeerRun):
                notes.append(f"{name} first took {run.warm_up_seconds:,.1f} s to warm up, which its speed leaves out.")
        return "\n".join(lines + notes)

    def _gaps_of(self, run: Run) -> list[float]:
        return [_gap(stock, other) for stock, other in zip(self.stock.losses, run.losses, strict=True)]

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
        real = ", and counts no padding" if self.setup.layout == "padded" else ""
        first = untimed_steps(self.setup.steps) + 1
        lines.append(f"Speed is timed from step {first}{real}. Memory is that held by tensors.")
        if self.setup.device == "cpu":
            lines.append("Speed on a CPU says nothing about speed on a GPU.")
        return "\n".join(lines)

    def _verdict(self) -> str:
        if not all(map(math.isfinite, self.stock.losses)):
            return "The stock loss is not finite, so the curves cannot be compared: try a smaller --lr."
        gap, worst = max(self.gaps), self.worst_gradients[0]
        wrong = sum(each.excess > 1 for each in self.gradients)
        # Close curves prove little: Adam undoes a wrong scale, and a few steps barely move some parameters.
        curves = "DISAGREE" if gap > self.tolerance else "are close" if wrong else "agree"
        gradients = f"DISAGREE for {wrong} of" if wrong else "agree for all"
        tolerance = (
            f"{self.tolerance:.1%}, given how far dropout moves stock" if self.redrawn else f"{self.tolerance:.0%}"
        )
        verdict = (
            f"The curves {curves}: the largest gap is {gap:.4%}, "
            f"at step {self.gaps.index(gap) + 1}; the tolerance is {tolerance}.\n"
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
