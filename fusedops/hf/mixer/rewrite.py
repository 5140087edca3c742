"""Rewrites the statements around a convolution and a delta rule into calls of passes.py."""

import ast
from collections.abc import Collection, Mapping
from types import CodeType

from fusedops.hf.rewrite.peephole import SEE_LOCALS
from fusedops.hf.rewrite.syntax import blocks, expression, is_name, mentions, replace

PASSES = "_fusedops_passes"  # the global through which rewritten code reaches them

# For a global function: the positions of the arguments that may be a `Deferred`.
Takers = Mapping[str, Collection[int]]


def rewrite(definition: ast.FunctionDef, code: CodeType, takers: Takers, deferred: Collection[str] = ()) -> bool:
    """Edits `definition`, and says whether it did. The parameters in `deferred` may arrive as a `Deferred`."""
    variables, before = deferrable(definition, code, takers), ast.dump(definition)
    harmless, held = _taken(definition, code, takers), set(deferred)
    for statement in [each for block in blocks(definition.body) for each in block]:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in variables:
                match value:
                    case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
                        harmless += [inner] if is_name(inner, name) else []
                        value = inner
                if (call := _deferring(value)) is not None:
                    replace(statement, value, call)
                    held.add(name)
    for node in list(ast.walk(definition)):
        match node:
            case ast.Attribute(value, "shape"):
                harmless.append(value)
            case ast.Name(name, ast.Load()) if name in held and node not in harmless:
                replace(definition, node, _call("made", ast.copy_location(ast.Name(name, ast.Load()), node)))
    for node in reversed(list(ast.walk(definition))):  # inner ones first
        if (call := _cheaper(node, definition)) is not None:
            replace(definition, node, call)
    return ast.dump(definition) != before


def deferrable(definition: ast.FunctionDef, code: CodeType, takers: Takers) -> set[str]:
    """The variables that are given to a taker, and whose every other use is a read that can make their value."""
    if SEE_LOCALS.intersection(code.co_names):
        return set()
    names = {each.id for each in _taken(definition, code, takers) if isinstance(each, ast.Name)}
    updated = [each.target for each in ast.walk(definition) if isinstance(each, ast.AugAssign)]
    private = set(code.co_varnames) - set(code.co_cellvars)
    return {name for name in names & private if not any(is_name(each, name) for each in updated)}


def _taken(definition: ast.FunctionDef, code: CodeType, takers: Takers) -> list[ast.expr]:
    found: list[ast.expr] = []
    for node in ast.walk(definition):
        match node:
            case ast.Call(ast.Name(name), args) if name in takers and name not in (
                *code.co_varnames,
                *code.co_cellvars,
            ):
                if not any(isinstance(each, ast.Starred) for each in args):
                    found += [each for at, each in enumerate(args) if at in takers[name]]
    return found


def _deferring(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(x, "repeat_interleave"), [times], [ast.keyword("dim", ast.Constant(2))]):
            return _call("repeat_heads", x, times)
        case ast.Call(ast.Attribute(_, "cat") as cat, [ast.List([_, *_]) | ast.Tuple([_, *_]) as parts], [dim]) if (
            _is_last(dim)
        ):
            return _call("join_channels", cat, parts)
    return None


def _cheaper(node: ast.AST, definition: ast.FunctionDef) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(_, "split") as split, [x, ast.List() as widths], [dim]) if _is_last(dim):
            return _call("split_channels", split, x, widths)
        case ast.Call(
            ast.Attribute(_, "tensor_split") as split, [x, ast.List([end])], [ast.keyword("dim", ast.Constant(1))]
        ):
            return _call("split_tokens", split, x, end)
        case ast.Call(ast.Attribute(_, "cat") as cat, [ast.Name(name) as parts], [ast.keyword("dim", axis)]) if (
            _only_collects(definition, name)
        ):
            return _call("join_results", cat, parts, axis)
        case ast.Subscript(
            x,
            ast.Tuple(
                [
                    ast.Slice(None, None, None),
                    ast.Slice(None, None, None),
                    ast.Slice(ast.UnaryOp(ast.USub(), count), None, None),
                ]
            ),
            ast.Load(),
        ):
            return _call("last_tokens", x, count)
        case ast.BinOp(
            ast.UnaryOp(
                ast.USub(), ast.Call(ast.Attribute(ast.Call(ast.Attribute(rate, "float"), [], []), "exp"), [], [])
            ),
            ast.Mult(),
            ast.Call(
                ast.Attribute(_, "softplus") as softplus,
                [ast.BinOp(ast.Call(ast.Attribute(x, "float"), [], []), ast.Add(), bias)],
                [],
            ),
        ):
            return _call("decay", softplus, rate, x, bias)
    return None


def _is_last(keyword: ast.keyword) -> bool:
    return ast.unparse(keyword) == "dim=-1"


def _only_collects(definition: ast.FunctionDef, name: str) -> bool:
    """Whether the list is read once, and otherwise only gets results of calls that nothing else reads."""
    others = len(mentions(definition, name))
    for node in ast.walk(definition):
        match node:
            case ast.Assign([target], ast.List([])) if is_name(target, name):
                others -= 1
            case ast.Call(ast.Attribute(owner, "append"), [ast.Name(item)]) if is_name(owner, name):
                others -= len(mentions(definition, item)) == 2 and _is_a_result(definition, item)
    return others == 1


def _is_a_result(definition: ast.FunctionDef, name: str) -> bool:
    assignments = [each for each in ast.walk(definition) if isinstance(each, ast.Assign)]
    of_calls = [
        each for each in assignments if isinstance(each.value, ast.Call) and isinstance(each.value.func, ast.Name)
    ]
    return any(len(each.targets) == 1 and mentions(each.targets[0], name) for each in of_calls)


def _call(helper: str, *arguments: ast.expr) -> ast.expr:
    return expression(f"{PASSES}.{helper}({', '.join(['...'] * len(arguments))})", arguments[0], *arguments)
