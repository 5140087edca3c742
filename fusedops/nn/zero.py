"""Everything that fusedops knows of DeepSpeed's ZeRO. It never imports DeepSpeed.

ZeRO-3 hooks each module, gathers its weights around its forward, and again around its backward. A fused block runs
inside those same hooks (`gathered`), so ZeRO itself still decides when to gather, prefetch and free.

Ranks match their collectives by order alone: that of the hooked calls, and that in which gradients arrive. So no choice
that changes either order may depend on a rank's batch.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops import _torch

MARK = "ds_id"  # ZeRO-3 sets it on each module that it hooks, and on each parameter that it partitions.

_STAGE_3 = "deepspeed.runtime.zero.parameter_offload"
_STAGE_3_OPTIMIZER = "deepspeed.runtime.zero.stage3"  # It reduces a leaf block's gradients in a backward hook.
_PROFILED = "deepspeed.utils.nvtx"  # Its wrappers hide a function's name.
_LINEAR = "deepspeed.runtime.zero.linear"
_OUTPUT_HOOKS = "deepspeed.runtime.utils"

_probing = threading.RLock()


def is_module_hook(hook: Any) -> bool:
    """Whether it is one of those with which ZeRO-3 gathers, frees and reduces. They change no value."""
    home = getattr(hook, "__module__", None)
    if home == _PROFILED:
        return any([is_module_hook(cell.cell_contents) for cell in hook.__closure__])
    return home in (_STAGE_3, _STAGE_3_OPTIMIZER)


def hooked(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that ZeRO-3 hooks, among these and within them. Its leaf blocks reduce in their call, so they keep it."""
    found = []
    for module in modules:
        is_hooked = MARK in module.__dict__ and any(map(is_module_hook, _torch.forward_hooks(module)[0].values()))
        if is_hooked and not getattr(module, "_z3_leaf", False):
            found += [module, *hooked(module.children())]
    return found


@torch.compiler.disable(reason="ZeRO-3 gathers weights here")
def gathered(modules: list[nn.Module], run: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """`run(args)`, as if that were the forward of all these `hooked` modules at once.

    Meanwhile they have their whole weights and none of ZeRO's hooks, so `run` may read them or call them, and ZeRO sees
    the same either way. As in a module's call, an exception skips the later hooks: a checkpoint's early stop relies on
    the weights staying.
    """
    modules = list(dict.fromkeys(modules))
    owners = [each for each in modules if _has_weights(each)]
    for module in owners:
        for hook in filter(is_module_hook, _torch.forward_hooks(module)[0].values()):
            args = args if (changed := hook(module, args)) is None else changed
    with hooks_hidden(modules):
        output = run(args)
    for module in reversed(owners):
        for hook in filter(is_module_hook, _torch.forward_hooks(module)[1].values()):
            output = output if (changed := hook(module, args, output)) is None else changed
    return output


def _has_weights(module: nn.Module) -> bool:
    """Its own, or others' that ZeRO gathers for it."""
    return any(each is not None for each in module._parameters.values()) or bool(vars(module).get("_external_params"))


@contextmanager
def hooks_hidden(modules: list[nn.Module]) -> Iterator[None]:
    """ZeRO-3's, on these modules. The tables are edited in place, since other hooks' handles refer to them."""
    tables = [(table, dict(table)) for module in modules for table in _torch.forward_hooks(module)]
    hidden = [(table, key, hook) for table, hooks in tables for key, hook in hooks.items() if is_module_hook(hook)]
    for table, key, _ in hidden:
        del table[key]
    try:
        yield
    finally:
        for table, key, hook in hidden:
            table[key] = hook
        for table, hooks in tables:
            for key in filter(table.__contains__, reversed(hooks)):
                table.move_to_end(key, last=False)


def kept_for_backward(parameter: Any) -> Any:
    """For a gathered parameter that is read outside its module's call: a view, which keeps what ZeRO-3 lets go of."""
    return parameter.view_as(parameter) if hasattr(parameter, MARK) else parameter


def reduces_on_arrival(module: nn.Module) -> bool:
    """Whether ZeRO may fill its buckets with this module's gradients in the order in which they arrive."""
    if is_dynamo_compiling() or _STAGE_3 not in sys.modules:  # A graph's gradients arrive together.
        return False
    hooks = [hook for each in module.parameters() for hook in (_torch.gradient_hooks(each) or {}).values()]
    return any(str(getattr(hook, "__module__", "")).startswith("deepspeed.") for hook in hooks)


def is_linear(function: Any) -> bool:
    """Whether it is what ZeRO-3 puts in the place of `F.linear` for good, which computes the same."""
    return function is getattr(sys.modules.get(_LINEAR), "zero3_linear_wrap", None)


@contextmanager
def torch_linear() -> Iterator[None]:
    """Gives `F.linear` back while a block is probed, so that it is recognised alike before and after ZeRO-3 starts."""
    if _LINEAR not in sys.modules or _torch.linear is None:
        yield
        return
    with _probing:
        current = nn.functional.linear
        nn.functional.linear = _torch.linear if is_linear(current) else current
        try:
            yield
        finally:
            nn.functional.linear = current


def is_marking_output(caller: FrameType) -> bool:
    """Whether ZeRO-3 is detaching a module's output, for the node that gathers its weights in backward."""
    return caller.f_globals.get("__name__") == _STAGE_3


def is_marker(node: Any) -> bool:
    """Whether it is that node, which passes its gradient on."""
    return getattr(_torch.function_of(node), "__module__", None) == _STAGE_3


def is_hooking_outputs(caller: FrameType) -> bool:
    """Whether the engine, at any stage, is looking for the model's outputs that have a gradient."""
    return caller.f_globals.get("__name__") == _OUTPUT_HOOKS and caller.f_code.co_name == "_traverse_and_register_hooks"


def is_output_hook(hook: Any) -> bool:
    """Whether it is the hook that it gives those. That starts its backward pass, and may divide by a constant."""
    return getattr(hook, "__module__", None) == _OUTPUT_HOOKS and "OutputBackwardHookManager" in hook.__qualname__
