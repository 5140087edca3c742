"""Makes a checkpoint inside a compiled graph recompute our Functions, which torch 2.11 does not.

It tags the nodes of a checkpoint's graph for recomputation, but not those of a Function's graph within it. All that
our ops computed would then be kept for backward, and checkpointing would save next to no memory.
"""

import inspect

import torch
from torch.fx import Interpreter
from torch.utils.checkpoint import CheckpointPolicy

from fusedops import _torch


@torch.compiler.assume_constant_result
def are_lost() -> bool:
    """Whether Dynamo is tracing a checkpoint, in a torch that needs `pass_on`."""
    if not torch.__version__.startswith("2.11."):
        return False
    tracer = _torch.tracer_type.current_tx().output.current_tracer
    return tracer.source_target is torch.ops.higher_order.tag_activation_checkpoint


@torch.compiler.allow_in_graph
def pass_on() -> None:
    """A node of the checkpoint's graph, so it runs once that is tagged. It tags the Function that comes next."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Interpreter.run_node.__code__:
        frame = frame.f_back
    if frame is None or (node := frame.f_locals["n"]).target is not pass_on:
        return
    graph, tags = node.graph, {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": node.meta["ac_graph_id"]}
    while node.op != "output" and node.target is not torch.ops.higher_order.autograd_function_apply:
        node = node.next
    if node.op != "output":
        for inner in getattr(graph.owning_module, node.args[0].target).graph.nodes:
            inner.meta.update(tags)
