"""Questions about a syntax tree, and edits to one."""

import ast
from collections.abc import Iterator
from typing import TypeGuard


def blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Not those of `try` and `with`, after which a variable could be read although an exception cut a site short."""
    yield block
    for statement in block:
        if isinstance(statement, ast.If):
            yield from blocks(statement.body)
            yield from blocks(statement.orelse)


def exposures(definition: ast.FunctionDef) -> list[ast.Name]:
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


def has_walrus(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(tree))


def statements(text: str, place: ast.AST, *parts: ast.expr) -> list[ast.stmt]:
    """`text`, at the position of `place`, with one of `parts` for each `...`."""
    tree = ast.parse(text)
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
