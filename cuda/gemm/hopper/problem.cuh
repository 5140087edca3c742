// What the host tells the Hopper kernel, and what its warps tell each other.
//
// A tile is TILE_ROWS x TILE of the result: `left` gives its rows and `right` its columns. In a product the groups
// divide the rows and each has its own `right`; in a weight gradient they divide K, and each has its own result.
// FP8 is loaded as if each two codes were one 16-bit element, and every K here counts such pairs.
#pragma once

#include <cuda.h>

#include "loss/exponentials.cuh"
#include "ops/fp8_gemm.h"
#include "ops/grouped_gate.h"

enum {
  BOX = 64,  // operands move in boxes of 64 x 64, and a stage holds 64 of K
  BOX_BYTES = BOX * BOX * 2,
  TILE_ROWS = 2 * BOX,
  SERVING_WARPS = 4,  // they load or finish
  MULTIPLYING_WARPS = 8,
  GEMM_THREADS = 32 * (SERVING_WARPS + MULTIPLYING_WARPS),
};

typedef enum { STORE_ROWS, STORE_WEIGHT_GRADIENT, GATE_FORWARD, GATE_BACKWARD, EXPONENTIALS, STORE_SPLITS } epilogue;

typedef struct {
  char *data;      // NULL for none
  uint32_t pitch;  // bytes
} matrix_rows;

// Separate arrays are taken for some of the groups of one vast array, whose groups overlap. These are their numbers.
typedef struct {
  bool listed;
  int number[FO_MAX_LISTED_GROUPS];
} group_numbers;

static __device__ __forceinline__ int64_t number_of(const group_numbers &numbers, int group) {
  return numbers.listed ? numbers.number[group] : group;
}

typedef struct {
  const float *data;
  int64_t stride;
} group_scales;

typedef struct {
  CUtensorMap left, right[2];  // a map for each half of a tile's columns
  fo_tensor offsets;
  int groups, rows;          // `rows` is what the groups divide
  int height, width, depth;  // a weight gradient has no fixed depth, and a product no fixed height
  int column_tiles, band, cluster;
  int splits;  // of K, each `depth` deep, with fp32 results of their own; they count among the column tiles
  uint32_t *claimed_tiles;  // zero before and after the kernel; NULL to deal tiles out in turn
  bool right_k_major, zero_rest;
  bool any_classes;  // the padding of the loss's factors lets their rows end within a packet
  bool paired;       // a tile's halves are the same columns of gate and of up

  const int32_t *gather;  // with it, `gathered` is read in place of `left`
  const char *gathered;
  uint32_t gathered_rows, gathered_pitch;  // in packets
  matrix_rows bias;                        // a row for each group

  matrix_rows out;     // y, dweight, pre or dpre
  fo_dtype out_dtype;  // may be left unset where it is the operands'
  int64_t out_group_pitch;
  const int32_t *scatter;
  uint32_t out_rows;
  bool out_transposed, accumulate;
  bool rounded_later;  // the fp32 result is on its way to 16 bits, and its offsets are sound

  fo_gate gate;
  int gate_columns;
  matrix_rows hidden, pre, dscales;
  const float *scales;

  row_exponentials exponentials;

  bool in_fp8;
  group_scales inverse_scales[2];

  group_numbers weight_numbers, bias_numbers;  // the first are dweight's in a weight gradient
} gemm_problem;

// One warp can barely gather as fast as the tensor cores multiply. It gets a second, if the epilogue can spare one.
static constexpr __host__ __device__ int gathering_warps(epilogue kind) {
  return kind == GATE_BACKWARD ? 1 : 2;
}

typedef struct alignas(16) {
  int rows;  // inside the result; 0 where a block only keeps step with its cluster, and -1 when there are no more tiles
  int first_row, first_column, group;
  int first_k, depth;
  int unsound;       // the offsets are bad, so the result is NaN
  int shares_right;  // the cluster's other tile has the same columns, so each block loads half of them for both
} gemm_tile;

// A ring of operand stages from the loader to the multipliers, then one finished tile from them to the finishers.
template <int TILE>
struct gemm_shared {
  static constexpr int stages = TILE == 256 ? 3 : 5, boxes = (TILE_ROWS + TILE) / BOX;
  // A loader is at most `stages` + 3 tiles ahead of any warp in its cluster.
  static constexpr int tiles_ahead = 16;

  char stage[stages][boxes][BOX_BYTES];
  char result[TILE * (2 * TILE_ROWS + 16)];  // either way round, with 16 bytes after each row against bank conflicts
  gemm_tile tiles[tiles_ahead];
  uint64_t stage_full[stages], stage_free[stages], result_full, result_free, mail_full[tiles_ahead];
  uint32_t mail[tiles_ahead];  // claimed turns, on their way to the cluster's other loading warps; see `next_turn`
};

typedef struct {
  uint32_t stage, parity;
} ring_place;

template <int TILE>
static __device__ __forceinline__ void advance(ring_place *at) {
  if (++at->stage == gemm_shared<TILE>::stages) *at = {0, at->parity ^ 1};
}
