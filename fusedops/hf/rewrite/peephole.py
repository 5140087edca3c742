"""Rewrites of a few neighbouring statements of a forward, into calls of the helpers in layer/joins.py.

Each rule moves work only past statements that cannot see the difference. Whether a call is then joined is the
helper's decision: otherwise it does what the statements did. A statement is inert if it only assigns variables from
projections, norms, reshapes and arithmetic, so that work can move past it.
"""

import ast
from collections import Counter
from collections.abc import Collection
from types import CodeType
from typing import Any, NamedTuple, TypeGuard

from fusedops.hf.rewrite.syntax import (
    blocks,
    exposures,
    expression,
    has_walrus,
    is_name,
    match_names,
    mentions,
    replace,
    statements,
)

HELPERS = "_fusedops_joins"  # the global through which rewritten code reaches them

_DEFERRED = "_fusedops_deferred_"  # before a variable's name: what `defer_norm` returned for it
SEE_LOCALS = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_RESHAPES = {"view", "reshape", "transpose", "unflatten", "contiguous", "size"}
_SIMPLE = (ast.Name, ast.Constant, ast.Attribute, ast.Tuple, ast.Starred, ast.Subscript, ast.Slice, ast.keyword)
_ARITHMETIC = (ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator)
# How Llama's attention starts, and with norms Qwen3's. Each name in capitals stands for any one name.
_QKV_ROPE = """
Q = {}.transpose(1, 2)
K = {}.transpose(1, 2)
V = SELF.V_PROJ(X).view(SHAPE).transpose(1, 2)
COS, SIN = TABLES
Q, K = ROTATION(Q, K, COS, SIN)
"""
_HEADS = "SELF.Q_PROJ(X).view(SHAPE)", "SELF.K_PROJ(X).view(SHAPE)"
_NORMED_HEADS = f"SELF.Q_NORM({_HEADS[0]})", f"SELF.K_NORM({_HEADS[1]})"
_QKV_ROPE_JOINED = """
_fusedops_qkv = {helpers}.qkv_rope({ROTATION}, {X}, {SHAPE}, {TABLES}, [{projections}], [{norms}], {lookup})
if _fusedops_qkv is not None:
    {Q}, {K}, {V} = _fusedops_qkv
    {COS}, {SIN} = {TABLES}
del _fusedops_qkv
"""
_LOOKUP = "REGISTRY.get_interface(SELF.config._attn_implementation, DEFAULT)"
LEAST_PROJECTIONS = 3  # Two would be an MLP's gate and up, which its own patch fuses.


class Children(NamedTuple):
    """The names of a module's children that the rules may involve."""

    norms: frozenset[str]  # patched as RMSNorms
    projections: frozenset[str]
    share_input: bool  # whether projections of one input are to be joined
    may_adapt: bool  # whether projections are to be called through the helper that fuses their adapters
    experts: frozenset[str]  # patched as stacked experts, which are always called through such a helper


def rewrite(
    definition: ast.FunctionDef, code: CodeType, children: Children, rotations: Collection[str], attends: bool
) -> tuple[Counter[str], list[tuple[str, ...]]]:
    """Edits `definition`, whose code is `code`, counts the sites, and names the projections of each `qkv` site.

    `rotations` names the fused global functions. With `attends`, the attention function that it looks up may be ours.
    """
    if not code.co_argcount or SEE_LOCALS.intersection(code.co_names):
        return Counter(), []
    rules = _Rules(definition, code, children, rotations)
    if any(not isinstance(name.ctx, ast.Load) for name in mentions(definition, rules.self_name)):
        return Counter(), []
    if attends:
        rules.lookups = {each: rules.lookup(definition.body[index:]) for index, each in enumerate(definition.body)}
    for index in reversed(range(len(definition.body))):
        rules.qkv_rope(definition.body, index)
        if attends and children.may_adapt:
            rules.attention_output(definition.body, index)
    for block in list(blocks(definition.body)):
        # Projections last: the statements that they leave are no longer inert.
        for rule in (rules.add_norm, rules.residual_norm, rules.norm_rope, rules.projections):
            index = 0
            while index < len(block):
                rule(block, index)
                index += 1
    rules.adapters(definition)
    return rules.sites, rules.shared_inputs


class _Rules:
    """Each rule tries the statements that start at `block[index]`."""

    def __init__(self, definition: ast.FunctionDef, code: CodeType, children: Children, rotations: Collection[str]):
        self.children = children
        self.rotations = rotations
        self.self_name = code.co_varnames[0]
        # An inner function could read or rebind a variable between two statements.
        self.private = set(code.co_varnames) - set(code.co_cellvars)
        self.variables = {*code.co_varnames, *code.co_cellvars}
        arguments = {each.arg for each in ast.walk(definition.args) if isinstance(each, ast.arg)}
        names = [each for each in ast.walk(definition) if isinstance(each, ast.Name)]
        stored = {each.id for each in names if not isinstance(each.ctx, ast.Load)}
        self.parameters = (self.private & arguments) - stored  # those that keep the caller's values
        self.exposures = exposures(definition)
        self.lookups: dict[ast.stmt, str] = {}  # what `lookup` found before any statement was rewritten
        self.sites: Counter[str] = Counter()
        self.shared_inputs: list[tuple[str, ...]] = []

    def add_norm(self, block: list[ast.stmt], index: int) -> None:
        """x = a + b; r = x; y = self.norm(x), with or without r.

        Backward reads the sum, and a hook on it would miss the norm's gradient, so later code may only use it
        in arithmetic.
        """
        match block[index]:
            case ast.Assign([ast.Name(x)], ast.BinOp(a, ast.Add(), b)) if x in self.private:
                r = self._alias(block, index + 1, x)
                last = index + (1 if r is None else 2)
                if (found := self._norm_of(block, last, x)) is None or has_walrus(block[index]):
                    return
                y, norm = found
                kept = [name for name in (x, r) if name is not None and name != y]
                if kept and self._stay_hidden(kept, block[last]):
                    text = f"{y}, {kept[0]} = {HELPERS}.add_norm(..., ..., ..., {self._reader(block, last + 1, y)})"
                    text += "".join(f"; {name} = {kept[0]}" for name in kept[1:])
                    block[index : last + 1] = statements(text, block[last], a, b, norm)
                    self.sites["add_norm"] += 1

    def residual_norm(self, block: list[ast.stmt], index: int) -> None:
        """r = x; y = self.norm(x). Then r is a view of x, so later code may only use either in arithmetic."""
        match block[index]:
            case ast.Assign([ast.Name(r)], ast.Name(x)) if self.private.issuperset((x, r)):
                if (found := self._norm_of(block, index + 1, x)) is None or r in (x, found[0]):
                    return
                if self._stay_hidden({r, x} - {found[0]}, block[index + 1]):
                    reader = self._reader(block, index + 2, found[0])
                    text = f"{found[0]}, {r} = {HELPERS}.residual_norm({x}, ..., {reader})"
                    block[index : index + 2] = statements(text, block[index + 1], found[1])
                    self.sites["residual_norm"] += 1

    def qkv_rope(self, block: list[ast.stmt], index: int) -> None:
        """The statements of `_QKV_ROPE`. They stay for the calls that cannot be joined, and get the other rules."""
        steps = block[index : index + 5]
        names = match_names(_QKV_ROPE.format(*_HEADS), steps) or match_names(_QKV_ROPE.format(*_NORMED_HEADS), steps)
        if names is None or names["SELF"] != self.self_name or names["ROTATION"] not in self.rotations:
            return
        variables = [names[key] for key in ("Q", "K", "V", "COS", "SIN", "X", "SHAPE", "TABLES")]
        projections, norms = ([name for key, name in names.items() if key.endswith(end)] for end in ("_PROJ", "_NORM"))
        if not self.children.share_input or len(self.private.intersection(variables)) < len(variables):
            return
        if self.children.projections.issuperset(projections) and self.children.norms.issuperset(norms):
            calls = [", ".join(f"{self.self_name}.{name}" for name in each) for each in (projections, norms)]
            lookup = self.lookups.get(steps[-1], "None")
            text = _QKV_ROPE_JOINED.format(
                helpers=HELPERS, projections=calls[0], norms=calls[1], lookup=lookup, **names
            )
            joined: list[Any] = statements(text, steps[0])
            joined[1].orelse = steps
            block[index : index + 5] = joined

    def attention_output(self, block: list[ast.stmt], index: int) -> None:
        """y, w = attend(...); y = y.reshape(...).contiguous(); y = self.o_proj(y), with or without `contiguous`.

        The last two statements stay for the calls that are not joined.
        """
        match block[index : index + 3]:
            case [
                ast.Assign([ast.Tuple([ast.Name(y), ast.Name(w)])], ast.Call(ast.Name(attend)) as call),
                ast.Assign([reshaped], value),
                ast.Assign([projected], layer),
            ] if self._calls(layer, self.children.projections) and y != w and not has_walrus(call):
                results = [reshaped, projected, layer.args[0]]
            case _:
                return
        match value:
            case ast.Call(ast.Attribute(inner, "contiguous"), [], []):
                value = inner
        match value:
            case ast.Call(ast.Attribute(source, "reshape" | "view"), sizes, []) if self.private.issuperset((y, attend)):
                shape = ast.Tuple(sizes, ast.Load())
            case _:
                return
        if not all(is_name(each, y) for each in (source, *results)) or not self._is_fixed(shape, {y, w}):
            return
        text = f"({y}, {w}), _fusedops_is_output = {HELPERS}.attend({attend}, ({ast.unparse(shape)}, ...))"
        joined: list[Any] = statements(f"{text}\nif not _fusedops_is_output: pass", block[index], layer.func)
        joined[0].value.args += call.args
        joined[0].value.keywords = call.keywords
        joined[1].body = block[index + 1 : index + 3]
        block[index : index + 3] = joined

    def norm_rope(self, block: list[ast.stmt], index: int) -> None:
        """q, k = rotation(q, k, ...), where q and k were last seen leaving a norm. The norms are put off until here."""
        match block[index]:
            case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Call(ast.Name(rotation)) as call):
                arguments = call.args
            case _:
                return
        if rotation not in self.rotations or q == k or not self.private.issuperset((q, k)) or len(arguments) < 2:
            return
        rest = [*arguments[2:], *call.keywords]
        if not (is_name(arguments[0], q) and is_name(arguments[1], k) and all(map(self._is_inert, rest))):
            return
        if any(mentions(node, name) for node in rest for name in (q, k)):
            return
        q_norm, k_norm = self._last_norm(block, index, q), self._last_norm(block, index, k)
        if q_norm is None or k_norm is None:
            return
        for name, (statement, norm) in ((q, q_norm), (k, k_norm)):
            # The walrus keeps this one statement, whose parts run in their old order.
            text = f"({_DEFERRED}{name} := {HELPERS}.defer_norm(..., ..., {self._source(block, statement, norm)}))[0]"
            replace(statement, norm, expression(text, norm, norm.func, norm.args[0]))
        deferred = f"{_DEFERRED}{q}, {_DEFERRED}{k}"
        lookup = self.lookups.get(block[index], "None")
        text = f"{q}, {k} = {HELPERS}.norm_rope({rotation}, {lookup}, {deferred}); del {deferred}"
        joined: list[Any] = statements(text, block[index])
        joined[0].value.args += arguments
        joined[0].value.keywords = call.keywords
        block[index : index + 1] = joined
        self.sites["norm_rope"] += 1

    def projections(self, block: list[ast.stmt], index: int) -> None:
        """q = f(self.q_proj(x)); k = g(self.k_proj(x)); v = h(self.v_proj(x))."""
        first = self._projection_calls(block[index]) if self.children.share_input else []
        if not first or (x := first[0][1]) not in self.private:
            return
        calls: list[tuple[int, ast.Call]] = []
        for at in range(index, len(block)):
            statement = block[at]
            if not self._is_inert_statement(statement):
                break
            # No projection may overtake another, since their adapters' dropouts draw in turn.
            found = [node for node in ast.walk(statement.value) if self._calls(node, self.children.projections)]
            if not all(is_name(call.args[0], x) for call in found):
                break
            calls += [(at, call) for call in sorted(found, key=lambda call: (call.lineno, call.col_offset))]
            if any(mentions(target, x) for target in statement.targets):
                break
        if len(calls) < LEAST_PROJECTIONS:
            return
        for place, (at, call) in enumerate(calls):
            text = f"... if _fusedops_projected is None else _fusedops_projected[{place}]"
            replace(block[at], call, expression(text, call, call))
        last = calls[-1][0]
        block[last + 1 : last + 1] = statements("del _fusedops_projected", block[last])
        modules = ", ".join(ast.unparse(call.func) for _, call in calls)
        text = f"_fusedops_projected = {HELPERS}.project({x}, {modules})"
        block[index:index] = statements(text, block[index])
        self.sites["qkv"] += 1
        self.shared_inputs.append(tuple(ast.unparse(call.func).partition(".")[2] for _, call in calls))

    def adapters(self, definition: ast.FunctionDef) -> None:
        """self.projection(x) and self.experts(...), wherever they stand."""
        for node in [each for each in ast.walk(definition) if isinstance(each, ast.Call)]:
            if self.children.may_adapt and self._calls(node, self.children.projections):
                helper = "linear"
            elif isinstance(child := node.func, ast.Attribute) and is_name(child.value, self.self_name):
                helper = "experts" if child.attr in self.children.experts else ""
            else:
                continue
            if helper:
                node.func, node.args = expression(f"{HELPERS}.{helper}", node), [node.func, *node.args]
                self.sites["lora"] += 1

    def _reader(self, block: list[ast.stmt], index: int, y: str) -> str:
        """The text for a `Reader` of y, if `block[index]` gives y to one child and then rebinds it; or for None."""
        match block[index : index + 1]:
            case [ast.Assign([target], ast.Call(ast.Attribute(owner) as child, args, keywords) as call)]:
                assigned = target.elts if isinstance(target, ast.Tuple) else [target]
            case _:
                return "None"
        parts = [*assigned, *args, *(each.value for each in keywords)]
        if not is_name(owner, self.self_name) or not all(isinstance(each, ast.Name | ast.Constant) for each in parts):
            return "None"
        if len(mentions(call, y)) != 1 or not any(is_name(each, y) for each in assigned):
            return "None"
        places: list[str | None] = [None for each in args[:1] if is_name(each, y)]
        places += [each.arg for each in keywords if each.arg and is_name(each.value, y)]
        return f"({ast.unparse(child)}, {places[0]!r})" if places else "None"

    def lookup(self, ending: list[ast.stmt]) -> str:
        """The text for a `Lookup`, if these last statements of the forward give q and k only to attention; or for None.

        They are `q, k = ...`, perhaps `if cache is not None`, the lookup of the attention function, and its call.
        """
        match ending:
            case [ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])]), *rest] if self.private.issuperset((q, k)):
                conditions = ["True"]
            case _:
                return "None"
        match rest[:1]:
            case [ast.If(ast.Compare(ast.Name(cache), [ast.IsNot()], [ast.Constant(None)]), _, [])] if (
                cache in self.parameters
            ):
                conditions, rest = [f"{cache} is None"], rest[1:]
        match rest[:2]:
            case [
                ast.Assign([ast.Name(attend)], found) | ast.AnnAssign(ast.Name(attend), _, ast.expr() as found),
                ast.Assign(_, ast.Call(function, [_, first, second, *_], keywords)),
            ] if is_name(function, attend) and is_name(first, q) and is_name(second, k):
                names = match_names(_LOOKUP, [ast.Expr(found)])
            case _:
                return "None"
        if names is None or names["SELF"] != self.self_name or self.variables & {names["REGISTRY"], names["DEFAULT"]}:
            return "None"
        if sum(len(mentions(statement, name)) for statement in rest for name in (q, k)) != 2:
            return "None"
        for keyword in keywords:  # SDPA's function masks such a bias with the least value of k's dtype.
            if keyword.arg is None and isinstance(keyword.value, ast.Name) and keyword.value.id in self.parameters:
                conditions.append(f"'position_bias' not in {keyword.value.id}")
            elif keyword.arg in (None, "position_bias"):
                return "None"
        return "({REGISTRY}, {SELF}, {DEFAULT})".format(**names) + f" if {' and '.join(conditions)} else None"

    def _is_fixed(self, node: ast.AST, assigned: set[str]) -> bool:
        """Whether `node` has the same value before a call as after it, when only these variables are assigned."""
        kinds = (ast.Name, ast.Constant, ast.Tuple, ast.Starred, ast.Load, *_ARITHMETIC)
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        return all(isinstance(each, kinds) for each in ast.walk(node)) and names <= self.private - assigned

    def _stay_hidden(self, names: Collection[str], last: Any) -> bool:
        """Whether these variables are nothing but operands after the statement `last`, which is in no loop."""
        end = last.end_lineno, last.end_col_offset
        return all((node.lineno, node.col_offset) < end for node in self.exposures if node.id in names)

    def _source(self, block: list[ast.stmt], statement: ast.Assign, norm: ast.Call) -> str:
        """The text for the projection whose result only `norm` reads, or for None."""
        value = norm.args[0]
        if isinstance(value, ast.Name) and is_name(statement.targets[0], value.id):
            match [each for each in block[: block.index(statement)] if mentions(each, value.id)][-1:]:
                case [ast.Assign([target], earlier)] if is_name(target, value.id):
                    value = earlier
        call = self._projection_in(value)
        return "None" if call is None else ast.unparse(call.func)

    def _alias(self, block: list[ast.stmt], index: int, x: str) -> str | None:
        match block[index : index + 1]:
            case [ast.Assign([ast.Name(r)], value)] if is_name(value, x) and r != x and r in self.private:
                return r
        return None

    def _norm_of(self, block: list[ast.stmt], index: int, x: str) -> tuple[str, ast.expr] | None:
        match block[index : index + 1]:
            case [ast.Assign([ast.Name(y)], value)] if y in self.private and self._calls(value, self.children.norms):
                return (y, value.func) if is_name(value.args[0], x) else None
        return None

    def _last_norm(self, block: list[ast.stmt], index: int, name: str) -> tuple[ast.Assign, ast.Call] | None:
        """The norm whose result `name` holds at `block[index]`, if nothing but `.transpose(1, 2)` has read it."""
        for statement in reversed(block[:index]):
            if not self._is_inert_statement(statement):
                return None
            if not mentions(statement, name):
                continue
            value = statement.value
            match value:
                case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
                    value = inner
            if len(statement.targets) != 1 or not is_name(statement.targets[0], name):
                return None
            if self._calls(value, self.children.norms):
                return statement, value
            if value is statement.value or not is_name(value, name):
                return None
        return None

    def _projection_calls(self, statement: ast.stmt) -> list[tuple[ast.Call, str]]:
        if not self._is_inert_statement(statement):
            return []
        calls = [node for node in ast.walk(statement.value) if self._calls(node, self.children.projections)]
        return [(call, call.args[0].id) for call in calls if isinstance(call.args[0], ast.Name)]

    def _calls(self, node: ast.AST, children: Collection[str]) -> TypeGuard[ast.Call]:
        """Whether `node` is self.child(x)."""
        match node:
            case ast.Call(ast.Attribute(owner, child), [argument], []) if not isinstance(argument, ast.Starred):
                return is_name(owner, self.self_name) and child in children
        return False

    def _is_inert_statement(self, statement: ast.stmt) -> TypeGuard[ast.Assign]:
        """An assignment to variables that writes to no tensor, and always evaluates all of its parts."""
        if not isinstance(statement, ast.Assign):
            return False
        targets = (node for target in statement.targets for node in ast.walk(target))
        to_variables = all(isinstance(node, ast.Name | ast.Tuple | ast.Store) for node in targets)
        return to_variables and self._is_inert(statement.value)

    def _is_inert(self, node: ast.AST) -> bool:
        match node:
            case ast.NamedExpr(ast.Name(name), ast.Call(_, arguments)) if name.startswith(_DEFERRED):
                return all(map(self._is_inert, arguments))
            case ast.Call(ast.Attribute(owner, method)) if not is_name(owner, self.self_name):
                allowed = method in _RESHAPES
            case ast.Call(ast.Attribute(), [argument], []) if self._projection_in(argument):
                allowed = True  # Whatever the child is, it is given only a new tensor.
            case ast.Call():
                allowed = self._calls(node, self.children.norms | self.children.projections)
            case _:
                allowed = isinstance(node, (*_SIMPLE, *_ARITHMETIC, ast.Load))
        return allowed and all(map(self._is_inert, ast.iter_child_nodes(node)))

    def _projection_in(self, node: ast.AST) -> ast.Call | None:
        """The call of a projection, if `node` is its result, perhaps reshaped."""
        match node:
            case ast.Call(ast.Attribute(owner, method)) if method in _RESHAPES:
                return self._projection_in(owner)
        return node if self._calls(node, self.children.projections) else None
