// How the casts divide their work. A block has a tile of 128 x 128 values within one group, and each of its threads a
// patch of 8 x 8, whose loads are all in flight at once.
#pragma once

#include "common/divider.cuh"
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/listed.cuh"
#include "ops/fp8_cast_math.h"
#include "ops/fp8_cast_rows.h"

constexpr int CAST_TILE = FO_FP8_RUN, PATCH = PACKET, PATCHES = CAST_TILE / PATCH, CAST_THREADS = PATCHES * PATCHES;
// Tiles down a column before the next, so that the blocks in flight cover long runs of a transposed copy too.
constexpr int CAST_BAND = 16;

struct cast_grid {
  divider band, column_tiles, group_tiles;
  unsigned blocks;  // at least 1
};

struct cast_tiling : cast_grid {
  group_starts starts;
};

static inline cast_grid grid_of(const fo_cast_rows &from) {
  int64_t group_tiles = fo_max(fo_ceil_div(from.rows, CAST_TILE), 1);
  int64_t row_tiles = from.is_weight ? from.groups * group_tiles : fo_fp8_places(from.groups, from.rows) / CAST_TILE;
  int64_t bands = fo_max(fo_ceil_div(row_tiles, CAST_BAND), 1), band = fo_max(fo_ceil_div(row_tiles, bands), 1);
  int64_t column_tiles = fo_max(fo_ceil_div(from.values.shape[2], CAST_TILE), 1);
  return {divider_of(band), divider_of(column_tiles), divider_of(group_tiles), (unsigned)(bands * band * column_tiles)};
}

static inline cast_tiling tiling_of(const fo_cast_rows &from) {
  return {grid_of(from), starts_of(from.values)};
}

typedef struct {
  int64_t group, row, column;
  int64_t place;  // of `row` in a transposed copy
  int height;     // none, if the block has nothing to do
  bool valid;
} cast_tile;

// Row tiles match the padded runs of a transposed copy (see fp8_gemm.h), so a tile's group is the number of groups that
// end before it.
static __device__ __forceinline__ cast_tile find_cast_tile(const fo_cast_rows &from, const cast_grid &tiling,
                                                           uint32_t number = blockIdx.x) {
  uint32_t within = take_digit(&number, tiling.band);
  cast_tile tile = {.column = (int64_t)take_digit(&number, tiling.column_tiles) * CAST_TILE, .valid = true};
  number = number * tiling.band.divisor + within;
  int64_t end = from.rows;
  if (from.is_weight) {
    tile.row = tile.place = (int64_t)take_digit(&number, tiling.group_tiles) * CAST_TILE;
    tile.group = number;
  } else {
    tile.row = tile.place = (int64_t)number * CAST_TILE;
  }
  if (fo_given(&from.offsets)) {
    unsigned earlier = 0;
#pragma unroll 2
    for (int64_t group = threadIdx.x % WARP; group < from.groups; group += WARP) {
      tile.valid &= fo_group_is_valid(&from.offsets, group, from.rows);
      earlier += (uint64_t)fo_load_index(&from.offsets, group) / CAST_TILE + group < number;
    }
    tile.valid = __all_sync(ALL_LANES, tile.valid);
    tile.group = __reduce_add_sync(ALL_LANES, earlier);
    if (!tile.valid || tile.group >= from.groups) return tile;
    int64_t begin = fo_group_end(&from.offsets, tile.group - 1, from.rows);
    tile.row = begin + tile.place - fo_fp8_first_place(tile.group, begin);
    end = fo_load_index(&from.offsets, tile.group);
  }
  if (tile.group < from.groups) tile.height = (int)fo_max(fo_min(end - tile.row, CAST_TILE), 0);
  return tile;
}

typedef struct {
  int64_t group, row, column;
  int height;  // may be negative, or more than a patch
} cast_patch;

static __device__ __forceinline__ cast_patch patch_of(const cast_tile &tile, int down, int across) {
  return {tile.group, tile.row + down * PATCH, tile.column + across * PATCH, tile.height - down * PATCH};
}

// How many of the patch's columns an array of three dimensions has.
static __device__ __forceinline__ int columns_within(const fo_tensor &tensor, const cast_patch &patch) {
  return (int)fo_max(fo_min(tensor.shape[2] - patch.column, PATCH), 0);
}

// Whether an array of three dimensions is made of whole, aligned pieces of `count` elements. True if it is absent.
static inline bool in_pieces(const fo_tensor &tensor, int count) {
  if (!fo_given(&tensor)) return true;
  int item = fo_item_size(tensor.dtype), bytes = (int)fo_min(count * item, 16);
  return tensor.strides[2] == 1 && tensor.shape[2] % count == 0 && (uintptr_t)tensor.data % bytes == 0 &&
         tensor.strides[1] * item % bytes == 0 && groups_are_aligned(tensor, bytes);
}
