"""CUDA graphs, and a stand-in for them on the CPU."""

import contextlib
import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops.arrays.torch import DIRECT, DISPATCHED
from fusedops.hf.graphs import pool

_WAIT_FOR_THE_DEVICE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class KernelMode(TorchDispatchMode):
    """A mode that also sees the kernels of ops which are never traced."""

    def __enter__(self):
        self._direct, DIRECT.kernels = DIRECT.kernels, DISPATCHED.kernels
        return super().__enter__()

    def __exit__(self, *exception):
        DIRECT.kernels = self._direct
        return super().__exit__(*exception)


class _CpuGraph(KernelMode):
    """Replays each op on the same memory with the same scalars, and runs none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not _WAIT_FOR_THE_DEVICE & set(op.tags), f"{op} would synchronise"
        if op._schema.is_mutable and op.namespace == "fusedops":
            results = None  # As in a capture, it does not run yet.
        elif op._schema.is_mutable:
            results = args[0]
        else:
            results = op(*args, **(kwargs or {}))
        # Aliases, since autograd does not see a replay's writes.
        self.calls.append(tree_map_only(torch.Tensor, lambda each: each.data, (op, args, kwargs or {}, results)))
        return results

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            fresh = op(*args, **kwargs)
            if not (op._schema.is_mutable or op.is_view):
                for target, source in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                    target.copy_(source)


def capture(function, device, warm_up=False):
    """(a graph, the results that its replays fill). With `warm_up`, `function` has really run once."""
    if device == "cpu":
        if warm_up:
            function()
        with _CpuGraph() as graph:
            return graph, function()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if warm_up:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source.detach())


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class CpuPool(pool.Pool):
    """Lets `patch(graphs=True)` run on the CPU. Its graphs share no memory."""

    device_type = "cpu"

    def __init__(self, device):
        self.clock, self.buffers, self.waiting = itertools.count(), {}, weakref.WeakSet()
        self.generator = torch.default_generator

    def join_stream(self):
        pass

    def rehearsal(self):
        return contextlib.nullcontext()

    def capture(self, function):
        with self.drawing_from(self.generator.get_state()):
            graph, results = capture(function, "cpu")
        return pool.Graph(graph.replay, [each if each is None else each.data for each in results], next(self.clock))
