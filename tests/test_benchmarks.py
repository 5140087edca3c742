"""The benchmark runner works. Nothing here asserts a speed."""

import dataclasses
import json

import pytest
import torch

from benchmarks import report, runner
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.targets import Memory, OfCeiling, Result, Speedup, is_met


def test_every_case_runs_on_the_cpu(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert main(["--device", "cpu", "--contenders", "fusedops", "eager", "--rounds", "2", "--json", str(path)]) == 0
    figures, table = json.loads(path.read_text()), capsys.readouterr().out
    assert figures["versions"]["torch"] and figures["ceilings"]["copy_bytes_per_s"] > 0
    for case, entry in zip(CASES, figures["cases"], strict=True):
        assert case.name in table
        assert entry["ms"].keys() == {"fusedops", "eager"}


@pytest.mark.parametrize(
    "name",
    [
        "gated_mlp 512",
        "grouped_linear 65536",
        "experts decode 16",
        "llama4 1024",
        "batched_linear 4096",
        "main_grad 65536",
    ],
)
def test_the_contenders_of_a_matrix_op_compute_the_same(name):
    case = next(case for case in CASES if case.name.startswith(name))
    inputs = case.op.inputs("cpu", runner.CPU_TOKENS, **case.sizes | case.op.cpu_sizes)
    calls = {each: runner.call_of(case, each) for each in runner.CONTENDERS if each not in ("compile", "liger")}
    results = [runner.function_of(call, each, inputs)(*inputs).float() for each, call in calls.items() if call]
    assert len(results) >= 3
    for result in results:
        assert (result - results[0]).norm() <= 0.02 * results[0].norm()


@pytest.mark.parametrize("case", [case for case in CASES if "main_grad" in case.name], ids=lambda case: case.name)
def test_every_contender_fills_main_grad(case):
    inputs = case.op.inputs("cpu", runner.CPU_TOKENS, **case.sizes | case.op.cpu_sizes)
    sums = []
    for contender in ("fusedops", "eager", "separate-add"):
        function = runner.function_of(runner.call_of(case, contender), contender, inputs)
        torch.autograd.grad(function(*inputs).sum(), [inputs[0], *function.leaves])
        sums.append(torch.cat(function.main_grads))
    assert sums[0].any() and all((each - sums[0]).norm() <= 0.02 * sums[0].norm() for each in sums)


def test_a_failing_peer_is_reported_and_the_rest_are_timed():
    def broken(*inputs):
        raise RuntimeError("out of order")

    case = dataclasses.replace(CASES[0], op=dataclasses.replace(CASES[0].op, eager=broken))
    contenders = ["eager", "fusedops"]
    result = runner.run_case(case, contenders, "cpu", {"copy_bytes_per_s": 1e9, "matmul_flops_per_s": 1e9}, rounds=2)
    assert result.ms.keys() == {"fusedops"}
    assert "eager: RuntimeError: out of order" in report.row(report.record(case, result, judged=True), contenders)


def test_a_filter_that_matches_nothing_lists_the_cases(capsys):
    with pytest.raises(SystemExit):
        main(["-k", "no such case"])
    assert CASES[0].name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "met"),
    [
        (OfCeiling(0.95), True),
        (OfCeiling(0.97), False),
        (Speedup(1.5, over="liger"), True),
        (Speedup(1.5), False),
        (Speedup(0.85), True),
        (Speedup(1.0, over="compile"), None),
        (Speedup(1.0, over="tuned"), False),
        (Memory(1.05), True),
        (Memory(1.0), False),
    ],
    ids=str,
)
def test_verdicts(target, met):
    result = Result("case", limit_ms=0.96, ms={"fusedops": 1.0, "eager": 0.9, "liger": 2.0, "tuned": 0.5})
    result.peak_mib = {"fusedops": 104, "eager": 200, "liger": 100, "tuned": 50}
    assert is_met(target, result) is met
