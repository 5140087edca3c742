// TMA cannot gather, so the producer warps load indexed rows by cp.async, into the swizzled layout that TMA would give.
// With OVER_ROWS a stage takes 128 bytes from each of 128 rows; in a weight gradient, 256 bytes from each of 64. The
// WARPS divide those rows. They must keep up with the tensor cores, so where all indices are in range no copy is
// checked.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "sm90/memory.cuh"

template <bool OVER_ROWS, int WARPS>
struct row_gatherer {
  static constexpr int rows = (OVER_ROWS ? TILE_ROWS : BOX) / WARPS, lanes_a_row = 8, rows_a_copy = WARP / lanes_a_row;
  static constexpr uint32_t OUTSIDE = ~0u;
  int warp;
  uint32_t fetched[rows / WARP], source[rows / rows_a_copy];  // indices, and offsets in packets
  bool all_inside;

  // Starts loading the indices of a later step. Positions past the end repeat the last row, and are discarded later.
  __device__ void fetch(const gemm_problem &problem, const gemm_tile &tile, int step) {
    int first = (OVER_ROWS ? tile.first_row : tile.first_k + step * BOX) + warp * rows;
    int last = (OVER_ROWS ? tile.first_row + tile.rows : tile.first_k + tile.depth) - 1;
    if (tile.depth == 0 || tile.rows == 0) first = last = 0;
#pragma unroll
    for (int i = 0; i < rows / WARP; i++) fetched[i] = problem.gather[min(first + i * WARP + lane_id(), last)];
  }

  // Turns the fetched indices into offsets, and shuffles each to the lanes that copy its row.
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
    const char *first = precomputed(problem.gathered + 2 * column);
    uint32_t to = stage + (warp * rows + own_row) * 128 + (piece ^ own_row) * 16;
#pragma unroll
    for (int row = 0; row < rows; row += rows_a_copy) {
      if (OVER_ROWS && row % BOX == 0 && warp * rows + row >= tile.rows) break;
      uint32_t offset = source[row / rows_a_copy], place = (to ^ row % 8 * 16) + row * 128;
      const char *from = first + (uint64_t)offset * 16;
      bool outside = CHECKED && offset == OUTSIDE;
      copy_async_prefetching(place, from, outside || room <= 0);
      if (!OVER_ROWS) copy_async_prefetching(place + BOX_BYTES, from + 2 * BOX, outside || room <= BOX);
    }
  }
};
