"""What a case measured, and the targets that it is held to."""

import statistics
from dataclasses import dataclass, field

OURS = "fusedops"
OP_PEERS = ("eager", "compile", "native", "bmm", "liger", "flash", "trl")
PEERS = (*OP_PEERS, "unsloth", "torchao", "flex")


@dataclass
class Result:
    """One case's figures, by contender."""

    case: str
    limit_ms: float | None = None  # Bytes or FLOPs over the ceiling, whichever takes longer.
    ms: dict[str, float] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)  # The rounds' interquartile range over their median.
    peak_mib: dict[str, float] = field(default_factory=dict)
    gpu_ms: dict[str, float] = field(default_factory=dict)  # Whole steps only, as are the next four.
    outputs_held_mib: dict[str, float] = field(default_factory=dict)
    warm_up_s: dict[str, float] = field(default_factory=dict)  # The first pass over a few layers, compiling included.
    first_step_s: dict[str, float] = field(default_factory=dict)
    first_loss: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # Why a contender could not be started here.

    def share_of_ceiling(self):
        return self.limit_ms / self.ms[OURS] if self.limit_ms and OURS in self.ms else None

    def speedup(self, peer=None, of=OURS):
        """How many times faster `of` is than `peer`, or than the best peer. None if either was not timed."""
        times = [ms for name, ms in self.ms.items() if name == peer or (peer is None and name in PEERS)]
        return min(times) / self.ms[of] if times and of in self.ms else None

    def lowest_peer_mib(self):
        return min((mib for name, mib in self.peak_mib.items() if name in PEERS), default=None)

    def other_losses(self, tolerance):
        """The contenders whose first loss is not stock's or, without stock, the median."""
        if not self.first_loss:
            return []
        expected = self.first_loss.get("eager", statistics.median_low(self.first_loss.values()))
        return [name for name, loss in self.first_loss.items() if not abs(loss - expected) <= tolerance * expected]


@dataclass(frozen=True)
class OfCeiling:
    """Reach this share of the copy or matmul ceiling."""

    least: float

    def value(self, result):
        return result.share_of_ceiling()

    def __str__(self):
        return f"{self.least:.0%}"


@dataclass(frozen=True)
class Speedup:
    """Run this many times as fast as a contender, by default the best peer."""

    least: float
    over: str | None = None
    of: str = OURS  # Or one of our variants.

    def value(self, result):
        return result.speedup(self.over, self.of)

    def __str__(self):
        target = f"{self.least:g}x {self.over or 'best'}"
        return target if self.of == OURS else f"{self.of} {target}"


@dataclass(frozen=True)
class Memory:
    """Peak at no more than this multiple of a contender's memory, by default the lowest peer's."""

    most: float
    over: str | None = None

    def value(self, result):
        theirs = result.peak_mib.get(self.over) if self.over else result.lowest_peer_mib()
        return result.peak_mib[OURS] / theirs if theirs and OURS in result.peak_mib else None

    def __str__(self):
        return f"{self.most:g}x {self.over} memory" if self.over else f"{self.most:g}x memory"


@dataclass(frozen=True)
class Time:
    """Take no more than so many milliseconds, on an H200."""

    most: float

    def value(self, result):
        return result.ms.get(OURS)

    def __str__(self):
        return f"{self.most:g} ms"


class GpuTime(Time):
    """Keep the GPU busy for no more than so many milliseconds a step."""

    def value(self, result):
        return result.gpu_ms.get(OURS)

    def __str__(self):
        return f"{self.most:g} ms of GPU time"


@dataclass(frozen=True)
class OverGpuTime:
    """Take no more than this multiple of the GPU's own time."""

    most: float
    of: str = OURS

    def value(self, result):
        return result.ms[self.of] / result.gpu_ms[self.of] if self.of in result.gpu_ms else None

    def __str__(self):
        return f"{self.of} {self.most:g}x GPU time"


def is_met(target, result):
    """True or False, or None where a contender that the target needs was not timed."""
    value = target.value(result)
    if value is None:
        return None
    return value <= target.most if hasattr(target, "most") else value >= target.least
