"""Follows a convolution's result through a mixer's source, up to the delta rule.

Backward may convolve again only if no unknown code was given that result, since a write through `.data` or a raw
pointer leaves no trace in its version.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from fusedops.hf.core import UnrecognisedError, probe
from fusedops.hf.mixer.fused_function import FusedFunction
from fusedops.hf.rewrite.peephole import SEE_LOCALS
from fusedops.hf.rewrite.syntax import Source, exposures

_READS = {"transpose", "view", "reshape", "unflatten", "contiguous", "split", "tensor_split", "repeat_interleave"}
_EXPOSED = "<unknown code>"


def is_private(body: FunctionType, found: Mapping[str, Any]) -> bool:
    """`found` has the fused functions that `body` calls, and the helpers that reach one."""
    with suppress(UnrecognisedError), probe.failures_as_unrecognised():
        _Flow(body, found)
        return True
    return False


class _Flow:
    """Raises unless each of `found` is called directly, and before unknown code has had an earlier one's result."""

    def __init__(self, function: FunctionType, found: Mapping[str, Any]) -> None:
        self.found, code = found, function.__code__
        self.private = set(code.co_varnames) - set(code.co_cellvars)
        self.holders = {_EXPOSED} if SEE_LOCALS.intersection(code.co_names) else set()  # of a result or a view of it
        self._run(Source(function).definition.body)

    def _run(self, block: list[ast.stmt]) -> None:
        for statement in block:
            match statement:
                case ast.If(test, body, orelse):
                    self._expose(test)
                    other = self.holders.copy()
                    self._run(body)
                    self.holders, other = other, self.holders
                    self._run(orelse)
                    self.holders |= other
                case ast.Assign([ast.Tuple(targets)] | targets, value):
                    if self._is_result(value):
                        names = [ast.unparse(each) for each in targets]
                        self.holders.update(names if self.private.issuperset(names) else [_EXPOSED])
                    self._expose(*targets)
                case ast.Return(ast.expr() as value):
                    self._is_result(value)
                case _:
                    self._expose(statement)

    def _is_result(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name) if name in self.holders:
                return True
            case ast.Call(ast.Name(name), args, keywords) if name in self.found:
                callee = self.found[name]
                if any([self._is_result(each) for each in (*args, *(x.value for x in keywords))]):
                    self.holders |= set() if isinstance(callee, FusedFunction) else {_EXPOSED}
                if _EXPOSED in self.holders:
                    raise UnrecognisedError("unknown code may have written to the result")
                if not isinstance(callee, FusedFunction):
                    self.holders |= _Flow(callee.function, callee.found).holders & {_EXPOSED}
                return True
            case ast.Call(ast.Attribute(ast.Name("torch"), name), [x, *args], keywords) | ast.Call(
                ast.Attribute(x, name), args, keywords
            ) if name in _READS:
                is_result = self._is_result(x)
                self._expose(*args, *keywords)
                return is_result
            case ast.Subscript(x, index):
                is_result = self._is_result(x)
                self._expose(index)
                return is_result
            case ast.Attribute(x, "mT"):
                return self._is_result(x)
        self._expose(node)
        return False

    def _expose(self, *nodes: ast.AST) -> None:
        names = {each.id for node in nodes for each in exposures(node)}
        if not names.isdisjoint(self.found):
            raise UnrecognisedError("a fused function is called where its result cannot be followed")
        if not names.isdisjoint(self.holders):
            self.holders.add(_EXPOSED)
