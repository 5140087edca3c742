"""What a call of `patch` did, and what has happened to the patched blocks since."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch.compiler import assume_constant_result, is_dynamo_compiling

from fusedops import _torch


class PatchError(RuntimeError):
    """Under strict=True, a block or a call could not be fused."""


class Left(NamedTuple):
    """A block that stayed as it was."""

    kind: str
    name: str  # as in named_modules()
    type_name: str
    reason: str


class CallCounter:
    """The calls of one kind of block.

    Compiled calls are not counted: Dynamo would guard on the count, and so recompile at every call. Each cause of a
    fallback among them is noted once, as it is traced.
    """

    def __init__(self, kind: str, strict: bool) -> None:
        self.kind = kind
        self.strict = strict
        self.fused = 0
        self.reasons: Counter[str] = Counter()

    @property
    def fell_back(self) -> int:
        return self.reasons.total()

    def count_fused(self) -> None:
        if not is_dynamo_compiling():
            self.fused += 1

    def count_fallback(self, reason: str) -> None:
        if self.strict:
            raise PatchError(f"{self.kind}: strict=True, but this call cannot be fused: {reason}")
        if is_dynamo_compiling():
            self.note_traced("reasons", reason)
        else:
            self.reasons[reason] += 1

    @assume_constant_result  # which has Dynamo run it instead of tracing it
    def note_traced(self, table: str, reason: str) -> None:
        getattr(self, table)[f"{reason}, in any number of compiled calls"] = 1

    def lines(self) -> list[str]:
        return [f"  {self.kind}: {self.fused} fused, {self.fell_back} fell back", *_causes(self.reasons)]


class AttentionCounter(CallCounter):
    """`declined` counts, by cause, the calls that are better left to the model. They are not fallbacks."""

    def __init__(self, kind: str, strict: bool) -> None:
        super().__init__(kind, strict)
        self.declined: Counter[str] = Counter()

    def lines(self) -> list[str]:
        declined = [f"  {self.kind}: {self.declined.total()} left to the model", *_causes(self.declined)]
        return super().lines() + (declined if self.declined else [])


class LossCounter(CallCounter):
    """`built` also counts, by cause, the times that real logits were computed for a call that trains or has labels.

    `held` counts the fused calls whose outputs hold their logits, since a copy of the head would be larger.
    """

    def __init__(self, kind: str, strict: bool) -> None:
        super().__init__(kind, strict)
        self.built: Counter[str] = Counter()
        self.held = 0

    def count_built(self, reason: str) -> None:
        if is_dynamo_compiling():
            self.note_traced("built", reason)
        else:
            self.built[reason] += 1

    def lines(self) -> list[str]:
        held = [f"  logits: {self.held} held in place of a larger copy of the head"] if self.held else []
        return [*super().lines(), f"  logits: {self.built.total()} built", *_causes(self.built), *held]


class UnpadCounter(CallCounter):
    """Of the `tokens` of training calls with a mask and labels, `dropped` were padding that no layer worked on."""

    def __init__(self, kind: str, strict: bool) -> None:
        super().__init__(kind, strict)
        self.tokens = self.dropped = 0

    @property
    def share_saved(self) -> float:
        return self.dropped / max(self.tokens, 1)

    def lines(self) -> list[str]:
        return [*super().lines(), f"  tokens: {self.share_saved:.0%} of {self.tokens} dropped as padding"]


class GraphCounter(CallCounter):
    """Of layers' calls, or of a model's where no layer was looked at. `captured` counts the pairs of graphs made."""

    def __init__(self, kind: str, strict: bool) -> None:
        super().__init__(kind, strict)
        self.captured = 0

    def lines(self) -> list[str]:
        counts = f"{self.captured} captured, {self.fused} calls replayed, {self.fell_back} ran eagerly"
        return [f"  {self.kind}: {counts}", *_causes(self.reasons)]


class JoinCounter:
    """By kind of join: the `sites` rewritten, and how many of their calls ran `joined` or `apart`.

    For layers with adapters or four bits, `reasons[kind]` counts the calls that ran apart by cause.
    """

    def __init__(self) -> None:
        self.sites: Counter[str] = Counter()
        self.joined: Counter[str] = Counter()
        self.apart: Counter[str] = Counter()
        self.reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def count_apart(self, kind: str, reason: str) -> None:
        self.apart[kind] += 1
        self.reasons[kind][reason] += 1

    def count(self, kind: str, joined: bool, *fused: CallCounter) -> None:
        """`fused` are the counters of the blocks that this call served."""
        if not is_dynamo_compiling():
            (self.joined if joined else self.apart)[kind] += 1
            for counter in fused:
                counter.fused += 1

    def lines(self) -> list[str]:
        lines = []
        for kind in sorted(self.sites + self.joined + self.apart):
            sites = f"{self.sites[kind]} sites; " if kind in self.sites else ""
            lines.append(f"  {kind}: {sites}{self.joined[kind]} calls joined, {self.apart[kind]} apart")
            lines += _causes(self.reasons.get(kind, Counter()))
        return ["Joined within layers:", *lines] if lines else []


class Report:
    """`counts[kind]` blocks were patched, those in `left` were not, and `calls[kind]` keeps counting their calls.

    `kept` lists the layers that FP8 passes over on purpose.
    """

    def __init__(
        self,
        calls: dict[str, CallCounter],
        takeovers: Iterable[Left],
        heavy_blocks: Iterable[Left],
        slow_blocks: Iterable[Left],
    ) -> None:
        self.counts = dict.fromkeys(calls, 0)
        self.left: list[Left] = []
        self.kept: list[Left] = []
        self.calls = calls
        self.joins = JoinCounter()
        self._takeovers, self._heavy_blocks, self._slow_blocks = takeovers, heavy_blocks, slow_blocks

    @property
    def taken(self) -> list[Left]:
        """The patched blocks that something else has taken over by now."""
        return list(self._takeovers)

    @property
    def heavy(self) -> list[Left]:
        """The blocks that hold much of the weights and run their own code, each with what would help."""
        return list(self._heavy_blocks)

    @property
    def slow(self) -> list[Left]:
        """The blocks whose FP8 is emulated where they are now, and so slower than their own precision."""
        return list(self._slow_blocks)

    @property
    def logits_built(self) -> int:
        """How many times real logits were computed for a call that trains or has labels, during it or later."""
        return sum(counter.built.total() for counter in self.calls.values() if isinstance(counter, LossCounter))

    def __str__(self) -> str:
        lines = ["Patched: " + ", ".join(f"{count} {kind}" for kind, count in self.counts.items())]
        for title, blocks in (
            ("Left as they were:", self.left),
            ("Kept in their own precision:", self.kept),
            ("In FP8, but no faster for it:", self.slow),
            ("Taken over since:", self.taken),
            ("Heavy blocks that are not fused:", self.heavy),
        ):
            lines += [title, *left_lines(blocks)] if blocks else []
        if any(self.counts.values()):
            lines.append("Calls so far, outside torch.compile:")
        for kind, counter in self.calls.items():
            if self.counts[kind]:
                lines += counter.lines()
        lines += self.joins.lines()
        return "\n".join(lines + [f"Disabled: {feature}, as {reason}" for feature, reason in _torch.disabled.items()])

    __repr__ = __str__


def _causes(counts: Counter[str]) -> list[str]:
    return [f"    {count} x {reason}" for reason, count in counts.most_common()]


def left_lines(blocks: list[Left]) -> list[str]:
    """One line for all the blocks of a class that share a reason."""
    groups = defaultdict(list)
    for block in blocks:
        groups[block.kind, block.type_name, block.reason].append(block.name or "the block itself")
    return [
        f"  {kind}: {len(names)} x {type_name} ({names[0]}{', ...' if names[1:] else ''}): {reason}"
        for (kind, type_name, reason), names in groups.items()
    ]
