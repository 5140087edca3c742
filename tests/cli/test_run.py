"""`fusedops run`, in processes of its own."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.hf.models import assert_same, small, tokens
from tests.hf.trainers import isolated, tokenizer

ROOT = Path(__file__).parents[2]
FUSEDOPS = ("-m", "fusedops")
NOTHING = "fusedops run: nothing was patched, as the script built no transformers.Trainer"


def python(*arguments, cwd):
    variables = {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_CACHE": str(cwd / "cache")}
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600)


ECHO = """
import atexit, pickle, sys, sibling
class Own: pass
atexit.register(lambda: print(pickle.dumps(Own())))
print(sys.argv, __file__, sys.path[0], __name__, __package__, sibling.NAME, type(__builtins__))
print("torch" in sys.modules, "transformers" in sys.modules)
"""


@pytest.mark.parametrize("program", [("folder/echo.py",), ("-m", "echo")], ids=" ".join)
def test_a_script_sees_what_python_gives_it(program, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "echo.py").write_text(ECHO)
    (folder / "sibling.py").write_text("NAME = 'sibling'")
    arguments = "--strict", "-m", "--", "--no", "a b", "", "--help", "--version", "--fp8=1", "--local_rank=3", "--"
    cwd = folder if "-m" in program else tmp_path
    ours, expected = (python(*first, *program, *arguments, cwd=cwd) for first in ((*FUSEDOPS, "run", "--no-mlp"), ()))
    assert (ours.returncode, ours.stdout) == (0, expected.stdout) and "False False\n" in expected.stdout
    assert ours.stderr.startswith(NOTHING)


ENDINGS = {
    "sys.exit(7)": 7,
    "sys.exit('why')": 1,
    "raise BrokenPipeError('why')": 1,
    "os.kill(os.getpid(), signal.SIGTERM)": -signal.SIGTERM,
    "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)": -signal.SIGINT,
    "signal.signal(15, lambda *_: sys.exit(9)); signal.raise_signal(15)": 9,
    "os.wait() if os.fork() else sys.exit()": 0,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_its_ending_passes_through(ending, tmp_path):
    (tmp_path / "end.py").write_text(f"import os, signal, sys\n{ending}")
    done = python(*FUSEDOPS, "run", "end.py", cwd=tmp_path)
    assert done.returncode == ENDINGS[ending]
    assert ("why" in done.stderr) == ("why" in ending) and done.stderr.count(NOTHING) == ("SIGTERM" not in ending)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((), "give a script"), (("gone.py",), "there is no file gone.py"), (("-m", "gone"), "there is no module gone")],
)
def test_nothing_to_run(arguments, cause, tmp_path):
    done = python(*FUSEDOPS, "run", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_launchers_rank_reaches_the_script(tmp_path):
    (tmp_path / "echo.py").write_text("import sys; print(sys.argv[1:])")
    assert (
        python(*FUSEDOPS, "--local_rank=1", "run", "echo.py", "x", cwd=tmp_path).stdout == "['--local_rank=1', 'x']\n"
    )


TRAIN = """
import copy, inspect, sys, transformers, fusedops
from tests.hf.models import assert_same, small, tiny_moe
from tests.hf.trainers import arguments, examples, recorded

class WithTeacher:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = small()

class Mine(WithTeacher, transformers.Trainer):
    pass

transformers.set_seed(0)
model = tiny_moe("qwen3_moe", num_hidden_layers=1, output_router_logits=True)
rows = examples(model)
settings = transformers.TrainingArguments(**arguments("out", "cpu", label_smoothing_factor=0.1))
kinds = transformers.Trainer, Mine
ours, stock = (kind(copy.deepcopy(model), settings, train_dataset=rows, eval_dataset=rows) for kind in kinds)
assert "forward" in vars(stock.teacher) and "train_dataset" in inspect.signature(type(ours)).parameters
fusedops.unpatch(stock)
assert_same(recorded(ours), recorded(stock))

own = fusedops.patch(model, unpad=False)
transformers.Trainer(model, transformers.TrainingArguments(**arguments("out", "cpu")), train_dataset=rows).train()
assert own.calls["loss"].fused
"""


def test_every_trainer_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = python(*launcher, *FUSEDOPS, "run", "--no-norm", "--strict", "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Patched: ") == 1 and "Patched: 1 mlp, 3 rope, 0 norm, 2 moe" in done.stderr
    assert "loss: 5 fused, 0 fell back\n  logits: 0 built" in done.stderr


OPTIMIZE = """
import transformers
from tests.hf.models import small
from tests.hf.trainers import arguments, examples

settings = transformers.TrainingArguments(**arguments("out", "cpu", optim="adamw_torch", max_steps=1))
(trainer := transformers.Trainer(model := small(), settings, train_dataset=examples(model))).train()
print(type(trainer.optimizer.optimizer).__module__)
"""


def test_it_selects_the_optimizer(tmp_path):
    (tmp_path / "train.py").write_text(OPTIMIZE)
    done = python(*FUSEDOPS, "run", "--optimizer", "train.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith("fusedops.optim.adamw\n"), done.stderr


def trl_flags(output):
    options = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": output, "report_to": "none"}
    options |= {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no"}
    return [f"--{key}={value}" for key, value in options.items()]


@pytest.mark.parametrize(
    ("name", "columns", "launcher", "calls"),
    [
        ("sft", ["text"], ("-m", "accelerate.commands.launch", "--cpu"), 2),
        ("dpo", ["prompt", "chosen", "rejected"], (), 4),
    ],
    ids=["sft", "dpo"],
)
def test_trls_own_scripts(name, columns, launcher, calls, tmp_path, monkeypatch):
    pytest.importorskip("trl", minversion="1.17")
    (model := small()).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    texts = [["".join(f"<{i}>" for i in ids) for ids in row] for row in tokens(shape=(4, len(columns), 6)).tolist()]
    lines = [json.dumps(dict(zip(columns, row, strict=True))) for row in texts]
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(lines))
    done = python(*launcher, *FUSEDOPS, "run", "-m", f"trl.scripts.{name}", *trl_flags("ours"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Patched: ") == 1 and f"loss: {calls} fused, 0 fell back" in done.stderr

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *trl_flags("stock")])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    with isolated():
        runpy.run_module(f"trl.scripts.{name}", run_name="__main__")
    start, runs = model.state_dict(), [load_file(f"{output}/model.safetensors") for output in ("ours", "stock")]
    ours, stock = ({key: run[key] - start[key] for key in run} for run in runs)
    assert all(map(torch.any, stock.values()))
    assert_same(ours, stock)
