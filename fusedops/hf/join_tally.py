"""The report's account of the work that is joined across the blocks of a layer."""

from collections import Counter

from torch.compiler import is_dynamo_compiling


class JoinTally:
    """By kind of join: the `sites` rewritten, and how many of their calls ran `joined` or `apart`."""

    def __init__(self) -> None:
        self.sites: Counter[str] = Counter()
        self.joined: Counter[str] = Counter()
        self.apart: Counter[str] = Counter()

    def count(self, kind: str, joined: bool) -> None:
        if not is_dynamo_compiling():
            (self.joined if joined else self.apart)[kind] += 1

    def lines(self) -> list[str]:
        lines = []
        for kind in sorted(self.sites + self.joined + self.apart):
            sites = f"{self.sites[kind]} sites; " if kind in self.sites else ""
            lines.append(f"  {kind}: {sites}{self.joined[kind]} calls joined, {self.apart[kind]} apart")
        return ["Joined within layers:", *lines] if lines else []
