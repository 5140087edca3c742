"""Which nvcc the build takes, and when it has pip fetch one."""

from pathlib import Path

import pytest

from tests.install import machines

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(tmp_path):
    """Prints an expression on a machine whose only toolkits are those that the test puts in `tmp_path`."""

    def evaluate(expression, driver, choice="", architectures=""):
        variables = {
            "PATH": f"{tmp_path}/on_path/bin",
            "CUDA_HOME": f"{tmp_path}/home",
            "CUDA_PATH": "",
            "FUSEDOPS_CUDA": choice,
            "FUSEDOPS_ARCHITECTURES": architectures,
            **machines.driver(tmp_path / "driver", driver),
        }
        source = f"""
            import sys
            sys.path.insert(0, "{ROOT}/csrc")
            from building import toolkit
            toolkit.DEFAULT_HOME = "{tmp_path}/default"
            sys.path[:] = ["{tmp_path}/site"]
            print({expression})
        """
        return machines.python(source, variables)

    return evaluate


FETCHED, FOUND = "toolkit.packages_to_fetch()", "toolkit.find_toolkit()"
HOMES = {"home": "home", "on_path": "on_path", "default": "default", "pip": "site/nvidia/cu13"}


@pytest.mark.parametrize(
    ("releases", "driver", "choice", "expected"),
    [
        ({"home": "12.8", "on_path": "13.0", "default": "13.0", "pip": "13.0"}, 13000, "", "home"),
        ({"on_path": "12.8", "default": "13.0"}, None, "", "on_path"),
        ({"default": "13.2", "pip": "13.0"}, 13000, "", "pip"),
        ({"default": "13.2", "pip": "13.0"}, 13020, "", "default"),
        ({"home": "13.0", "on_path": "12.9", "default": "12.6"}, 12080, "", "default"),
        ({"default": "13.2"}, 13000, "", "default"),  # Its machine code runs.
        ({"home": "11.8", "pip": "13.0"}, 13000, "", "pip"),
        ({"home": "13.0", "default": "12.8"}, 12020, "", "default"),
        ({"home": "13.0"}, 12080, "", "home"),  # It may be building for another machine.
        ({"home": "13.0", "pip": "13.0"}, None, "pip", "pip"),
    ],
    ids=str,
)
def test_the_first_suitable_toolkit_is_taken(build, tmp_path, releases, driver, choice, expected):
    made = {name: machines.nvcc(tmp_path / HOMES[name], release) for name, release in releases.items()}
    assert build(f"{FOUND}.nvcc, {FETCHED}", driver, choice) == f"{made[expected].resolve()} []"


@pytest.mark.parametrize(
    ("release", "driver", "choice"),
    [(None, 13000, ""), ("12.4", 13010, ""), (None, None, "1"), (None, 12080, "1"), ("13.0", None, "pip")],
)
def test_nvcc_is_fetched_where_it_is_needed(build, tmp_path, release, driver, choice):
    if release:
        machines.nvcc(tmp_path / "home", release)
    assert "'nvidia-cuda-nvcc==13.0.*'" in build(FETCHED, driver, choice)
    assert "--no-build-isolation: first run pip install 'nvidia-cuda-nvcc==13.0.*'" in build(FOUND, driver, choice)


def test_without_a_driver_or_toolkit_the_build_is_for_the_cpu(build):
    assert build(f"{FOUND}, {FETCHED}", None) == "None []"


def test_an_old_toolkit_without_a_driver_stops_the_build(build, tmp_path):
    """As in a container image, where a build for the CPU would go unnoticed."""
    nvcc = machines.nvcc(tmp_path / "default", "12.4")
    message = build(FETCHED, None)
    assert f"{nvcc.resolve()} is not" in message and "FUSEDOPS_CUDA=1" in message


def test_conda_s_nvcc_counts_only_with_its_runtime(build, tmp_path):
    home = tmp_path / "on_path"
    nvcc = machines.nvcc(home, "12.9")
    (home / "conda-meta").mkdir()
    assert "'nvidia-cuda-nvcc==13.0.*'" in build(FETCHED, 13000)
    assert build(f"{FOUND}, {FETCHED}", None) == "None []"
    (libraries := home / "targets/x86_64-linux/lib").mkdir(parents=True)
    (libraries / "libcudart_static.a").touch()
    assert build(f"{FOUND}.nvcc, {FETCHED}", 13000) == f"{nvcc.resolve()} []"


def test_cuda_is_left_out_when_asked(build, tmp_path):
    machines.nvcc(tmp_path / "home", "13.0")
    assert build(f"{FOUND}, {FETCHED}", 13000, "0") == "None []"


@pytest.mark.parametrize("expression", [FETCHED, FOUND])
def test_a_driver_too_old_for_pip_s_nvcc_stops_the_build(build, expression):
    message = build(expression, 12080)
    assert "driver is too old" in message and "supports CUDA 12.8" in message and "FUSEDOPS_CUDA=0" in message


@pytest.mark.parametrize(
    ("release", "architectures", "expected"),
    [
        ("13.0", "", "sm_80 sm_89 sm_90a sm_100 sm_120 compute_80"),
        ("12.8", "", "sm_80 sm_89 sm_90a sm_100 sm_120 compute_80"),
        ("12.6", "", "sm_80 sm_89 sm_90a compute_80"),
        ("13.0", "90a", "sm_90a"),
        ("13.0", "120, 80", "sm_80 sm_120 compute_80"),
        ("12.6", "120", "error: FUSEDOPS_ARCHITECTURES has '120', but with nvcc 12.6 the choices are 80, 89, 90a"),
    ],
)
def test_the_targets(build, tmp_path, release, architectures, expected):
    machines.nvcc(tmp_path / "home", release)
    assert build(f"*{FOUND}.targets()", None, architectures=architectures) == expected


def test_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.chdir(ROOT)
    source = """
        import runpy, sysconfig, numpy, setuptools.command.build_ext
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
        runpy.run_path("setup.py")
    """
    assert "error: fusedops does not support free-threaded Python" in machines.python(source, {})


def test_an_unknown_choice_is_refused(build):
    assert build(FOUND, None, "yes") == "error: FUSEDOPS_CUDA is 'yes' but must be 0, 1 or pip"
