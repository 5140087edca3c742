"""The manual covers every public name, and its signatures, names, paths and links are real."""

import argparse
import ast
import functools
import inspect
import math
import re
from pathlib import Path

import pytest

import fusedops
from fusedops import cli
from tests.support import manual
from tests.support.manual import PAGES, ROOT

# In a block with no label: a signature at the margin, and under it what the function computes, indented.
ENTRY = re.compile(r"^([\w.]+)\(((?:.|,\n)*)\)\n((?:    .*\n)+)", re.MULTILINE)
ENTRIES = {
    name: (parameters, body)
    for page in PAGES
    for block in manual.blocks(page)
    if not block.kind
    for name, parameters, body in ENTRY.findall(block.text)
}
FUNCTIONS = [name for name in fusedops.__all__ if inspect.isfunction(getattr(fusedops, name))]
OPS = [name for name in FUNCTIONS if name != "portable_kernels"]


def resolve(name):
    return functools.reduce(getattr, name.removeprefix("fusedops.").split("."), fusedops)


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def bare(signature):
    return [(each.name, each.kind, each.default) for each in signature.parameters.values()]


def test_every_public_name_is_documented():
    pages = set(PAGES) - {"migrating", "benchmarks", "models"}
    words = {word for page in pages for span in spans(manual.prose(page)) for word in re.findall(r"\w+", span)}
    words |= {name.rpartition(".")[2] for name in ENTRIES}
    modules = fusedops, fusedops.autograd, fusedops.fp8, fusedops.nn, fusedops.optim
    assert not {name for module in modules for name in module.__all__} - words
    assert not {*OPS, "patch", "unpatch", *(f"nn.{name}" for name in fusedops.nn.__all__)} - ENTRIES.keys()
    assert set(fusedops.ACTIVATIONS) <= set(spans(manual.prose("ops")))


@pytest.mark.parametrize("name", ENTRIES)
def test_signatures_are_the_real_ones(name):
    names = {"math": math, "KernelConfig": fusedops.KernelConfig, "Format": fusedops.fp8.Format}
    documented = eval(f"lambda {' '.join(ENTRIES[name][0].split())}: None", names)
    assert bare(inspect.signature(documented)) == bare(inspect.signature(resolve(name)))


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_a_formula_and_shapes(name):
    body = ENTRIES[name][1]
    assert " = " in body
    shaped = {each for names in re.findall(r"((?:\w+, )*\w+): \[", body) for each in names.split(", ")}
    source = ast.parse(inspect.getsource(resolve(name))).body[0].args
    arrays = {each.arg for each in source.args + source.kwonlyargs if "Array" in ast.unparse(each.annotation)}
    assert arrays and arrays <= shaped


def test_every_command_and_option_is_documented(monkeypatch):
    parsers = []

    def stop(parser, argv):
        parsers.append(parser)
        raise SystemExit

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    with pytest.raises(SystemExit):
        cli.main([])
    (commands,) = (action.choices for action in parsers[0]._actions if action.choices)
    helps = "".join(parser.format_help() for parser in [parsers[0], *commands.values()])
    text = PAGES["cli"].read_text()
    assert set(re.findall(r"^## `fusedops (\w+)`", text, re.MULTILINE)) == commands.keys()
    assert set(re.findall(r"--\w[\w-]*", text)) == set(re.findall(r"--\w[\w-]*", helps)) - {"--help"}


def test_our_side_of_the_migration_tables_exists():
    rows = [line.split(" | ") for line in manual.prose("migrating").splitlines() if line.startswith("| `")]
    assert rows
    for row in rows:
        assert spans(row[1]), row
        for span in spans(row[1]):
            ours, call = resolve(span.partition("(")[0]), ast.parse(span, mode="eval").body
            if isinstance(call, ast.Call):
                inspect.signature(ours).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("page", PAGES)
def test_dotted_names_and_paths_exist(page):
    for span in spans(manual.prose(page)):
        if dotted := re.match(r"fusedops(\.\w+)+(?=$|\()", span):
            resolve(dotted[0])
        elif re.fullmatch(r"(benchmarks|csrc|cuda|docs|examples|fusedops|tests)/[\w./]*", span):
            # The package may be an installed one, away from the tree.
            root = Path(fusedops.__file__).parents[1] if span.startswith("fusedops/") else ROOT
            assert (root / span).exists(), span


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]+`", "", manual.prose(page)))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in links(page):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.stem), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert {Path(path).stem for path, _ in links("README")} >= PAGES.keys() - {"README"}
