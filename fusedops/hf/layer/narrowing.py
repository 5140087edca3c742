"""When a norm or a rotation may write autocast's dtype: if all that reads its result would round it to that first.

A tracer keeps the casts, since a compiler places them by itself.
"""

import ast
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.arrays.torch import DIRECT, backend_of
from fusedops.hf.attention.interface import Attend
from fusedops.hf.core import UnrecognisedError, patch_of
from fusedops.hf.rewrite.peephole import SEE_LOCALS
from fusedops.hf.rewrite.syntax import Source, blocks, is_name, mentions
from fusedops.nn import plain

# The one block that is given a norm's result, and the keyword under which it is, or None as its first argument.
Reader = tuple[Any, str | None]
# How a block finds the attention function that alone is given q and k: its registry, itself and the default.
Lookup = tuple[Any, Any, Any]

_NOT_VALUES = {"shape", "size", "ndim", "device"}
# Their decorators only rename keywords, or choose the hub kernels of global functions.
_PASS_ON = ("transformers.utils.deprecation", "kernels.")


def input_readers(owner: Any) -> tuple[str, tuple[str, ...]]:
    """The name of the first argument of the class's forward, and the child of each call that it is given to.

    Raises UnrecognisedError if the forward, or a decorator, could do anything else with its values or its dtype.
    """
    forward = owner.forward
    while forward.__globals__.get("__name__", "").startswith(_PASS_ON):
        forward = forward.__wrapped__
    code = forward.__code__
    if hasattr(forward, "__wrapped__") or code.co_argcount < 2 or SEE_LOCALS.intersection(code.co_names):
        raise UnrecognisedError("its forward does not show what reads its input")
    definition, (self_name, x) = Source(forward).definition, code.co_varnames[:2]
    children: list[str] = []
    harmless: set[ast.expr] = set()
    # Not within `with`, which could turn autocast off.
    simple = [each for block in blocks(definition.body) for each in block if isinstance(each, ast.Assign | ast.Return)]
    for node in (node for statement in simple for node in ast.walk(statement)):
        match node:
            case ast.Call(ast.Attribute(parent, child), [value], []) if is_name(parent, self_name) and is_name(
                value, x
            ):
                children.append(child)
                harmless.add(value)
            case ast.Attribute(value, name) if name in _NOT_VALUES:
                harmless.add(value)
    is_rebound = any(not isinstance(each.ctx, ast.Load) for each in mentions(definition, self_name))
    if is_rebound or x in code.co_cellvars or not children or not harmless.issuperset(mentions(definition, x)):
        raise UnrecognisedError("its input is not only given to children")
    return x, tuple(children)


def _autocast_dtype(x: Any) -> torch.dtype | None:
    if type(x) is not Tensor or backend_of(x) is not DIRECT or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def rotation_dtype(lookup: Lookup | None, x: Any) -> torch.dtype | None:
    """Autocast's dtype on x's device, if attention would only cast q and k to it."""
    if lookup is None or (dtype := _autocast_dtype(x)) is None:
        return None
    registry, block, default = lookup
    function = registry.get_interface(block.config._attn_implementation, default)
    return dtype if type(function) is Attend and function.casts_inputs(block) else None


def norm_dtype(reader: Reader | None, x: Any) -> torch.dtype | None:
    """Autocast's dtype, if x is fp32 and `reader` would only cast its norm to that."""
    if reader is None or (dtype := _autocast_dtype(x)) is None or x.dtype != torch.float32:
        return None
    block, keyword = reader
    patch = patch_of(block) if isinstance(block, nn.Module) else None
    if patch is None or patch.input_readers is None or not patch.is_whole_call(block):
        return None
    name, children = patch.input_readers
    parameters = plain.dense_parameters(*[getattr(block, each, None) for each in children])
    return dtype if keyword in (None, name) and parameters is not None else None
