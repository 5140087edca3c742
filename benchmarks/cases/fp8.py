"""FP8 beside our own bf16. Every step casts its weights, inputs and gradients."""

from dataclasses import replace

from benchmarks.case import Built, Case, Variant
from benchmarks.cases.experts import EXPERTS, MIXTRAL
from benchmarks.cases.linear import GROUPED_LINEAR, LARGE
from benchmarks.targets import Speedup
from fusedops.fp8 import DelayedScaling, Float8CurrentScaling, Scaling, fp8_linear
from fusedops.fp8.experts import fp8_experts


def _grouped_linear(recipe):
    def build(x, weight, offsets):
        scaling = Scaling(len(weight))
        return lambda x, weight, offsets: fp8_linear(x, [weight], None, offsets, scaling.begin(x, recipe))

    return Built(build)


def _experts(recipe):
    def build(x, gate_up, down, index, weights):
        scalings = Scaling(len(down)), Scaling(len(down))
        return lambda *inputs: fp8_experts(*inputs, scalings, recipe)

    return Built(build)


def _in_fp8(op, call):
    variants = {"bf16": Variant(op.ours), "current": Variant(call(Float8CurrentScaling()))}
    return replace(op, ours=call(DelayedScaling()), native=None, bmm=None, liger=None, variants=variants)


_GROUPED, _EXPERTS = _in_fp8(GROUPED_LINEAR, _grouped_linear), _in_fp8(EXPERTS, _experts)

CASES = [
    Case("fp8 grouped 65536 rows", _GROUPED, 65536, LARGE, (Speedup(1.4, over="bf16"),), without=("compile",)),
    Case("fp8 mixtral", _EXPERTS, 8192, MIXTRAL, (Speedup(1.25, over="bf16"),), without=("compile",)),
]
