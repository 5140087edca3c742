"""The examples of docs/distributed.md."""

import pytest

from tests.hf.models import small, tokens
from tests.support import manual


@pytest.mark.ranks(2)
def test_examples(device):
    namespace = {"device": device, "model": small(device=device), "input_ids": tokens(device)}
    for block in manual.examples("distributed"):
        manual.run("distributed", block, namespace)
    assert namespace["report"].calls["loss"].fused
