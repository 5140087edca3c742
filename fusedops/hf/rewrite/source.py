"""A live function's syntax tree, and its code once that has been edited."""

import ast
import linecache
from types import CodeType, FunctionType

from fusedops.hf.core.probe import UnrecognisedError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Source:
    """Edit `definition`, then `compile`. The file may have changed since import, so it must give the live code."""

    def __init__(self, function: FunctionType) -> None:
        self.live = function.__code__
        # The whole file, since imports, `__future__` and the enclosing scopes all bear on a function's bytecode.
        self.file = ast.parse("".join(linecache.getlines(self.live.co_filename, function.__globals__)))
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
            raise UnrecognisedError("its source is missing, or is not what runs")
        self.definition = found[0]

    def compile(self) -> CodeType | None:
        """Nothing is executed. The code keeps the file's name and line numbers."""
        pending = [compile(self.file, self.live.co_filename, "exec", dont_inherit=True)]
        while pending:
            code = pending.pop()
            if (code.co_name, code.co_firstlineno) == (self.live.co_name, self.live.co_firstlineno):
                return code
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        return None


def _first_line(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))
