"""Reads the run of keys that each query sees from the closure with which transformers describes a mask.

The closure is a tree of transformers' own small functions. Each is known by its code, and has a rule here. What a rule
assumes of the batch is checked on the device, and all those checks are read in one wait.
"""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops.hf.core import UnrecognisedError, probe

MASKING = "transformers.masking_utils"
_FAR = 2**40  # beyond any position
_SHORT = 16  # Documents that average fewer tokens than this are suspected of being padding.

Run = tuple[Tensor, Tensor]  # each query's first key, and the one after its last


class KeyRanges(NamedTuple):
    ranges: Tensor  # [sequences, positions, 2]
    keyless: Tensor | None  # [sequences, positions]: the queries that see no key, if there are any
    boundaries: Tensor | None  # those of packed documents, in the flattened batch


def read(function: Any, padding: Tensor | None, shape: tuple[int, int], device: torch.device) -> KeyRanges:
    """`padding` is True for the keys that count. Raises UnrecognisedError unless the result is exactly the mask."""
    return _Reader(_rules(), shape, device).key_ranges(function, padding)


def flattened(ranges: Tensor) -> Tensor:
    """With the keys numbered through the whole batch."""
    sequences, positions, _ = ranges.shape
    if sequences == 1:
        return ranges
    return ranges + torch.arange(0, sequences * positions, positions, device=ranges.device)[:, None, None]


def _boundaries(begins: Tensor, count: int) -> Tensor | None:
    """`begins` is True at the first token of each of `count` documents, and once more after the last."""
    if count > _C.MAX_GROUPS:  # The ranges alone give the same mask.
        return None
    if (count - 1) * _SHORT < len(begins):
        return torch.nonzero_static(begins, size=count + 1)[:, 0]
    # Pads at position 0 are a document each, and would each take a whole tile. So a run of them counts as one.
    begins[1:-1] &= ~(begins[:-2] & begins[2:])
    return begins.nonzero()[:, 0]


class _Reader:
    """A rule takes the queries' positions, then the variables of its function's closure by name."""

    def __init__(self, rules: dict[CodeType, Callable[..., Run]], shape: tuple[int, int], device: torch.device) -> None:
        self.rules, self.shape = rules, shape
        self.index = torch.arange(shape[1], device=device)[None]
        self.assumptions: list[Tensor] = []
        self.documents: Tensor | None = None  # their ids, once the whole mask is known to stay within them

    def key_ranges(self, function: Any, padding: Tensor | None) -> KeyRanges:
        rule, variables = self.parse(function)
        for part in variables["mask_functions"] if rule is _Reader.all_of else ():
            if (parsed := self.parse(part))[0] is _Reader.packed:
                self.documents = parsed[1]["packed_sequence_mask"]
        first, end = rule(self, self.index, **variables)
        if padding is not None:
            real = self.by_token(padding, self.index)
            start = (real.cumsum(1) == 0).sum(1, keepdim=True)
            stop = start + real.sum(1, keepdim=True)
            self.assumptions.append(real == ((start <= self.index) & (self.index < stop)))
            first, end = first.maximum(start), end.minimum(stop)
        end = end.clamp(0, self.shape[1])
        first = first.clamp(min=0).minimum(end)
        ranges = torch.stack((first, end), -1).expand(*self.shape, 2)
        if not self.assumptions:  # Causality, windows and chunks alone never fall, and let a query see itself.
            return KeyRanges(ranges, None, None)
        keyless = (first == end).expand(self.shape)
        checks = [keyless.any(), (ranges.diff(dim=1) >= 0).all(), *(each.all() for each in self.assumptions)]
        if self.documents is None:
            begins, count, (any_keyless, *hold) = None, 0, torch.stack(checks).tolist()
        else:
            begins = self.index.new_ones(self.shape[0] * self.shape[1] + 1, dtype=torch.bool)
            begins[:-1].view(self.shape)[:, 1:] = self.by_token(self.documents, self.index).diff()
            count, any_keyless, *hold = torch.cat([begins[:-1].sum()[None], torch.stack(checks)]).tolist()
        if not all(hold):
            raise UnrecognisedError("its mask has gaps, or is not one advancing run of keys for each query")
        boundaries = None if begins is None else _boundaries(begins, count)
        return KeyRanges(ranges, keyless if any_keyless else None, boundaries)

    def parse(self, function: Any) -> tuple[Callable[..., Run], dict[str, Any]]:
        code: Any = getattr(function, "__code__", None)
        if code not in self.rules:
            name = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
            raise UnrecognisedError(f"its mask uses `{name}`")
        values = [cell.cell_contents for cell in function.__closure__ or ()]
        return self.rules[code], dict(zip(code.co_freevars, values, strict=True))

    def run_of(self, function: Any, q: Tensor) -> Run:
        rule, variables = self.parse(function)
        return rule(self, q, **variables)

    def by_token(self, values: Any, q: Tensor) -> Tensor:
        if q is not self.index or type(values) is not Tensor or values.shape != self.shape:
            raise UnrecognisedError("its mask reads a tensor that does not have one value for each token")
        return values.to(q.device)

    def causal(self, q: Tensor) -> Run:
        return q - _FAR, q + 1

    def two_way(self, q: Tensor) -> Run:
        if q is not self.index:  # This one leaves out queries at negative positions.
            self.assumptions.append(q >= 0)
        return q - _FAR, q + _FAR

    def window(self, q: Tensor, sliding_window: int) -> Run:
        return q - (_size(sliding_window) - 1), q + _FAR

    def two_way_window(self, q: Tensor, sliding_window: int) -> Run:
        return q - _size(sliding_window), q + (sliding_window + 1)

    def chunks(self, q: Tensor, chunk_size: int, left_padding: Tensor) -> Run:
        first = q - (q - left_padding.to(q.device)[:, None]) % _size(chunk_size)
        return first, first + chunk_size

    def packed(self, q: Tensor, packed_sequence_mask: Tensor) -> Run:
        ids = self.by_token(packed_sequence_mask, q).contiguous()
        self.assumptions.append(ids.diff() >= 0)
        return torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)

    def blocks(self, q: Tensor, block_sequence_ids: Tensor) -> Run:
        """Tokens with one id see each other, unless it is negative."""
        ids = self.by_token(block_sequence_ids, q)
        before = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=-1)
        self.assumptions.append((ids < 0) | (ids == before) | (ids > before.cummax(1).values))
        first, end = self.packed(q, (ids != before).cumsum(1))
        return first.where(ids >= 0, q), end.where(ids >= 0, q)

    def all_of(self, q: Tensor, mask_functions: tuple[Any, ...]) -> Run:
        runs = [self.run_of(each, q) for each in mask_functions]
        return functools.reduce(lambda a, b: (a[0].maximum(b[0]), a[1].minimum(b[1])), runs)

    def any_of(self, q: Tensor, mask_functions: tuple[Any, ...]) -> Run:
        return functools.reduce(self.union, [self.run_of(each, q) for each in mask_functions])

    def union(self, a: Run, b: Run) -> Run:
        has_a, has_b = a[0] < a[1], b[0] < b[1]
        self.assumptions.append(~(has_a & has_b) | ((a[0] <= b[1]) & (b[0] <= a[1])))
        first, end = a[0].minimum(b[0]), a[1].maximum(b[1])
        return first.where(has_a, b[0]).where(has_b, a[0]), end.where(has_a, b[1]).where(has_b, a[1])

    def by_position(self, q: Tensor, mask_function: Any, position_ids: Tensor) -> Run:
        """Right only within a document, where positions and places in the sequence differ by a constant."""
        if self.documents is None:
            raise UnrecognisedError("its mask compares positions across documents")
        positions = self.by_token(position_ids, q).long()
        self.assumptions.append((positions.diff() == 1) | (self.by_token(self.documents, q).diff() != 0))
        first, end = self.run_of(mask_function, positions)
        return first + (q - positions), end + (q - positions)


def _size(value: Any) -> int:
    if type(value) is not int or not 0 < value < _FAR:
        raise UnrecognisedError(f"its mask has a window or chunk of {value!r}")
    return value


@functools.cache
def _rules() -> dict[CodeType, Callable[..., Run]]:
    """Those that give what the installed transformers' functions do, on an example of each."""
    masking = importlib.import_module(MASKING)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2], [4, 5, 0, 1, 2, 3, 4]], device="cpu")
    documents = (positions == 0).cumsum(1)
    blocks = positions.new_tensor([[-1, 0, 0, 1, 1, -1, -1], [0, 0, 0, -1, -1, 2, 2]])
    causal, window = masking.causal_mask_function, masking.sliding_window_overlay(2)
    examples: list[tuple[Any, str, tuple[Any, ...] | None]] = [
        (_Reader.causal, "causal_mask_function", None),
        (_Reader.two_way, "bidirectional_mask_function", None),
        (_Reader.window, "sliding_window_overlay", (3,)),
        (_Reader.two_way_window, "sliding_window_bidirectional_overlay", (2,)),
        (_Reader.chunks, "chunked_overlay", (3, positions.new_tensor([0, 2]))),
        (_Reader.packed, "packed_sequence_mask_function", (documents,)),
        (_Reader.blocks, "blockwise_overlay", (blocks,)),
        (_Reader.all_of, "and_masks", (causal, window)),
        (_Reader.any_of, "or_masks", (causal, window)),
        (_Reader.by_position, "remap_positions_for_packed_sequence", (window, positions)),
    ]
    rules: dict[CodeType, Callable[..., Run]] = {}
    sequence, key = positions.new_tensor([0, 1])[:, None, None], torch.arange(7, device="cpu")
    for rule, name, arguments in examples:
        with suppress(UnrecognisedError), probe.failures_as_unrecognised():
            example = function = getattr(masking, name) if arguments is None else getattr(masking, name)(*arguments)
            if rule is _Reader.by_position:
                example = masking.and_masks(function, masking.packed_sequence_mask_function(documents))
            ranges = _Reader({**rules, function.__code__: rule}, (2, 7), key.device).key_ranges(example, None).ranges
            ours = (ranges[..., :1] <= key) & (key < ranges[..., 1:])
            if function.__module__ == MASKING and (ours == example(sequence, 0, key[:, None], key)).all():
                rules[function.__code__] = rule
    return rules
