// The loading warp: finds the block's tiles and fills the ring with their operands.
#pragma once

#include "gemm/hopper/schedule.cuh"

// TMA cannot gather, so these rows come by cp.async, into the layout that TMA would give them. A product's stage takes
// 128 bytes from each of 128 rows; a weight gradient's takes 256 bytes from each of 64.
template <bool OVER_ROWS>
struct row_gatherer {
  static constexpr int rows = OVER_ROWS ? TILE_ROWS : BOX, copies = 2 * BOX_BYTES / 16 / WARP;
  static constexpr int rows_a_copy = rows / copies, lanes_a_row = WARP / rows_a_copy;
  uint32_t fetched[rows / WARP], source[copies];

  // Asks for the indices of a step to come.
  __device__ void fetch(const gemm_problem &problem, const gemm_tile &tile, int step) {
    const int32_t *indices = problem.gather + (OVER_ROWS ? tile.first_row : tile.first_k + step * BOX) + threadIdx.x;
    int count = OVER_ROWS ? tile.rows : tile.depth - step * BOX;
#pragma unroll
    for (int i = 0; i < rows / WARP; i++) {
      fetched[i] = ~0u;
      if (i * WARP + (int)threadIdx.x < count) fetched[i] = indices[i * WARP];
    }
  }

  __device__ void spread() {
#pragma unroll
    for (int i = 0; i < copies; i++) {
      int row = i * rows_a_copy;
      source[i] = __shfl_sync(~0u, fetched[row / WARP], row % WARP + threadIdx.x / lanes_a_row);
    }
  }

  __device__ void copy(const gemm_problem &problem, const gemm_tile &tile, int step, uint32_t stage) const {
    int piece = threadIdx.x % lanes_a_row, column = (OVER_ROWS ? step * BOX : tile.first_row) + piece * PACKET;
    uint32_t usable_rows = column < (OVER_ROWS ? problem.depth : problem.height) ? problem.gathered_rows : 0;
    const char *from = problem.gathered + 2 * (int64_t)column;
    int own_row = threadIdx.x / lanes_a_row;
    uint32_t to = stage + piece / 8 * BOX_BYTES + own_row * 128 + (piece % 8 ^ own_row) * 16;
#pragma unroll
    for (int i = 0; i < copies; i++) {
      int row = i * rows_a_copy;
      if (row == BOX && tile.rows <= BOX) break;
      copy_async_ahead((to ^ row % 8 * 16) + row * 128, row_address(from, source[i], problem.gathered_pitch),
                       source[i] >= usable_rows);
    }
  }
};

template <bool K_MAJOR, bool TO_BOTH>
DEVICE void load_boxes(int count, uint32_t to, const CUtensorMap *map, int first, int k, int group, uint32_t full) {
#pragma unroll
  for (int box = 0; box < count; box++, first += BOX) {
    load_box<TO_BOTH>(to + box * BOX_BYTES, map, K_MAJOR ? k : first, K_MAJOR ? first : k, group, full);
  }
}

// Where the blocks of a cluster share their columns, each loads half of them for both.
template <int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR>
DEVICE void request_boxes(const gemm_problem &problem, const gemm_tile &tile, int k, int rank, uint32_t stage,
                          uint32_t full) {
  constexpr int half = TILE / 2 / BOX;
  int left_boxes = problem.gather ? 0 : tile.rows > BOX ? 2 : 1, group = OVER_ROWS ? tile.group : 0;
  int apart = problem.paired ? 0 : TILE / 2;
  barrier_arrive_expecting(full, (left_boxes + 2 * half) * BOX_BYTES);
  auto load_half = [&](auto load, int which) {
    load(half, stage + (2 + which * half) * BOX_BYTES, &problem.right[which], tile.first_column + which * apart, k,
         group, full);
  };
  if (tile.shares_right) {
    load_half(load_boxes<RIGHT_K_MAJOR, true>, rank);
  } else {
    load_half(load_boxes<RIGHT_K_MAJOR, false>, 0), load_half(load_boxes<RIGHT_K_MAJOR, false>, 1);
  }
  if (left_boxes > 0) load_boxes<OVER_ROWS, false>(1, stage, &problem.left, tile.first_row, k, 0, full);
  if (left_boxes > 1)
    load_boxes<OVER_ROWS, false>(1, stage + BOX_BYTES, &problem.left, tile.first_row + BOX, k, 0, full);
}

// Every tile takes at least one stage, even with nothing to load, since that is how it reaches the multipliers.
template <int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR>
DEVICE void load_tiles(const gemm_problem &problem, gemm_shared<TILE> &shared) {
  int rank = blockIdx.x & (problem.cluster - 1);
  tile_schedule schedule = start_schedule<OVER_ROWS>(problem);
  turn_taker taker = {blockIdx.x >> (problem.cluster - 1)};
  gemm_tile next = tile_of_turn<TILE, OVER_ROWS>(problem, taker.turn, rank, &schedule);
  row_gatherer<OVER_ROWS> gatherer;
  if (problem.gather) gatherer.fetch(problem, next, 0);

  ring_place at = {0, 1};
  for (bool more = true; more;) {
    gemm_tile tile = next;
    more = tile.rows >= 0;
    bool loads = tile.rows > 0 && tile.depth > 0;
    int last = max(tile.depth - 1, 0) / BOX;
#pragma unroll 1
    for (int step = 0; step <= last; step++, advance<TILE>(&at)) {
      // The next tile is found a little at a time, while this warp would be waiting for a stage anyway.
      if (more && step == max(last - 2, 0)) claim_turn(problem, schedule, rank, &taker);
      if (more && step == last) {
        uint32_t turn = next_turn(problem, schedule, rank, shared, &taker);
        next = tile_of_turn<TILE, OVER_ROWS>(problem, turn, rank, &schedule);
      }
      if (problem.gather) {
        if (!OVER_ROWS || step == 0) gatherer.spread();
        if (step == last) {
          gatherer.fetch(problem, next, 0);
        } else if (!OVER_ROWS) {
          gatherer.fetch(problem, tile, step + 1);
        }
      }

      uint32_t stage = shared_address(shared.stage[at.stage]), full = shared_address(&shared.stage_full[at.stage]);
      barrier_wait(shared_address(&shared.stage_free[at.stage]), at.parity);
      __syncwarp();
      if (problem.gather) {
        if (loads) gatherer.copy(problem, tile, step, stage);
        barrier_arrive_after_copies(full);
      }
      if (elected()) {
        if (step == 0) shared.stage_tile[at.stage] = tile;
        if (loads) {
          request_boxes<TILE, OVER_ROWS, RIGHT_K_MAJOR>(problem, tile, tile.first_k + step * BOX, rank, stage, full);
        } else {
          barrier_arrive(full);
        }
      }
    }
  }
}
