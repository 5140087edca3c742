"""The Hopper GEMM's order of tiles, compiled for the CPU."""

import ctypes
import itertools
import subprocess
from pathlib import Path

import pytest

SOURCE = """
#include "gemm/hopper/tile_map.h"
fo_tile_place place(uint32_t index, uint32_t rows, uint32_t columns, uint32_t band) {
  return fo_place_tile(index, rows, columns, band);
}
"""


class Place(ctypes.Structure):
    _fields_ = (("row", ctypes.c_uint32), ("column", ctypes.c_uint32), ("beside_partner", ctypes.c_bool))


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    library = tmp_path_factory.mktemp("tile_map") / "tile_map.so"
    root = Path(__file__).parents[2]
    command = ["cc", "-shared", "-fPIC", f"-I{root}/csrc", f"-I{root}/cuda", "-xc", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    place = ctypes.CDLL(str(library)).place
    place.restype = Place
    return lambda rows, columns, band: [place(index, rows, columns, band) for index in range(rows * columns)]


@pytest.mark.parametrize("band", [1, 2, 3, 4, 7, 16, 1024])
def test_each_tile_comes_once_and_partners_agree(places, band):
    for rows, columns in itertools.product(range(1, 70), range(1, 6)):
        found = places(rows, columns, band)
        assert sorted((p.row, p.column) for p in found) == list(itertools.product(range(rows), range(columns)))
        # A block that waits for half of a tile from a partner that loads another would hang, or multiply the wrong one.
        for index, place in enumerate(found):
            assert place.beside_partner == (index ^ 1 < len(found) and found[index ^ 1].column == place.column)


def test_short_tiles_share_a_cluster(places):
    assert [(p.row, p.column) for p in places(3, 2, 16)] == [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (0, 1)]
