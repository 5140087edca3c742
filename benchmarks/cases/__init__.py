"""The list of the ops' cases, a file for each family."""

from benchmarks.cases import (
    attention,
    experts,
    fp8,
    gated_delta_rule,
    layers,
    linear,
    llama4,
    loss,
    memory_bound,
    optimizer,
)

_FAMILIES = memory_bound, linear, experts, llama4, layers, fp8, loss, attention, gated_delta_rule, optimizer
CASES = [case for family in _FAMILIES for case in family.CASES]
