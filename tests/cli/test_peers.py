"""torch.compile and Liger-Kernel beside the stock and the patched model."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from fusedops.cli import peers
from fusedops.hf.core import patch_of
from tests.cli.jobs import BRIEF, prepared
from tests.hf.models import tiny_config


@pytest.fixture(autouse=True)
def _nothing_stays_compiled():
    yield
    torch.compiler.reset()


def test_compile_trains_the_stock_model_from_the_same_start(tmp_path, compare, capsys, monkeypatch):
    graphs = []

    def backend(graph, inputs):  # Inductor would take a minute.
        graphs.append(graph.code)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    tiny_config("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    status, result = compare(tmp_path, *BRIEF, "--device", "cpu", "--compile")
    run = result["peers"]["compile"]
    assert status == 0
    assert "silu" in "".join(graphs) and "fusedops" not in "".join(graphs)
    assert run["losses"] == pytest.approx(result["stock"]["losses"], rel=1e-5)
    assert run["warm_up_seconds"] > 0
    assert f"{run['tokens_per_second']:,.1f}" in capsys.readouterr().out


def test_peers_that_fail_leave_the_comparison(folder, tmp_path, compare, capsys, monkeypatch):
    def broken(model):
        assert json.loads((tmp_path / "result.json").read_text())["agrees"]  # Even a crash would not lose it.
        assert not any(map(patch_of, model.modules()))
        raise RuntimeError("no C++ compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", broken)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    status, result = compare(folder, *BRIEF, "--device", "cpu", "--compile", "--liger")
    output = capsys.readouterr().out
    assert status == 0 and "The curves agree" in output
    assert result["peers"] == {
        "compile": {"error": "RuntimeError: no C++ compiler"},
        "liger": {"error": "Liger-Kernel needs a GPU and its package (pip install liger-kernel)"},
    }
    assert all(f"did not run: {peer['error']}" in output for peer in result["peers"].values())


def test_liger_gets_the_model_within_peft_if_it_knows_its_type(folder, monkeypatch):
    """Against a stand-in, as its kernels need a GPU."""
    calls, known = [], {}

    def apply(model):
        model.model.norm.register_forward_hook(lambda *_: calls.append(type(model).__name__))

    stand_in = SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN=known, _apply_liger_kernel_to_instance=apply)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", SimpleNamespace(monkey_patch=stand_in))
    monkeypatch.setattr(peers, "_liger_lacks", lambda device: [])
    job = prepared(folder, *BRIEF, "--lora")
    assert peers.train("liger", job) == "this release of Liger-Kernel has no kernels for llama models"
    known["llama"] = apply
    assert len(peers.train("liger", job).losses) == 2
    assert calls == ["LlamaForCausalLM"] * 3  # one to warm up
