// TMA cannot gather, so the loading warps bring such rows by cp.async, into the layout that TMA would give them.
// A product's stage takes 128 bytes from each of 128 rows; a weight gradient's takes 256 bytes from each of 64.
// The WARPS divide those rows. They have only a stage's time, so the usual case tests nothing between its copies.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"

template <bool OVER_ROWS, int WARPS>
struct row_gatherer {
  static constexpr int rows = (OVER_ROWS ? TILE_ROWS : BOX) / WARPS, lanes_a_row = 8, rows_a_copy = WARP / lanes_a_row;
  static constexpr uint32_t OUTSIDE = ~0u;
  int warp;
  uint32_t fetched[rows / WARP], source[rows / rows_a_copy];  // indices, and offsets in packets
  bool all_inside;

  // Asks for the indices of a step to come. Places past the end repeat the last row, and count for nothing.
  __device__ void fetch(const gemm_problem &problem, const gemm_tile &tile, int step) {
    int first = (OVER_ROWS ? tile.first_row : tile.first_k + step * BOX) + warp * rows;
    int last = (OVER_ROWS ? tile.first_row + tile.rows : tile.first_k + tile.depth) - 1;
    if (tile.depth == 0 || tile.rows == 0) first = last = 0;
#pragma unroll
    for (int i = 0; i < rows / WARP; i++) fetched[i] = problem.gather[min(first + i * WARP + lane_id(), last)];
  }

  // Gives each lane the rows of its own copies.
  __device__ void spread(const gemm_problem &problem) {
    uint32_t offsets[rows / WARP], largest = 0;
#pragma unroll
    for (int i = 0; i < rows / WARP; i++) {
      offsets[i] = fetched[i] < problem.gathered_rows ? fetched[i] * problem.gathered_pitch : OUTSIDE;
      largest = max(largest, offsets[i]);
    }
    all_inside = __all_sync(ALL_LANES, largest != OUTSIDE);
#pragma unroll
    for (int row = 0; row < rows; row += rows_a_copy) {
      source[row / rows_a_copy] = __shfl_sync(ALL_LANES, offsets[row / WARP], row % WARP + lane_id() / lanes_a_row);
    }
  }

  template <bool CHECKED>
  __device__ void copy(const gemm_problem &problem, const gemm_tile &tile, int step, uint32_t stage) const {
    int piece = lane_id() % lanes_a_row, own_row = lane_id() / lanes_a_row;
    int column = (OVER_ROWS ? step * BOX : tile.first_row) + piece * PACKET;
    int room = (OVER_ROWS ? problem.depth : problem.height) - column;
    const char *first = kept_whole(problem.gathered + 2 * column);
    uint32_t to = stage + (warp * rows + own_row) * 128 + (piece ^ own_row) * 16;
#pragma unroll
    for (int row = 0; row < rows; row += rows_a_copy) {
      if (OVER_ROWS && row % BOX == 0 && warp * rows + row >= tile.rows) break;
      uint32_t offset = source[row / rows_a_copy], place = (to ^ row % 8 * 16) + row * 128;
      const char *from = first + (uint64_t)offset * 16;
      bool outside = CHECKED && offset == OUTSIDE;
      copy_async_ahead(place, from, outside || room <= 0);
      if (!OVER_ROWS) copy_async_ahead(place + BOX_BYTES, from + 2 * BOX, outside || room <= BOX);
    }
  }
};
