// The finishing warps take a rounded tile from shared memory, in packets along its rows, and write what the epilogue
// makes of it. Meanwhile the multipliers are on the next tile, so an epilogue shorter than a tile's product is free.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"

// A thread keeps to one packet's columns, in every `step`-th row from `row`.
typedef struct {
  int row, step, column;
} finisher_place;

DEVICE finisher_place place_among(int columns, int warps) {
  int thread = threadIdx.x - (SERVING_WARPS - warps) * WARP, lanes = columns / PACKET, shift = __ffs(lanes) - 1;
  return {thread >> shift, warps * WARP >> shift, (thread & (lanes - 1)) * PACKET};
}

template <fo_dtype T>
DEVICE packet<T> result_packet(const char *result, int columns, int row, int column) {
  packet<T> values;
  load_shared(shared_address(result) + row * (2 * columns + 16) + 2 * column, values.word);
  return values;
}

DEVICE char *row_of(const matrix_rows &matrix, uint32_t row) {
  return matrix.data + (uint64_t)row * matrix.pitch;
}

// For whole warps.
DEVICE matrix_rows from_column(const matrix_rows &matrix, int column) {
  return {kept_whole(matrix.data + 2 * column), matrix.pitch};
}

template <fo_dtype T, int TILE, bool OVER_ROWS>
DEVICE void store_tile(const gemm_problem &problem, const gemm_tile &tile, const char *result, int warps) {
  constexpr int batch = 8;
  bool transposed = !OVER_ROWS && problem.out_transposed;
  int width = min(problem.width - tile.first_column, TILE), columns = transposed ? TILE_ROWS : TILE;
  int first_row = transposed ? tile.first_column : tile.first_row, rows = transposed ? width : tile.rows;
  finisher_place at = place_among(columns, warps);
  matrix_rows out = from_column(problem.out, at.column + (transposed ? tile.first_row : tile.first_column));
  if (!OVER_ROWS) out.data += number_of(problem.weight_numbers, tile.group) * problem.out_group_pitch;
  uint32_t stored_rows = at.column < (transposed ? tile.rows : width) ? problem.out_rows : 0;
#pragma unroll 1
  for (; at.row < rows; at.row += batch * at.step) {
    packet<T> values[batch];
    uint32_t to[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = min(at.row + i * at.step, rows - 1);
      to[i] = OVER_ROWS && problem.scatter && !tile.unsound ? problem.scatter[first_row + row] : first_row + row;
      values[i] = result_packet<T>(result, columns, row, at.column);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      // Nothing reads a weight gradient soon, and streaming it is a tenth faster where it is all the work.
      store_if<!OVER_ROWS>(at.row + i * at.step < rows && to[i] < stored_rows, row_of(out, to[i]), values[i].word);
    }
  }
}
