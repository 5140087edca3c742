"""The pages of the manual, and running their examples."""

import contextlib
import importlib.util
import io
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    kind: str  # what follows the opening fence
    text: str
    line: int  # of that fence
    output: str | None  # a `text` block that comes straight after it


def blocks(page):
    text = PAGES[page].read_text()
    fences = list(_FENCE.finditer(text))
    assert text.count("```") == 2 * len(fences), f"{page} has a fence that is indented or not closed"
    outputs = {fence.start(): fence[2] for fence in fences if fence[1] == "text"}
    return [
        Block(each[1], each[2], text.count("\n", 0, each.start()) + 1, outputs.get(each.end() + 2)) for each in fences
    ]


def examples(page):
    return [block for block in blocks(page) if block.kind in ("python", "python gpu")]


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def missing_packages(block, optional):
    """Those of `optional` that the block imports and that are not installed."""
    imported = re.findall(r"^(?:import|from) (\w+)", block.text, re.MULTILINE)
    return [name for name in imported if name in optional and importlib.util.find_spec(name) is None]


def run(page, block, namespace):
    """Tracebacks show the page's own lines. What the block prints must be the output that the page shows, if any."""
    code = compile("\n" * block.line + block.text, str(PAGES[page]), "exec")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    assert block.output in (None, printed.getvalue()), f"{page}, line {block.line}, printed:\n{printed.getvalue()}"
