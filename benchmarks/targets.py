"""What a case measured, and the targets that it is held to."""

from dataclasses import dataclass, field

OURS = "fusedops"
PEERS = ("eager", "compile", "native", "bmm", "liger")


@dataclass
class Result:
    """One case's figures, by contender."""

    case: str
    limit_ms: float  # Bytes or FLOPs over the ceiling, whichever takes longer.
    ms: dict[str, float] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)  # The rounds' interquartile range over their median.
    peak_mib: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def share_of_ceiling(self):
        return self.limit_ms / self.ms[OURS] if OURS in self.ms else None

    def speedup(self, peer=None):
        """How many times faster we are than `peer`, or than the best peer. None if either was not timed."""
        times = [ms for name, ms in self.ms.items() if name == peer or (peer is None and name in PEERS)]
        return min(times) / self.ms[OURS] if times and OURS in self.ms else None

    def lowest_peer_mib(self):
        return min((mib for name, mib in self.peak_mib.items() if name in PEERS), default=None)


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

    def value(self, result):
        return result.speedup(self.over)

    def __str__(self):
        return f"{self.least:g}x {self.over or 'best'}"


@dataclass(frozen=True)
class Memory:
    """Peak at no more than this multiple of the lowest peer's memory."""

    most: float

    def value(self, result):
        lowest = result.lowest_peer_mib()
        return result.peak_mib[OURS] / lowest if lowest and OURS in result.peak_mib else None

    def __str__(self):
        return f"{self.most:g}x memory"


def is_met(target, result):
    """True or False, or None where a contender that the target needs was not timed."""
    value = target.value(result)
    if value is None:
        return None
    return value <= target.most if isinstance(target, Memory) else value >= target.least
