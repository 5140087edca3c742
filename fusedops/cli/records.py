"""The records of a data file, in the forms that trainers take."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.cli import files
from fusedops.cli.results import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_TEXT_ALONE = "but compare trains on text alone"
_NOT_BLANK = re.compile(r"\S")

Messages = list[dict[str, Any]]


class Record(NamedTuple):
    place: str  # in the file, for errors
    whole: str | Messages
    prompt: str | Messages = ""  # the start of `whole` that is not learned
    tools: Any = None


def read(path: Path) -> list[Record]:
    if not (records := [_record(place, value) for place, value in _values(path)]):
        raise InputError(f"{path} has no records")
    return records


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    """One JSON value after another, so a record may take one line or several. An array stands for its items."""
    text, decoder = files.read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A record that is cut short is noticed only on the next line.
            place = f"{path}, line {error.lineno if found[0] == '[' else line}"
            hint = "" if found[0] in "[{" else "; plain text goes to --text, in a .txt file"
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(f"{place} is not JSON: {cause}{hint}") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line} cannot be read: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, item {n} of the array at line {line}", each) for n, each in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{place}: a record must be a JSON object, not {json.dumps(value):.40}")
    fields = {key: each for key, each in value.items() if each is not None}  # A table's export has every column.
    if media := [key for key in _MEDIA if fields.get(key)]:
        raise InputError(f'{place} has "{media[0]}", {_TEXT_ALONE}')
    tools = fields.get("tools") or None
    if isinstance(tools, str):  # Tables keep them so, as their schemas differ.
        try:
            tools = json.loads(tools)
        except ValueError as error:
            raise InputError(f'{place}: "tools" is not JSON: {error}') from None

    for key in ("messages", "conversations"):
        if key in fields:
            messages = _messages(place, key, fields[key])
            if fields.get("system") and messages[0]["role"] != "system":
                messages[:0] = _messages(place, "system", [{"role": "system", "content": fields["system"]}])
            return Record(place, messages, tools=tools)
    if "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, str) != isinstance(completion, str):
            raise InputError(f'{place}: "prompt" and "completion" must both be strings, or both lists of messages')
        if not isinstance(prompt, str):
            prompt, completion = _messages(place, "prompt", prompt), _messages(place, "completion", completion)
        return Record(place, prompt + completion, prompt, tools)
    if "text" in fields:
        if not isinstance(fields["text"], str):
            raise InputError(f'{place}: "text" must be a string, not {json.dumps(fields["text"]):.40}')
        return Record(place, fields["text"])
    raise InputError(
        f'{place}: a record needs "messages", "conversations", "prompt" and "completion", or "text", '
        f"but this has {', '.join(map(json.dumps, fields)) or 'nothing':.200}"
    )


def _messages(place: str, key: str, value: Any) -> Messages:
    if not (isinstance(value, list) and value):
        raise InputError(f'{place}: "{key}" must be a list of one or more messages, not {json.dumps(value):.40}')
    return [_message(f'{place}: message {number} of "{key}"', each) for number, each in enumerate(value, 1)]


def _message(place: str, value: Any) -> dict[str, Any]:
    """With a "role", and a string as "content"."""
    fields = {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value", "" if "tool_calls" in fields else None))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        if kinds := [part.get("type") for part in content if not isinstance(part.get("text"), str)]:
            raise InputError(f"{place} has a part of type {json.dumps(kinds[0])}, {_TEXT_ALONE}")
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(f'{place} needs strings as "role" and "content", or as "from" and "value"')
    role = role.strip().lower()
    return fields | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
