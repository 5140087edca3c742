// The parameters of the Hopper GEMM that do not depend on its epilogue, and its layout of shared memory.
//
// A tile is TILE_ROWS x TILE of the result. `left` is the A operand and gives its rows, `right` is B and gives its
// columns, and `depth` is K. The groups divide the problem in one of two ways, which the template argument OVER_ROWS
// tells apart:
// - true, as in a forward pass: they divide the rows, and each group has its own `right`;
// - false, in a weight gradient: they divide K, and each group has its own result.
// FP8 is loaded as if each two codes were one 16-bit element, and every K here counts such pairs.
#pragma once

#include <cuda.h>

#include "common/listed.cuh"
#include "common/packet.cuh"
#include "ops/grouped_linear.h"

enum {
  BOX = 64,  // TMA moves operands in boxes of 64 x 64, and a pipeline stage holds 64 of K
  BOX_BYTES = BOX * BOX * 2,
  TILE_ROWS = FO_GEMM_TILE_ROWS,
  WIDE_TILE = FO_GEMM_TILE_COLUMNS,  // the two values of TILE
  NARROW_TILE = 128,
  SUPPORT_WARPS = 4,  // the first warpgroup: one or two producer warps, then the epilogue warps
  CONSUMER_WARPS = 8,
  GEMM_THREADS = 32 * (SUPPORT_WARPS + CONSUMER_WARPS),
};
static_assert(TILE_ROWS == 2 * BOX, "each consumer warpgroup has one box of rows");

typedef struct {
  char *data;      // NULL for none
  uint32_t pitch;  // bytes
} matrix_rows;

// One tensor map can address a list of separately allocated matrices, as entries of a single vast array with a small
// stride (its entries overlap, and most are never touched). These are the indices of the real ones.
typedef struct {
  bool listed;
  int number[FO_MAX_LISTED_GROUPS];
} group_numbers;

static __device__ __forceinline__ int64_t number_of(const group_numbers &numbers, int group) {
  return numbers.listed ? numbers.number[group] : group;
}

typedef struct {
  CUtensorMap left, right[2];  // a map for each half of a tile's columns
} operand_maps;

typedef struct {
  operand_maps maps;
  // A low-rank update's operands follow along K, from the first whole stage past `depth`. TMA fills the gap with zeros.
  operand_maps update_maps;
  int update_k, update_depth;  // where they start, and how much they and the gap add to a tile's depth
  fo_tensor offsets;
  int groups, rows;          // `rows` is what the groups divide
  int height, width, depth;  // M, N and K; the one that the groups divide is unused
  int column_tiles, band, cluster;
  int splits;              // of K, each `depth` deep, with fp32 results of their own; they count among the column tiles
  uint32_t *work_counter;  // zero before and after the kernel; NULL for a static round-robin schedule
  bool right_k_major, zero_rest;
  bool skip_empty_groups;  // a weight gradient's groups with no rows get no tiles, so their results stay as they are
  bool in_fp8;             // a weight gradient's groups are then padded along K, as ops/fp8_gemm.h says
  bool ragged;             // the sizes need not be multiples of a packet, because the loss pads its buffers
  bool paired;             // a tile's halves are the same columns of gate and of up

  const int32_t *gather;  // row indices; with them, `gathered` is read in place of `left`
  const char *gathered;
  uint32_t gathered_rows, gathered_pitch;  // in packets
  const char *bias;                        // a row for each group

  matrix_rows out;     // y, dweight, pre or dpre
  fo_dtype out_dtype;  // may be left unset where it is the operands'
  uint32_t out_rows;

  group_numbers weight_numbers;
  group_starts starts;  // of `bias`, or in a weight gradient of `out`. Numbers would not reach every address.
} gemm_problem;

// The FP8 kernel's third parameter: each group's inverse scale, of the left operand and of the right.
typedef struct {
  const float *data[2];
  int64_t strides[2];
} fp8_scales;

typedef struct alignas(16) {
  int rows;  // inside the result; 0 for a block that only releases its partner's stages, and -1 at the end
  int first_row, first_column, group;
  int first_k, depth;
  int bad_offsets;   // the result is to be NaN
  int shares_right;  // the cluster's other tile has the same columns, so `right` is multicast
} gemm_tile;

// Two pipelines: a ring of operand stages from the producers to the consumers, and a single rounded tile, `result`,
// from the consumers to the epilogue warps. Each buffer has a `full` and an `empty` mbarrier.
template <int TILE>
struct gemm_shared {
  static constexpr int stages = TILE == WIDE_TILE ? 3 : 5, boxes = (TILE_ROWS + TILE) / BOX;
  // `tiles` and `claims` have no `empty` barriers. The two pipelines keep a producer at most `stages` + 3 tiles ahead
  // of any warp in its cluster, so a ring of this length is never overwritten before it is read.
  static constexpr int tiles_ahead = 16;

  char stage[stages][boxes][BOX_BYTES];
  char result[TILE * (2 * TILE_ROWS + 16)];  // transposed or not, with 16 bytes after each row against bank conflicts
  gemm_tile tiles[tiles_ahead];
  uint64_t stage_full[stages], stage_empty[stages], result_full, result_empty, claim_full[tiles_ahead];
  uint32_t claims[tiles_ahead];  // work items on their way to the cluster's other producers; see `next_item`
};
