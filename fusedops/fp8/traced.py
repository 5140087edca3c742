"""FP8 calls inside a compiled graph.

Casts and GEMMs are traced like any kernels. What a layer remembers is not: opaque ops reach its `Scaling`
when the graph runs, and do there what an eager call does. So scales move once a call, and checkpoints find them.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointPolicy

from fusedops import _torch
from fusedops.arrays import Backend
from fusedops.arrays.torch import backend_of
from fusedops.fp8 import reduction
from fusedops.fp8.block_call import BlockCall
from fusedops.fp8.call import Call, WeightCache
from fusedops.fp8.delayed import GRADIENT
from fusedops.fp8.recipe import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling, Recipe
from fusedops.fp8.tensor_call import Caster, TensorCall
from fusedops.ops.fp8 import Cast

Scaling = Any  # that of scaling.py, which is built on this file

_scalings: "weakref.WeakValueDictionary[int, Scaling]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_handle(scaling: Scaling) -> Tensor:
    """It is a graph's input, not its constant, so that equal layers share one graph."""
    number = next(_numbers)
    _scalings[number] = scaling
    return torch.tensor([number], device="cpu")


def _scaling_of(handle: Tensor) -> Scaling:
    if (scaling := _scalings.get(handle.tolist()[0])) is None:
        raise RuntimeError("fp8: this compiled backward needs its layer's scales; keep a reference to the layer")
    return scaling


def _described(recipe: Recipe | None) -> tuple[str, Sequence[int]]:
    if recipe is None:
        return "off", ()
    if isinstance(recipe, DelayedScaling):
        return f"delayed {recipe.fp8_format.name} {recipe.amax_compute_algo}", (recipe.margin, recipe.amax_history_len)
    return f"{'mxfp8' if recipe.mxfp8() else 'current'} {recipe.fp8_format.name}", ()


@functools.cache
def _recipe(words: str, *numbers: int) -> Recipe | None:
    if words == "off":
        return None
    kind, name, *rule = words.split()
    if kind != "delayed":
        return (MXFP8BlockScaling if kind == "mxfp8" else Float8CurrentScaling)(fp8_format=Format[name])
    margin, length = numbers
    return DelayedScaling(margin=margin, fp8_format=Format[name], amax_history_len=length, amax_compute_algo=rule[0])


def _stateful(name: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """An op that the compiler keeps in order, and neither drops, merges, recomputes nor leaves to a graph's replay."""
    definition = torch.library.custom_op(f"fusedops::{name}", body, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    definition.register_fake(fake)
    if not _torch.missing(_torch.FP8_COMPILED):
        definition.register_effect(_torch.ordered_effect)
    op = getattr(torch.ops.fusedops, name).default
    SAC_IGNORED_OPS.add(op)  # or a policy would overrule the mark below

    @torch.compiler.allow_in_graph
    def saved(*arguments: Any) -> Any:
        meta = get_current_meta()
        if (policy := meta.get("recompute")) is None:
            return op(*arguments)
        meta["recompute"] = CheckpointPolicy.MUST_SAVE
        try:
            return op(*arguments)
        finally:
            meta["recompute"] = policy

    return saved


def _begin(like: Tensor, handle: Tensor, words: str, numbers: Sequence[int], group: str = "") -> None:
    _torch.require(_torch.FP8_COMPILED)
    scaling, recipe = _scaling_of(handle), _recipe(words, *numbers)
    call = scaling.begin_eagerly(like, recipe, _torch.process_group(group) if group else None)
    if _described(None if call is None else call.recipe) != _described(recipe):
        raise RuntimeError(
            "fp8: a checkpoint is recomputing a layer that was compiled with fullgraph=True under another recipe, or "
            "outside fp8_autocast; enter fp8_autocast inside the checkpointed function, or compile the checkpoint too"
        )
    if call is not None:
        call.cache.entry = None
    if isinstance(call, TensorCall) and call.recipe.delayed():
        scaling.compiled_call = call


def _delayed_call(handle: Tensor) -> TensorCall:
    call = _scaling_of(handle).compiled_call
    assert call is not None
    return call


def _read_scales(amax: Tensor, handle: Tensor, role: int) -> Tensor:
    return _delayed_call(handle).next_scales(role).clone()


def _move_scales(amax: Tensor, inverse_scales: Tensor, handle: Tensor, role: int) -> Tensor:
    """The cast has been made already, so this one only hands in its results."""

    def cast(scales: Tensor | None, into: Tensor | None, warm: bool) -> Cast:
        if into is not None:
            into.copy_(amax)
        return Cast(None, None, inverse_scales.clone())

    call = _delayed_call(handle)
    remember = call.repeatable and role != GRADIENT
    result = call.scaled(backend_of(amax), role, amax, cast, remember).inverse_scales
    return result.clone() if role in call.used else result  # The graph may reuse its memory.


def _reduce(like: Tensor) -> None:
    """An op needs a tensor to be dispatched by."""
    reduction.reduce_waiting()


reduce_op = _stateful("fp8_reduce", _reduce, lambda like: None)
begin_op = _stateful("fp8_begin", _begin, lambda *arguments: None)
read_scales_op = _stateful("fp8_read_scales", _read_scales, lambda amax, *rest: torch.empty_like(amax))
move_scales_op = _stateful("fp8_move_scales", _move_scales, lambda amax, *rest: torch.empty_like(amax))


class _TracedDelayedCall(TensorCall):
    handle: Tensor

    def scaled(self, backend: Backend, role: int, like: Tensor, cast: Caster, remember: bool) -> Cast:
        amax = like.new_zeros(self.gemms, dtype=torch.float32)
        result = cast(read_scales_op(amax, self.handle, role), amax, False)
        return result._replace(inverse_scales=move_scales_op(amax, result.inverse_scales, self.handle, role))


def begin(x: Tensor, dtype: torch.dtype, recipe: Recipe | None, gemms: int, handle: Tensor, group: Any) -> Call | None:
    """`Scaling.begin`, while Dynamo traces it."""
    begin_op(x.new_empty(0, dtype=dtype), handle, *_described(recipe), "" if group is None else group.group_name)
    if recipe is None:
        return None
    call: Any
    if recipe.mxfp8():
        call = BlockCall(recipe, gemms, dtype, WeightCache())
    else:
        call = (_TracedDelayedCall if recipe.delayed() else TensorCall)(
            recipe, gemms, dtype, WeightCache(), None, False
        )
    call.traced, call.handle = True, handle
    return call
