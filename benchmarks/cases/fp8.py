"""FP8 beside our own bf16. Every step casts its weights, inputs and gradients."""

from dataclasses import replace

import fusedops
from benchmarks.case import Built, Case, Variant
from benchmarks.cases.experts import EXPERTS, MIXTRAL, mixtral_experts
from benchmarks.cases.linear import GROUPED_LINEAR, LARGE
from benchmarks.targets import Speedup
from fusedops import fp8


def _grouped_linear(recipe):
    def build(x, weight, offsets):
        layer = fp8.ScaledModule(gemms=len(weight))

        def call(x, weight, offsets):
            with fp8.fp8_autocast(fp8_recipe=recipe):
                return fp8.fp8_linear(x, [weight], None, offsets, layer.scaling.begin(x))

        return call

    return Built(build)


def _experts(recipe):
    def build(x, gate_up, down, index, weights):
        module = mixtral_experts(gate_up, down, "grouped_mm")
        fusedops.patch(module, fp8=recipe, strict=True)
        return lambda x, gate_up, down, index, weights: module(x, index, weights)

    return Built(build)


def _in_fp8(op, call):
    variants = {"bf16": Variant(op.ours), "current": Variant(call(fp8.Float8CurrentScaling()))}
    return replace(op, ours=call(fp8.DelayedScaling()), native=None, bmm=None, liger=None, variants=variants)


_GROUPED, _EXPERTS = _in_fp8(GROUPED_LINEAR, _grouped_linear), _in_fp8(EXPERTS, _experts)

CASES = [
    Case("fp8 grouped 65536 rows", _GROUPED, 65536, LARGE, (Speedup(1.4, over="bf16"),), without=("compile",)),
    Case("fp8 mixtral", _EXPERTS, 8192, MIXTRAL, (Speedup(1.25, over="bf16"),), without=("compile",)),
]
