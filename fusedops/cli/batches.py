"""Every step's batch: full windows of a text, or documents that are padded or packed."""

import itertools
import random
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusedops.cli.records import Record
from fusedops.cli.results import InputError, untimed_steps
from fusedops.cli.tokens import BuiltInTokenizer, Document, ModelTokenizer

_IGNORED = -100

Tokenizer = BuiltInTokenizer | ModelTokenizer
Shape = tuple[int, int, int]  # steps, rows, and the most tokens in a row


class Batch(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's keyword arguments
    tokens: int  # without padding


def windows(tokens: list[int], shape: Shape, seed: int) -> list[Batch]:
    steps, rows, length = shape
    if len(tokens) < rows * length:
        raise InputError(f"too little text: {len(tokens)} tokens, but a batch takes {rows} x {length}")
    starts = torch.randint(len(tokens) - length + 1, (steps, rows, 1), generator=torch.Generator().manual_seed(seed))
    return [
        Batch({"input_ids": ids, "labels": ids}, ids.numel())
        for ids in torch.tensor(tokens)[starts + torch.arange(length)]
    ]


def from_paragraphs(text: str, tokenizer: Tokenizer, shape: Shape, seed: int) -> Iterator[Document]:
    """In random order. A long one makes several documents, since a text with no blank line is all one."""
    paragraphs = re.split(r"\n\s*\n", text.strip())
    for paragraph in random.Random(seed).sample(paragraphs, len(paragraphs)):
        ids = tokenizer.encode(paragraph)
        yield from (Document(ids[start : start + shape[2]]) for start in range(0, len(ids), shape[2]))


def from_records(records: list[Record], tokenizer: Tokenizer, seed: int) -> Iterator[Document]:
    """In random order."""
    records = [record for record in records if record.whole]
    return map(tokenizer.document, random.Random(seed).sample(records, len(records)))


def enough(documents: Iterator[Document], shape: Shape, origin: str) -> list[Document]:
    """Those with a token to learn within a row, until they could fill the run. The rest are never tokenized."""
    steps, rows, length = shape
    taken, room = [], steps * rows * length
    for document in documents:
        if document.first_label < (size := min(len(document.ids), length)):
            taken.append(document)
            if (room := room - size) <= 0:
                break
    if not taken:
        raise InputError(f"{origin} has nothing to learn: its texts are empty, or its prompts fill --seq-len {length}")
    return taken


def padded(documents: list[Document], shape: Shape) -> list[Batch]:
    """On the right, to each batch's longest row, as trainers do. More padding would flatter the patched model."""
    batches = []
    for ids, labels, positions in zip(*_lay_out(documents, shape, pack=False), strict=True):
        is_real = positions >= 0
        width = int(is_real.sum(1).max())
        inputs = {"input_ids": ids, "labels": labels, "attention_mask": is_real.long()}
        batches.append(Batch({name: each[:, :width].clone() for name, each in inputs.items()}, int(is_real.sum())))
    # The fullest goes to the last untimed step, to grow the allocator's pool and to give a CPU's peak of memory.
    fullest = batches.pop(max(range(len(batches)), key=lambda index: batches[index].tokens))
    batches.insert(untimed_steps(shape[0]) - 1, fullest)
    return batches


def packed(documents: list[Document], shape: Shape) -> list[Batch]:
    """With no mask, transformers starts a document wherever the positions restart. A row's last one is cut to fit."""
    return [
        Batch({"input_ids": ids, "labels": labels, "position_ids": positions}, ids.numel())
        for ids, labels, positions in zip(*_lay_out(documents, shape, pack=True), strict=True)
    ]


def _lay_out(documents: list[Document], shape: Shape, pack: bool) -> tuple[torch.Tensor, ...]:
    """Ids, labels and positions, which are -1 at padding."""
    ids, labels, positions = (torch.full(shape, fill) for fill in (0, _IGNORED, -1))
    supply, length = itertools.cycle(documents), shape[2]
    for step, row in itertools.product(*map(range, shape[:2])):
        end = 0
        while end < (length if pack else 1):
            document, start = next(supply), end
            end = min(start + len(document.ids), length)
            ids[step, row, start:end] = torch.tensor(document.ids[: end - start])
            positions[step, row, start:end] = torch.arange(end - start)
            learned = step, row, slice(start + document.first_label, end)
            labels[learned] = ids[learned]
    return ids, labels, positions
