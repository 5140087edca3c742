"""The benchmark runner works. Nothing here asserts a speed."""

import dataclasses
import json
import shutil
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart, convergence, profile, publish, report, runner, tables
from benchmarks.__main__ import main, select
from benchmarks.cases import CASES
from benchmarks.steps import models, worker
from benchmarks.steps.contenders import why_absent
from benchmarks.steps.jobs import JOBS
from benchmarks.targets import GpuTime, Memory, OfCeiling, OverGpuTime, Result, Speedup, is_met
from tests.hf.models import small
from tests.hf.trainers import tokenizer

CEILINGS = {"copy_bytes_per_s": 1e9, "matmul_flops_per_s": 1e9}


def _case(name):
    return next(case for case in CASES if case.name.startswith(name))


def _inputs(case):
    return case.op.inputs("cpu", runner.CPU_TOKENS, **case.sizes | case.op.cpu_sizes)


def _job(name):
    """Skips the test if this installation lacks what the job needs."""
    job = next(job for job in JOBS if job.name == name)
    if job.config["model_type"] not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip("transformers does not have this model")
    if name == "expert-lora":
        pytest.importorskip("transformers", minversion="5")
    if reason := why_absent(job, "eager", "cpu"):
        pytest.skip(reason)
    return job


def test_every_op_runs_on_the_cpu(tmp_path, capsys):
    path, names = tmp_path / "figures.json", [case.name for case in CASES]
    options = ["--device", "cpu", "--contenders", "fusedops", "eager", "--rounds", "2", "--json", str(path)]
    assert main([*options, "-k", *names]) == 0
    entries, table = report.load(path), capsys.readouterr().out
    assert list(entries) == names
    for name, entry in entries.items():
        assert name in table and entry["ms"].keys() == {"fusedops", "eager"}
        assert entry["versions"]["torch"] and entry["ceilings"]["copy_bytes_per_s"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "gated_mlp 512",
        "grouped_linear 65536",
        "experts decode 16",
        "llama4 1024",
        "batched_linear 4096",
        "main_grad 65536",
        "attention 4x2048",
        "attention 24 documents",
    ],
)
def test_the_contenders_of_a_matrix_op_compute_the_same(name):
    case = _case(name)
    inputs = _inputs(case)
    contenders = [each for each in runner.CONTENDERS if each != "compile" and runner.is_available(each, "cpu")]
    contenders = [each for each in contenders if runner.call_of(case, each)]
    results = [runner.function_of(case, each, inputs)(*inputs).float() for each in contenders]
    assert len(results) >= 3
    for result in results:
        assert (result - results[0]).norm() <= 0.02 * results[0].norm()


def test_the_delta_rule_s_contenders_compute_the_same():
    case = _case("gated_delta_rule 8192")
    inputs = case.op.inputs("cpu", 150, **case.op.cpu_sizes)
    ours, eager = case.op.ours(*inputs).float(), case.op.eager(*inputs).float()
    assert (ours - eager).norm() <= 0.02 * eager.norm()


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
    contenders = [each for each in ("eager", "fusedops", "native", "trl") if runner.call_of(case, each)]
    contenders = [each for each in contenders if runner.is_available(each, "cpu")]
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
    [("llama-1b", 1236), ("qwen3-0.6b", 596), ("llama-8b", 2796), ("moe", 3115), ("lora", 10), ("gpt-oss", 4451)],
)
def test_a_job_trains_as_many_parameters_as_its_model_has(name, millions):
    model = models.stock(_job(name), "meta")
    assert round(sum(each.numel() for each in model.parameters() if each.requires_grad) / 1e6) == millions


def test_the_padded_and_packed_batches():
    padded, packed = models.batch(_job("padded"), "cpu"), models.batch(_job("packed"), "cpu")
    assert padded["attention_mask"].sum(1).tolist() == list(range(256, 2049, 256))
    assert torch.equal(padded["labels"] != -100, padded["attention_mask"].bool())
    assert packed["position_ids"].shape == packed["input_ids"].shape == (1, 16384)
    assert (packed["position_ids"] == 0).sum() == (packed["labels"] == -100).sum() == 13


_SIZE_ALONE_DIFFERS = ("qwen3-0.6b", "llama-8b", "short", "llama-256", "qwen3-256")


@pytest.mark.parametrize("name", [job.name for job in JOBS if job.name not in _SIZE_ALONE_DIFFERS])
def test_we_have_stocks_loss_at_every_job_and_hold_no_matrix_between_turns(name):
    job = _job(name).small()
    with torch.no_grad():
        expected = models.stock(job, "cpu")(**models.batches(job, "cpu")[0], use_cache=False).loss.item()
    training = worker.Training(job, "fusedops", "cpu")
    training.warm()
    assert not any(each.untyped_storage().nbytes() for _, each in models.matrices(training.model))
    with training.resident():
        loss = training.step().item()
        assert any(state["exp_avg"].any() for state in training.optimizer.state.values())
    assert loss == pytest.approx(expected, rel=job.loss_tolerance)
    training.review()


def test_the_8_bit_adamw_runs_where_a_target_names_it():
    assert [job.name for job in JOBS if "adamw8" in job.contenders()] == ["llama-1b", "llama-8b", "moe"]
    training = worker.Training(_job("llama-1b").small(), "adamw8", "cpu")
    with training.resident():
        training.step()
        assert any(state["codes"].any() for state in training.optimizer.state.values() if "codes" in state)
    training.review()
    entry = {"case": "step moe", "device": "H200", "ms": {"fusedops": 100, "adamw8": 90, "eager": 180}}
    assert tables.table("steps", {"step moe": entry}).endswith("`state_bits=8`: `moe` 90.0, 2.00x.")


def test_the_convergence_comparison_shows_the_updates_that_bf16_loses(tmp_path, capsys):
    small().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("<3><4><5><6>" * 12)
    options = {"model": tmp_path, "text": text, "steps": 10, "batch": 1, "length": 8, "held-out": 1, "device": "cpu"}
    assert convergence.main([f"--{name}={value}" for name, value in options.items()]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    fp32, bf16, *ours = (float(row[-3]) - float(row[-2]) for row in rows)
    assert len(ours) == 2 and all(abs(each - fp32) < abs(bf16 - fp32) / 2 for each in ours)


def test_warming_compiles_all_that_the_whole_model_needs(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend="eager", **options))
    torch.compiler.reset()
    training = worker.Training(_job("llama-1b").small(), "compile", "cpu")
    training.warm()
    assert training.review() == "2 graphs"  # A layer's and the loss's.
    training.measure(0)
    assert training.review() == "2 graphs"


def test_a_step_that_does_not_run_fused_is_rejected():
    training = worker.Training(_job("llama-1b").small(), "fusedops", "cpu")
    with pytest.raises(RuntimeError, match="did not run fused"):
        training.review()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("raise RuntimeError('out of order')", "RuntimeError: out of order"),
        ("import os; os._exit(3)", "its process ended with status 3"),
    ],
)
def test_a_contender_that_fails_or_is_absent_stops_nothing(tmp_path, code, reason):
    (tmp_path / "fusedops").mkdir()
    (tmp_path / "fusedops" / "__init__.py").write_text(code)
    path = tmp_path / "figures.json"
    report.store(path, [{"case": "another"}, {"case": "step short", "ms": {"compile": 1}}])
    options = ["--device", "cpu", "--seconds", "0", "--json", str(path), "--baseline", str(tmp_path)]
    assert main([*options, "-k", "short", "--contenders", "fusedops", "eager", "liger"]) == 1
    other, entry = report.load(path).values()
    assert other == {"case": "another"}
    assert entry["ms"].keys() == entry["first_loss"].keys() == {"fusedops", "eager"} and "other_losses" not in entry
    assert (entry["errors"], entry["absent"]) == ({"baseline": reason}, {"liger": "needs a GPU"})


def test_a_contender_that_hangs_is_given_up(tmp_path, capsys):
    (tmp_path / "fusedops").mkdir()
    (tmp_path / "fusedops" / "__init__.py").write_text("import time; time.sleep(600)")
    main(["--device", "cpu", "-k", "short", "--contenders", "liger", "--baseline", str(tmp_path), "--limit", "0.5"])
    assert "baseline: took over 0.5 s" in capsys.readouterr().out


def test_a_different_loss_shows():
    losses = {"fusedops": 12.001, "eager": 12.0, "liger": 12.02, "flex": float("nan")}
    assert Result("step", first_loss=losses).other_losses(4e-4) == ["liger", "flex"]
    entry = {"device": "NVIDIA H200", "ms": {"fusedops": 100, "eager": 400, "liger": 150, "flex": 1}}
    entry |= {"case": "step short", "gpu_ms": {"fusedops": 14}, "errors": {"flex": "wrong"}, "other_losses": ["liger"]}
    assert tables.table("steps", {"step short": entry}).endswith("| 100 (14.0) | 400 | Liger 150† | 1.50x |")


def test_a_jobs_name_selects_it_alone():
    assert all(select([job.name]) == ([job], []) for job in JOBS)
    assert select(["step"]) == (JOBS, []) and select(None) == (JOBS, CASES)


def test_the_docs_are_current():
    """If not, run `python -m benchmarks.publish`."""
    for path, text in publish.generated(publish.DOCS).items():
        assert path.read_text("utf-8") == text
    page = (publish.DOCS / "benchmarks.md").read_text("utf-8")
    assert all(f"<!-- table: {name} -->" in page for name in tables.ROWS)
    known = {case.name for case in CASES} | {job.case for job in JOBS}
    assert {case for rows in tables.ROWS.values() for case in rows} <= known


def test_publishing_a_case_changes_its_row_alone(tmp_path):
    docs, new = shutil.copytree(publish.DOCS, tmp_path / "docs"), tmp_path / "new.json"
    entry = report.load(docs / "benchmarks.json")["rope 8x8192"] | {"ms": {"fusedops": 0.5, "liger": 2}}
    new.write_text(json.dumps({"cases": [entry]}))
    publish.main([str(new), "--docs", str(docs)])
    before, after = ((folder / "benchmarks.md").read_text("utf-8").splitlines() for folder in (publish.DOCS, docs))
    (changed,) = (line for old, line in zip(before, after, strict=True) if line != old)
    assert "| 0.500 | Liger 2.00 | 4.00x |" in changed


def test_a_profile_counts_overlapping_kernels_once():
    spans = [(7000, 8000, "b"), (1000, 4000, "a"), (2000, 3000, "b"), (3000, 5000, "b")]
    summary, *kernels = profile.table(spans).splitlines()
    assert profile.busy_ms(spans) == 5
    assert summary == "busy 5.00 ms, idle 2.00 ms, 4 launches"
    assert [line.split() for line in kernels] == [["3.00", "1", "x", "a"], ["2.00", "3", "x", "b"]]


def test_the_chart_is_to_scale_and_leaves_out_what_failed():
    entry = {"device": "A & B", "ms": {"eager": 200, "liger": 50, "fusedops": 100}, "errors": {"liger": "wrong"}}
    entry["peak_mib"] = {"eager": 4096, "liger": 512, "fusedops": 1024}
    picture = ElementTree.fromstring(chart.draw({"step short": entry}))
    *_, stock_ms, our_ms, stock_mib, our_mib = (float(each.get("width")) for each in picture.findall("{*}rect"))
    assert (stock_ms / our_ms, stock_mib / our_mib) == pytest.approx((2, 4), rel=0.01)
    words = " ".join(picture.itertext())
    assert "A & B" in words and "4.0" in words and "Liger" not in words
    with pytest.raises(ValueError, match="no timed step"):
        chart.draw({})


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
        (Speedup(1.0, of="bf16"), None),
        (Memory(0.6, over="eager"), True),
        (Memory(1.0, over="compile"), None),
        (Memory(1.05), True),
        (Memory(1.0), False),
        (GpuTime(0.4), False),
        (OverGpuTime(2.0), True),
        (OverGpuTime(2.0, of="graphs"), None),
    ],
    ids=str,
)
def test_verdicts(target, met):
    result = Result("case", limit_ms=0.96, ms={"fusedops": 1.0, "eager": 0.9, "liger": 2.0, "tuned": 0.5})
    result.peak_mib = {"fusedops": 104, "eager": 200, "liger": 100, "tuned": 50}
    result.gpu_ms = {"fusedops": 0.5}
    assert is_met(target, result) is met
