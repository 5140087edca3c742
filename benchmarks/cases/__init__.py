"""The list of cases, a file for each family."""

from benchmarks.cases import experts, linear, llama4, memory_bound

CASES = [*memory_bound.CASES, *linear.CASES, *experts.CASES, *llama4.CASES]
