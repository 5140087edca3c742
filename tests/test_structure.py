"""The package keeps its shape: imports run one way, and torch's private names stay in one file."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusedops
from fusedops import _torch
from tests.hf.models import assert_same, tiny, train_step, twins

PACKAGE = Path(fusedops.__file__).parent
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
FILES = {name.removesuffix("__init__").rstrip("."): path for name, path in FILES.items()}
# From the bottom up. The package's own __init__, "", loads the parts that need torch only when they are asked for.
LAYERS = [
    {"_C", "_torch"},
    {"runtime", "kernel_config", "registration"},
    {"arrays"},
    {"ops"},
    {"autograd"},
    {"functional", "fp8"},
    {"nn", "optim"},
    {"hf"},
    {""},
    {"cli"},
    {"__main__"},
]


def imports_of(name):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{name} has a relative import"
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                package, _, inner = path.partition(".")
                if package == "fusedops":
                    yield inner if inner in FILES or inner == "_C" else inner.rpartition(".")[0]


def test_imports_run_one_way():
    def level(name):
        return next(index for index, layer in enumerate(LAYERS) if name.partition(".")[0] in layer)

    graph = {name: set(imports_of(name)) - {name} for name in FILES}
    assert len(graph) > 100 and "arrays" in graph["ops.rope"]
    assert not [(name, other) for name in graph for other in graph[name] if level(other) > level(name)]
    graphlib.TopologicalSorter(graph).prepare()  # It raises at a cycle.


def test_no_folder_of_hf_is_crowded():
    folders = [path.parent for path in (PACKAGE / "hf").rglob("__init__.py")]
    assert max(len(list(folder.glob("*.py"))) for folder in folders) <= 15


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_patching_without_fp8_does_not_load_it():
    code = "import sys, torch, fusedops; fusedops.patch(norm := torch.nn.LayerNorm(8)); norm(torch.ones(2, 8))"
    assert python(code + "; print(norm._fusedops_patch.counter.fused, 'fusedops.fp8' in sys.modules)") == "1 False\n"


def test_torchs_private_names_are_in_one_file():
    private = re.compile(r"\b(torch(\.\w+)*|Tensor)\._(?!_)\w+|from torch[\w.]* import .*\b_(?!_)|\._\w*_hooks\b")
    found = [(name, match[0]) for name, path in FILES.items() for match in private.finditer(path.read_text())]
    assert found and {name for name, _ in found} == {"_torch"}


def test_this_torch_has_every_private_name():
    assert not [name for name, (_, feature, *_) in _torch._NAMES.items() if _torch.missing(feature)]


@pytest.mark.parametrize("name", _torch._NAMES)
def test_a_torch_that_lacks_a_name_still_trains_and_says_what_it_lost(name, monkeypatch):
    _, *features = _torch._NAMES[name]
    getattr(_torch, name)
    monkeypatch.delitem(vars(_torch), name)
    monkeypatch.setitem(_torch._NAMES, name, ("torch:_gone", *features))
    monkeypatch.setattr(_torch, "disabled", {})
    stock, model, report = twins(tiny(num_hidden_layers=1))
    assert_same(train_step(model), train_step(stock))
    assert report.calls["norm"].fused == 3
    assert report.counts["loss"] == (_torch.LOSS not in features)
    assert _torch.missing(features[0])
    assert f"Disabled: {features[0]}, as this release of torch has no `torch._gone`" in str(report)
