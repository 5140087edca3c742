"""The text that `fusedops compare` reads, and the JSON that it writes."""

import json
import os
from pathlib import Path
from pydoc_data import topics
from typing import Any

from fusedops.cli.results import InputError


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (at line {line}): save it as UTF-8") from None
    if "\0" in text[:2]:
        raise InputError(f"{path} is not UTF-8 text (it starts with a zero byte, as UTF-16 may): save it as UTF-8")
    return text


def check_output(path: Path, text: Path | None, model_folders: list[Path]) -> None:
    """Refuses a path that cannot be written, or that is one of the inputs under any name."""
    try:
        if path.is_file():
            inputs = [text or Path(topics.__file__)]
            for folder in [] if _is_a_result(path) else model_folders:
                inputs += [Path(top, name) for top, _, names in os.walk(folder) for name in names]
            for each in inputs:
                if os.path.exists(each) and path.samefile(each):
                    raise InputError(f"--json {path} would overwrite the input {each}: choose another file")
        is_new = not path.exists()
        if not path.is_fifo():  # whose reader would take the close for the end
            path.open("a").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, record: dict[str, Any]) -> None:
    # JSON has no NaN or infinity, which a run that diverged has, so those become null.
    record = json.loads(json.dumps(record), parse_constant=lambda name: None)
    try:
        path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_a_result(path: Path) -> bool:
    """An earlier run's, which may lie in the model's folder without being part of the model."""
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(b'{\n  "model": ') and b'\n  "random_weights": ' in head
