"""Text and records as token ids, by the model's tokenizer or a built-in one."""

import functools
import itertools
import json
import operator
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from fusedops.cli.errors import attempt
from fusedops.cli.records import Messages, Record
from fusedops.cli.results import InputError

_USUAL_ROLES = ("system", "user", "assistant", "tool")  # A template may rewrite these on purpose.
_WORDS = re.compile(r" ?\w+|[^\w\s]+|\s+")


class Document(NamedTuple):
    ids: list[int]
    first_label: int = 1  # The tokens before it are not learned.


class BuiltInTokenizer:
    """Ids below 256 are bytes, and the rest go to the commonest words of `texts`."""

    def __init__(self, texts: Iterable[str | Messages], vocab_size: int) -> None:
        counts = Counter(word for text in texts for word in _words(text) if len(word) > 1)
        common = counts.most_common(max(0, vocab_size - 256))
        self.ids, self.vocab_size = {word: [index] for index, (word, _) in enumerate(common, 256)}, vocab_size

    def encode(self, text: str | Messages) -> list[int]:
        size = self.vocab_size
        return [token for word in _words(text) for token in self.ids.get(word) or [b % size for b in word.encode()]]

    def document(self, record: Record) -> Document:
        with attempt(f"tokenize {record.place}"):
            return _after_prompt(self.encode(record.whole), self.encode(record.prompt))


class ModelTokenizer:
    def __init__(self, name: str, vocab_size: int) -> None:
        self.name, self.vocab_size = name, vocab_size
        with attempt(f"load the tokenizer of {name}"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def encode(self, text: str) -> list[int]:
        with attempt(f"use the tokenizer of {self.name}"):
            return self._ids(text)

    def document(self, record: Record) -> Document:
        """As TRL's SFTTrainer makes it."""
        with attempt(f"tokenize {record.place}"):
            if isinstance(record.whole, str):
                ids, end = self._ids(record.whole, special=True), self.tokenizer.eos_token_id
                ids += [] if end is None or ids[-1:] == [end] else [end]
                return _after_prompt(ids, self._ids(str(record.prompt), special=True))
            prompt = self._chat(record.prompt, record.tools, add_generation_prompt=True) if record.prompt else ""
            text = self._chat(record.whole, record.tools)
            for message in record.whole:  # Many templates silently skip a role that they do not know.
                if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
                    raise InputError(f'{record.place}: the chat template does not know the role "{message["role"]}"')
            return _after_prompt(self._ids(text), self._ids(prompt))

    def _ids(self, text: str, special: bool = False) -> list[int]:
        text.encode()  # It names half an emoji, which JSON can hold, better than the tokenizer does.
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        if max(ids, default=0) >= self.vocab_size:
            raise InputError(f"the tokenizer gives id {max(ids)}, but the model has {self.vocab_size} tokens")
        return ids

    def _chat(self, messages: Any, tools: Any, **options: bool) -> str:
        if self._wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._render(messages, tools=tools, **options)

    def _render(self, messages: Messages, **options: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Some vision-language models' templates silently skip a content that is a string."""
        return "fusedops" not in self._render([{"role": "user", "content": "fusedops"}])

    @functools.cached_property
    def _template(self) -> str | None:
        """None stands for the tokenizer's own. Older vision-language models keep theirs in the processor's file."""
        if self.tokenizer.chat_template:
            return None
        try:
            path = transformers.utils.cached_file(self.name, "chat_template.json")
            return json.loads(Path(str(path)).read_text(encoding="utf-8"))["chat_template"]
        except OSError:
            remedy = 'name its instruction-tuned version, or use "text" records'
            raise InputError(f"the data has chats, but {self.name} has no chat template: {remedy}") from None


def _words(text: str | Messages) -> list[str]:
    if not isinstance(text, str):
        text = "".join(f"{message['role']}: {message['content']}\n" for message in text)
    return _WORDS.findall(text)


def _after_prompt(ids: list[int], prompt: list[int]) -> Document:
    """The prompt's last token may merge with the completion's first, which is then learned."""
    shared = sum(itertools.takewhile(bool, map(operator.eq, ids, prompt)))
    return Document(ids, max(shared, 1))
