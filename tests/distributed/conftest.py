"""A test marked `ranks(n)` runs on each of n gloo ranks, or with `device` "cuda" on one NCCL rank: this process.

Its arguments are pickled, so it takes parameters and no other fixtures.
"""

import inspect

import pytest

from .ranks import Ranks, only_rank


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(count): runs on every rank of a process group")


class _Pool:
    """Keeps one group of ranks for as long as the tests ask for that many."""

    ranks = None

    def run(self, count, function, arguments):
        if self.ranks is None or self.ranks.count != count:
            self.close()
            self.ranks = Ranks(count)
        try:
            self.ranks.run(function, arguments)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self.ranks is not None:
            self.ranks.close()
        self.ranks = None


@pytest.fixture(scope="package")
def _pool():
    yield (pool := _Pool())
    pool.close()


@pytest.fixture(scope="package")
def _nccl():
    with only_rank("nccl"):
        yield


@pytest.fixture(autouse=True)
def _group(request, _pool):
    if request.node.get_closest_marker("cuda") is not None:
        request.getfixturevalue("_nccl")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None or pyfuncitem.get_closest_marker("cuda") is not None:
        return None
    function, given = pyfuncitem.obj, pyfuncitem.funcargs
    given["_pool"].run(*marker.args, function, {name: given[name] for name in inspect.signature(function).parameters})
    return True
