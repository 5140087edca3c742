// The finishing warps take a rounded tile from shared memory, in packets along its rows, and write what the epilogue
// makes of it. Meanwhile the multipliers are on the next tile, so an epilogue shorter than a tile's product is free.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"

// A thread keeps to one packet's columns, in every `step`-th row from `row`.
typedef struct {
  int row, step, column;
} finisher_place;

DEVICE finisher_place place_among(int columns) {
  int thread = threadIdx.x - WARP, lanes = columns / PACKET, shift = __ffs(lanes) - 1;
  return {thread >> shift, FINISHING_WARPS * WARP >> shift, (thread & (lanes - 1)) * PACKET};
}

template <fo_dtype T>
DEVICE packet<T> result_packet(const char *result, int columns, int row, int column) {
  packet<T> values;
  load_shared(shared_address(result) + row * (2 * columns + 16) + 2 * column, values.word);
  return values;
}

DEVICE char *row_of(const matrix_rows &matrix, int row) {
  return matrix.data + row * matrix.pitch;
}

template <fo_dtype T>
DEVICE void store_out(const gemm_problem &problem, void *data, int64_t offset, const packet<T> &v) {
  uint4 piece = make_uint4(v.word[0], v.word[1], v.word[2], v.word[3]);
  uint4 *to = (uint4 *)((char *)data + 2 * offset);
  if (problem.knobs & 2)
    __stcs(to, piece);
  else
    __stwb(to, piece);
}

template <fo_dtype T, int TILE, bool OVER_ROWS>
DEVICE void store_tile(const gemm_problem &problem, const gemm_tile &tile, const char *result) {
  constexpr int batch = 8;
  bool transposed = !OVER_ROWS && problem.out_transposed;
  int width = min(problem.width - tile.first_column, TILE), columns = transposed ? TILE_ROWS : TILE;
  int first_row = transposed ? tile.first_column : tile.first_row, rows = transposed ? width : tile.rows;
  finisher_place at = place_among(columns);
  if (at.column >= (transposed ? tile.rows : width)) return;
  matrix_rows out = problem.out;
  out.data +=
      tile.group * problem.out_group_pitch + 2 * (at.column + (transposed ? tile.first_row : tile.first_column));
  for (; at.row < rows; at.row += batch * at.step) {
    packet<T> values[batch];
    uint32_t to[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = at.row + i * at.step;
      to[i] = row < rows ? first_row + row : ~0u;
      if (OVER_ROWS && problem.scatter && row < rows) to[i] = problem.scatter[to[i]];
      values[i] = result_packet<T>(result, columns, min(row, rows - 1), at.column);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      if (to[i] < problem.out_rows) store_out(problem, row_of(out, to[i]), 0, values[i]);
    }
  }
}
