"""The benchmark runner works. Nothing here asserts a speed."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart, profile, report, runner, training
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.targets import Memory, OfCeiling, Result, Speedup, is_met

CEILINGS = {"copy_bytes_per_s": 1e9, "matmul_flops_per_s": 1e9}


def _case(name):
    return next(case for case in CASES if case.name.startswith(name))


def _inputs(case):
    return case.op.inputs("cpu", runner.CPU_TOKENS, **case.sizes | case.op.cpu_sizes)


def test_training_can_be_imported_first():
    """It is in a new process, since this one has imported the cases already."""
    subprocess.run([sys.executable, "-c", "import benchmarks.training"], cwd=Path(__file__).parents[1], check=True)


def test_every_case_runs_on_the_cpu(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert main(["--device", "cpu", "--contenders", "fusedops", "eager", "--rounds", "2", "--json", str(path)]) == 0
    figures, table = json.loads(path.read_text()), capsys.readouterr().out
    assert figures["versions"]["torch"] and figures["ceilings"]["copy_bytes_per_s"] > 0
    for case, entry in zip(CASES, figures["cases"], strict=True):
        assert case.name in table
        assert entry["ms"].keys() == {"fusedops", "eager"}
        if case.op.whole_step:
            assert entry["first_loss"]["fusedops"] == pytest.approx(entry["first_loss"]["eager"], rel=1e-3)

    chart.main([str(path), str(tmp_path / "steps.svg")])
    assert "Qwen3-0.6B" in ElementTree.parse(tmp_path / "steps.svg").getroot().itertext()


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
    case = _case(name)
    inputs = _inputs(case)
    contenders = [each for each in runner.CONTENDERS if each not in runner.COMPILING and runner.call_of(case, each)]
    results = [runner.function_of(case, each, inputs)(*inputs).float() for each in contenders]
    assert len(results) >= 3
    for result in results:
        assert (result - results[0]).norm() <= 0.02 * results[0].norm()


@pytest.mark.parametrize("case", [case for case in CASES if "main_grad" in case.name], ids=lambda case: case.name)
def test_every_contender_fills_main_grad(case):
    inputs = _inputs(case)
    sums = []
    for contender in ("fusedops", "eager", "separate-add"):
        function = runner.function_of(case, contender, inputs)
        torch.autograd.grad(function(*inputs).sum(), [inputs[0], *function.leaves])
        sums.append(torch.cat(function.main_grads))
    assert sums[0].any() and all((each - sums[0]).norm() <= 0.02 * sums[0].norm() for each in sums)


@pytest.mark.parametrize("case", [case for case in CASES if case.name.startswith("loss")], ids=lambda case: case.name)
def test_the_contenders_of_a_loss_compute_the_same(case):
    inputs = _inputs(case)
    contenders = [each for each in ("eager", "fusedops", "native") if runner.call_of(case, each)]
    expected, *others = (runner.function_of(case, each, inputs)(*inputs).float() for each in contenders)
    for result in others:
        torch.testing.assert_close(result, expected, rtol=0.01, atol=0)


def test_half_ignored_is_compared_with_a_call_that_ignores_none(monkeypatch):
    case = _case("loss half ignored")
    inputs = _inputs(case)
    assert (inputs[2] == -100).sum() == runner.CPU_TOKENS // 2
    monkeypatch.setattr("fusedops.linear_cross_entropy", lambda hidden, weight, labels: labels)
    assert runner.function_of(case, "all-labels", inputs)(*inputs).min() >= 0


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("step llama-1b", 1236),
        ("step qwen3-0.6b", 596),
        ("step llama-8b", 2796),
        ("step qwen3-moe", 3115),
        ("step lora", 10),
    ],
)
def test_a_step_trains_as_many_parameters_as_its_model_has(name, millions):
    case = _case(name)
    (workload,) = case.op.inputs("meta", case.tokens, **case.sizes)
    assert round(sum(each.numel() for each in workload.trained) / 1e6) == millions


@pytest.mark.parametrize("name", ["step llama-8b", "step lora"])
def test_the_contenders_of_a_step_share_parameters_that_stay_put(name):
    case = _case(name)
    (workload,) = _inputs(case)
    assert {*workload.model().parameters()} == {*workload.parameters.values()}
    stock = training.stock(workload)
    others = [runner.function_of(case, each, [workload]) for each in ("fusedops", *case.op.variants)]
    first = stock(workload)
    for step in others:
        assert step(workload).item() == pytest.approx(first.item(), rel=1e-3)
        step.review()
    assert stock(workload) == first
    assert all(workload.optimizer.state[each]["exp_avg"].any() and each.grad is None for each in workload.trained)


def test_all_layers_of_the_compiled_peer_share_one_graph():
    torch.compiler.reset()
    (workload,) = _inputs(_case("step llama-1b"))
    step = training.compiled(workload, backend="eager")
    assert step(workload) == training.stock(workload)(workload)
    assert step.review().startswith("2 graphs")  # The other is the loss's.


def test_ligers_globals_are_in_place_only_for_its_own_steps(monkeypatch):
    from transformers.models.llama import modeling_llama

    stock_rope, calls = modeling_llama.apply_rotary_pos_emb, []

    def apply(model, **options):
        modeling_llama.apply_rotary_pos_emb = lambda *inputs: calls.append(1) or stock_rope(*inputs)

    monkeypatch.setitem(
        sys.modules, "liger_kernel.transformers", SimpleNamespace(_apply_liger_kernel_to_instance=apply)
    )
    (workload,) = _inputs(_case("step llama-1b"))
    liger, stock = training.with_liger(workload), training.stock(workload)
    for step, expected in (stock, 0), (liger, 2), (stock, 2):
        step(workload)
        assert len(calls) == expected


def test_a_step_that_falls_back_fails_but_keeps_its_time(monkeypatch):
    monkeypatch.setattr("fusedops.hf.mlp.MLPPatch.run", lambda self, *call: self.fall_back("out of order", *call))
    result = runner.run_case(_case("step llama-1b"), ["fusedops"], "cpu", CEILINGS, rounds=2)
    assert "out of order" in result.errors["fusedops"] and "fusedops" in result.ms


def test_warming_runs_one_layer_of_what_compiles(monkeypatch, capsys):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or function)
    assert main(["--device", "cpu", "--warm", "-k", "step qwen3-moe"]) == 0
    assert len(compiled) == 2  # The layer and the loss.
    assert len(capsys.readouterr().out.splitlines()) == 1  # No error follows.


def test_a_profile_counts_overlapping_kernels_once():
    spans = [(7000, 8000, "b"), (1000, 4000, "a"), (2000, 3000, "b"), (3000, 5000, "b")]
    summary, *kernels = profile.table(spans).splitlines()
    assert summary == "busy 5.00 ms, idle 2.00 ms, 4 launches"
    assert [line.split() for line in kernels] == [["3.00", "1", "x", "a"], ["2.00", "3", "x", "b"]]


def test_the_chart_is_to_scale_and_leaves_out_what_failed():
    result = Result("step one", 0, ms={"eager": 200, "liger": 400, "fusedops": 100}, errors={"liger": "wrong"})
    result.peak_mib = {"eager": 4096, "liger": 512, "fusedops": 1024}
    entry = report.record(_case("step llama-1b"), result, judged=False)
    picture = ElementTree.fromstring(chart.draw({"device": "A & B", "cases": [entry]}))
    *_, stock_ms, our_ms, stock_mib, our_mib = (float(each.get("width")) for each in picture.findall("{*}rect"))
    assert (stock_ms / our_ms, stock_mib / our_mib) == pytest.approx((2, 4), rel=0.01)
    words = " ".join(picture.itertext())
    assert "A & B" in words and "4.0" in words and "Liger" not in words
    with pytest.raises(ValueError, match="no timed whole-step case"):
        chart.draw({"device": "A & B", "cases": []})


def test_a_failing_peer_is_reported_and_the_rest_are_timed():
    def broken(*inputs):
        raise RuntimeError("out of order")

    case = dataclasses.replace(CASES[0], op=dataclasses.replace(CASES[0].op, eager=broken))
    contenders = ["eager", "fusedops"]
    result = runner.run_case(case, contenders, "cpu", CEILINGS, rounds=2)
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
        (Speedup(1.7, of="tuned"), True),
        (Speedup(1.0, of="fp8"), None),
        (Memory(0.6, over="eager"), True),
        (Memory(1.0, over="compile"), None),
        (Memory(1.05), True),
        (Memory(1.0), False),
    ],
    ids=str,
)
def test_verdicts(target, met):
    result = Result("case", limit_ms=0.96, ms={"fusedops": 1.0, "eager": 0.9, "liger": 2.0, "tuned": 0.5})
    result.peak_mib = {"fusedops": 104, "eager": 200, "liger": 100, "tuned": 50}
    assert is_met(target, result) is met
