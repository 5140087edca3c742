"""`fusedops compare` refuses what it cannot use, in one line, and overwrites no input."""

import os

import pytest
import transformers

from fusedops.cli import main
from tests.cli.jobs import SHORT


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["text", "model/config.json", "model/templates/chat.jinja", "blob"])
def test_no_input_is_overwritten(name, link, folder, capsys, monkeypatch):
    here = folder.parent
    monkeypatch.chdir(here)
    (folder / "templates").mkdir()
    for each in ("text", "model/templates/chat.jinja", "blob"):
        (here / each).write_text("to be " * 500)
    (folder / "notes.md").symlink_to(here / "blob")  # as in the hub's cache
    before = (here / name).read_bytes()
    if link:
        link(here / name, "link")
    assert main(["compare", "model", *SHORT, "--text", "text", "--json", "link" if link else f"model/../{name}"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert (here / name).read_bytes() == before


def test_a_refused_run_leaves_the_output_as_it_was(tmp_path):
    (tmp_path / "old.json").write_text("{}")
    for name in ("old.json", "new.json"):
        assert main(["compare", "--device", "tpu", "--json", str(tmp_path / name)]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "{}"}


BAD_INPUT = {
    "--text missing.txt": "cannot read missing.txt: No such file",
    "--text short.txt": "too little text",
    "--text binary.txt": "is not UTF-8",
    "./missing": "not a folder with a config.json",
    "not/a/model": "cannot load not/a/model",  # an impossible name, refused before any request
    "broken": "cannot load broken",
    "encoder": "not a causal language model",
    "model --seq-len 65": "the model has 64 positions",
    "--device tpu": "--device must be",
    "--device cuda:99": "there is no device cuda:99",
    "marked": "no byte-order mark",
    "--json missing/out.json": "cannot write",
    "--json model": "cannot write model: Is a directory",
    "--json /proc/out.json": "cannot write",  # even for root
    "model --steps 4611686018427387904": "out of memory",
    "model --packed --steps 4611686018427387904": "out of memory",
    "model --lora-targets q_proj,k_prog": "no layer named k_prog",
}


@pytest.mark.parametrize("arguments", BAD_INPUT)
def test_bad_input_gets_one_line(arguments, folder, capsys, monkeypatch):
    here = folder.parent
    monkeypatch.chdir(here)
    (here / "short.txt").write_text("Too short.")
    (here / "binary.txt").write_bytes(b"\xff\xfe\x00")
    (here / "broken").mkdir()
    (here / "broken" / "config.json").write_text("{")
    (here / "marked").mkdir()
    (here / "marked" / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    transformers.ViTConfig().save_pretrained(here / "encoder")
    assert main(["compare", *arguments.split()]) == 2
    output, errors = capsys.readouterr()
    (line,) = errors.splitlines()
    assert BAD_INPUT[arguments] in line
    assert not output  # The work had not begun.


@pytest.mark.parametrize(
    "arguments",
    [
        "--steps 1",
        "--batch-size 0",
        "--lr nan",
        "--lr fast",
        "--dtype int8",
        "--lora 0",
        "--lora ./model",
        "--lora-dropout 1",
        "--packed --padded",
        "--data a --text b",
    ],
)
def test_bad_options(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["compare", *arguments.split()])
    assert stop.value.code == 2
    assert f"argument {arguments.split()[0]}" in capsys.readouterr().err.splitlines()[-1]
