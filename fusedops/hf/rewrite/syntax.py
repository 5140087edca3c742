"""A live function's syntax tree: reading it, questions about it, and edits to it."""

import ast
import functools
import gc
import linecache
import re
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypeGuard

from fusedops.hf.core import UnrecognisedError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STALE = "its source is missing, or is not what runs"
_parsing = threading.RLock()


def _parse(text: str) -> ast.Module:
    """Before Python 3.11.8 and 3.12.2, a parse fails if another starts within it. Only a collection lets one in."""
    with _parsing:
        collects = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(text)
        finally:
            if collects:
                gc.enable()


class Source:
    """Edit `definition`, then `compile`. The file may have changed since import, so it must give the live code."""

    def __init__(self, function: FunctionType) -> None:
        self.live = function.__code__
        # The whole file, since imports, `__future__` and the enclosing scopes all bear on a function's bytecode.
        self.file = _parse("".join(linecache.getlines(self.live.co_filename, function.__globals__)))
        line = self.live.co_firstlineno
        self.file.body = [
            node
            for node in self.file.body
            if not isinstance(node, _DEFINITIONS) or _first_line(node) <= line <= (node.end_lineno or line)
        ]
        found = [
            node for node in ast.walk(self.file) if isinstance(node, ast.FunctionDef) and _first_line(node) == line
        ]
        if not found or self.compile() != self.live:
            raise UnrecognisedError(_STALE)
        self.definition = found[0]

    def compile(self) -> CodeType:
        """Nothing is executed. The code keeps the file's name and line numbers."""
        pending = [compile(self.file, self.live.co_filename, "exec", dont_inherit=True)]
        while pending:
            code = pending.pop()
            if (code.co_name, code.co_firstlineno) == (self.live.co_name, self.live.co_firstlineno):
                return code
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        raise UnrecognisedError(_STALE)


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """The statement lists to rewrite. Not in `try` or `with`, where code could go on after half of a rewrite ran."""
    yield block
    for statement in block:
        if isinstance(statement, ast.If):
            yield from blocks(statement.body)
            yield from blocks(statement.orelse)


def exposures(definition: ast.AST) -> list[ast.Name]:
    """The uses of variables that may write to them or hand them on: all but as an operand of arithmetic."""
    harmless: set[ast.AST] = set()
    written: list[ast.Name] = []
    for node in ast.walk(definition):
        match node:
            case ast.BinOp(left, _, right):
                harmless |= {left, right}
            case ast.AugAssign(target, _, value):
                written += [target] if isinstance(target, ast.Name) else []
                harmless.add(value)
            case ast.Attribute(value, "shape" | "dtype" | "device"):
                harmless.add(value)
    reads = [node for node in ast.walk(definition) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return written + [node for node in reads if node not in harmless]


def mentions(tree: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if is_name(node, name)]


def is_name(node: ast.AST, name: str) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and node.id == name


def match_names(pattern: str, block: list[ast.stmt]) -> dict[str, str] | None:
    """If `block` is the code `pattern` with a name for each word in capitals: those names, in the order of the text."""
    kinds, wanted = _parsed(pattern)
    if [type(each) for each in block] != kinds:  # which spares most blocks the slow `unparse`
        return None
    found = _words(ast.Module(block, []))
    names: dict[str, str] = {}
    if len(wanted) != len(found):
        return None
    for word, actual in zip(wanted, found, strict=True):
        if actual != (names.setdefault(word, actual) if word.isupper() else word):
            return None
    return names


@functools.cache
def _parsed(pattern: str) -> tuple[list[type[ast.stmt]], list[str]]:
    tree = _parse(pattern)
    return [type(each) for each in tree.body], _words(tree)


def _words(tree: ast.AST) -> list[str]:
    return re.split(r"(\w+)", ast.unparse(tree))


def has_walrus(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(tree))


def statements(text: str, place: ast.AST, *parts: ast.expr) -> list[ast.stmt]:
    """`text`, at the position of `place`, with one of `parts` for each `...`."""
    tree = _parse(text)
    gaps = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value is ...]
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    for gap, part in zip(gaps, parts, strict=True):
        replace(tree, gap, part)
    return tree.body


def expression(text: str, place: ast.AST, *parts: ast.expr) -> ast.expr:
    (statement,) = statements(text, place, *parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def replace(tree: ast.AST, old: ast.AST, new: ast.AST) -> None:
    class Swap(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is old else self.generic_visit(node)

    Swap().visit(tree)
