// Writes a tile of the portable GEMM. The sums pass through shared memory, so that rows go out in whole lines.
#pragma once

#include "gemm/portable_math.cuh"

enum { SUMS_PITCH = TILE + 8, SUMS_BYTES = TILE * SUMS_PITCH * 4 };

typedef struct {
  fo_tensor matrix;  // [rows, columns]
  fo_tensor index;   // picks rows
  fo_tensor bias;    // [groups, columns]
  bool accumulate, in_packets;
} gemm_result;

typedef struct {
  int64_t start, bias_start;  // of its group, in elements
  index_range rows, columns;
  bool biased, accumulate;
} result_tile;

static __device__ __forceinline__ void share_sums(const quarter_sums &sums, float *shared) {
  int lane = threadIdx.x % WARP;
  shared += (quarter_row() + lane / 4) * SUMS_PITCH + quarter_column() + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < QUARTER / 8; i++) {
#pragma unroll
    for (int j = 0; j < QUARTER / 8; j++) {
      const float *pair = sums.fragment[i / 2][j] + i % 2 * 2;
      *(float2 *)(shared + 8 * i * SUMS_PITCH + 8 * j) = make_float2(pair[0], pair[1]);
    }
  }
}

// A thread has WIDTH neighbouring columns: a packet, or one element.
template <fo_dtype T, int WIDTH>
static __device__ __forceinline__ void store_columns(const gemm_result &result, const result_tile &tile,
                                                     const float *shared) {
  constexpr int ACROSS = TILE / WIDTH, DOWN = TILE_THREADS / ACROSS, BATCH = 4;
  const fo_tensor &matrix = result.matrix;
  int place = threadIdx.x % ACROSS * WIDTH, height = (int)(tile.rows.end - tile.rows.first);
  int64_t column = tile.columns.first + place, start = tile.start + column * matrix.strides[1];
  if (column >= tile.columns.end) return;
  float bias[WIDTH] = {};
  if (tile.biased) {
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      bias[i] = fo_load(&result.bias, tile.bias_start + (column + i) * result.bias.strides[1]);
    }
  }
  // The compiler cannot move a load above a store, so a batch of rows is read first.
#pragma unroll 1
  for (int top = threadIdx.x / ACROSS; top < height; top += BATCH * DOWN) {
    int64_t rows[BATCH];
    float before[BATCH][WIDTH] = {};
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      int row = top + b * DOWN;
      rows[b] = row < height ? fo_indexed_row(&matrix, &result.index, tile.rows.first + row) : -1;
      if (rows[b] < 0 || !tile.accumulate) continue;
      if constexpr (WIDTH == PACKET) {
        unpack(load_packet<T>(matrix.data, start + rows[b] * matrix.strides[0]), before[b]);
      } else {
        before[b][0] = fo_load(&matrix, start + rows[b] * matrix.strides[0]);
      }
    }
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      if (rows[b] < 0) continue;
      const float *sums = (const float *)__builtin_assume_aligned(shared + (top + b * DOWN) * SUMS_PITCH + place,
                                                                  WIDTH == PACKET ? 16 : 4);
      float values[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; i++) values[i] = sums[i] + bias[i] + before[b][i];
      if constexpr (WIDTH == PACKET) {
        store_packet(matrix.data, start + rows[b] * matrix.strides[0], pack<T>(values));
      } else {
        fo_store(&matrix, start + rows[b] * matrix.strides[0], values[0]);
      }
    }
  }
}

// Compiled once for all the kernels. The same thread has the same elements in every call.
static __device__ __noinline__ void store_tile(const gemm_result &result, result_tile tile, const float *shared) {
  if (!result.in_packets) {
    store_columns<FO_ABSENT, 1>(result, tile, shared);
  } else if (result.matrix.dtype == FO_BF16) {
    store_columns<FO_BF16, PACKET>(result, tile, shared);
  } else if (result.matrix.dtype == FO_F16) {
    store_columns<FO_F16, PACKET>(result, tile, shared);
  } else {
    store_columns<FO_F32, PACKET>(result, tile, shared);
  }
}
