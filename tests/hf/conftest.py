"""Fixtures for the tests of patched models."""

import pytest

from fusedops.hf.attention.lazy_mask import LazyMask


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(LazyMask, "padded", lambda _: pytest.fail("a dense mask was built"))
