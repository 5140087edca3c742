"""Other packages' failures, and their absence, as one line each."""

import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fusedops.cli import memory
from fusedops.cli.results import InputError


def require(what: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{what} needs {' and '.join(missing)}: pip install {' '.join(missing)}")


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """transformers, the hub's client and the file formats each have exceptions of their own, many lines long."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenPipeError | InputError) or memory.ran_out(error):
            raise
        detail = first_line(error)
        if isinstance(cause := error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            detail += f" It must be JSON in UTF-8 with no byte-order mark: {cause}"
        raise InputError(f"cannot {what}: {detail}") from error


def first_line(error: Exception) -> str:
    """And the next too, if the first only announces it."""
    return re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0] or type(error).__name__
