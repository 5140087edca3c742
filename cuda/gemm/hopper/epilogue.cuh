// What all epilogues share, and the plain store. The epilogue warps read a rounded tile from shared memory, in packets
// along its rows. The consumers are already on the next tile, so an epilogue that is shorter than the mainloop is free.
#pragma once

#include "gemm/hopper/epilogue_params.h"
#include "sm90/memory.cuh"

// A thread keeps to one packet's columns, in every `step`-th row from `row`.
typedef struct {
  int row, step, column;
} epilogue_place;

DEVICE epilogue_place place_among(int columns, int warps) {
  int thread = threadIdx.x - (SUPPORT_WARPS - warps) * WARP, lanes = columns / PACKET, shift = __ffs(lanes) - 1;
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

// `matrix` from this column on. All lanes of the warp must call this.
DEVICE matrix_rows from_column(const matrix_rows &matrix, int column) {
  return {precomputed(matrix.data + 2 * column), matrix.pitch};
}

template <fo_dtype T, int TILE, class Epilogue>
DEVICE void store_tile(const gemm_problem &problem, const Epilogue &epilogue, const gemm_tile &tile, const char *result,
                       int warps) {
  constexpr int batch = 8;
  constexpr bool over_rows = is_over_rows<Epilogue>;
  bool transposed = stores_transposed(epilogue);
  int width = min(problem.width - tile.first_column, TILE), columns = transposed ? TILE_ROWS : TILE;
  int first_row = transposed ? tile.first_column : tile.first_row, rows = transposed ? width : tile.rows;
  epilogue_place at = place_among(columns, warps);
  matrix_rows out = from_column(problem.out, at.column + (transposed ? tile.first_row : tile.first_column));
  if constexpr (!over_rows) out.data += packet<T>::item_size * problem.starts[tile.group];
  uint32_t stored_rows = at.column < (transposed ? tile.rows : width) ? problem.out_rows : 0;
#pragma unroll 1
  for (; at.row < rows; at.row += batch * at.step) {
    packet<T> values[batch];
    uint32_t to[batch];
#pragma unroll
    for (int i = 0; i < batch; i++) {
      int row = min(at.row + i * at.step, rows - 1);
      if constexpr (over_rows) {
        to[i] = epilogue.scatter && !tile.bad_offsets ? epilogue.scatter[first_row + row] : first_row + row;
      } else {
        to[i] = first_row + row;
      }
      values[i] = result_packet<T>(result, columns, row, at.column);
    }
#pragma unroll
    for (int i = 0; i < batch; i++) {
      // Nothing reads a weight gradient soon. A streaming store is a tenth faster where stores are the bottleneck.
      store_if<!over_rows>(at.row + i * at.step < rows && to[i] < stored_rows, row_of(out, to[i]), values[i].word);
    }
  }
}
