import json

import pytest

from fusedops.cli import main
from tests.hf.models import tiny_config


@pytest.fixture
def folder(tmp_path):
    """A model that is only a config.json."""
    tiny_config("llama", vocab_size=300).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def compare(tmp_path):
    def run(*arguments):
        path = tmp_path / "result.json"
        status = main(["compare", *map(str, arguments), "--json", str(path)])
        return status, json.loads(path.read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def refused(capsys):
    """The last line of a run that ends before any training."""

    def run(*arguments):
        assert main(["compare", *map(str, arguments)]) == 2
        output, errors = capsys.readouterr()
        assert not output
        return errors.splitlines()[-1]

    return run
