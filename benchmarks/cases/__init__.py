"""The list of cases, a file for each family."""

from benchmarks.cases import experts, fp8, layers, linear, llama4, memory_bound

CASES = [*memory_bound.CASES, *linear.CASES, *experts.CASES, *llama4.CASES, *layers.CASES, *fp8.CASES]
