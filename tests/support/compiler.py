"""torch.compile as the tests use it."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from tests.support.accuracy import assert_same_results, run
from tests.support.ops import random_grads

# No pool of compiler processes, and no trial builds to probe the CPU: both take longer than these graphs do. All tests
# use these, since Inductor keeps the vector flags of a process's first build.
INDUCTOR = {"backend": "inductor", "options": {"compile_threads": 1, "cpp.vec_isa_ok": False}}


class Graphs:
    """A backend that splits forward from backward as Inductor does, runs both as they are, and keeps their code."""

    def __init__(self):
        self.forward, self.backward = [], []

    def __call__(self, graph, inputs):
        compilers = {"fw_compiler": _keeping(self.forward), "bw_compiler": _keeping(self.backward)}
        partition = min_cut_rematerialization_partition
        return aot_autograd(**compilers, partition_fn=partition, keep_inference_input_mutations=True)(graph, inputs)


def _keeping(codes):
    def compiler(graph, inputs):
        codes.append(graph.code)
        return make_boxed_func(graph.forward)

    return compiler


def compile_whole(function, backend="aot_eager", **options):
    """With fullgraph=True, and with nothing left of earlier compilations."""
    torch.compiler.reset()
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, backend=backend, **options)


def assert_compiles(op, inputs, **options):
    grads = random_grads(op, inputs, **options)
    assert_same_results(run(compile_whole(op.fused), inputs, grads, **options), run(op.fused, inputs, grads, **options))
