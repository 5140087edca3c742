"""The list of cases, a file for each family."""

from benchmarks.cases import experts, fp8, layers, linear, llama4, loss, memory_bound, steps

CASES = [case for family in (memory_bound, linear, experts, llama4, layers, fp8, loss, steps) for case in family.CASES]
