// The order of one group's tiles in the Hopper GEMM. It is plain C so that it can be tested without a GPU.
//
// Tiles that run at the same time should share their operands in L2, so the rows are cut into bands (a grouped
// rasterisation), and each band is walked a column at a time. A cluster takes two tiles in a row. Every other column is
// walked upwards, so that in a band of odd height the two tiles left over, which are the short ones, end up in the same
// cluster.
#pragma once

#include "dtype.h"

typedef struct {
  uint32_t row, column;  // in tiles
  bool beside_partner;   // the tile numbered `index ^ 1` is in the same column
} fo_tile_place;

// `index` is below rows * columns. Bands are about `band` high: a thin last one would read every column for little.
FO_INLINE fo_tile_place fo_place_tile(uint32_t index, uint32_t rows, uint32_t columns, uint32_t band) {
  uint32_t first_row = 0, height = rows;
  if (2 * rows >= 3 * band) {
    uint32_t bands = (rows + band / 2) / band, even = ((rows + bands - 1) / bands + 1) & ~1u;
    first_row = index / (even * columns) * even;
    height = rows - first_row < even ? rows - first_row : even;
  }
  uint32_t within = index - first_row * columns, column = within / height, down = within - column * height;
  fo_tile_place place = {first_row + (column % 2 ? height - 1 - down : down), column,
                         index % 2 ? down > 0 : down + 1 < height};
  return place;
}
