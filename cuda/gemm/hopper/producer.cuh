// The producer warps find the block's tiles and fill the pipeline with their operands. A second producer only gathers.
#pragma once

#include "gemm/hopper/gather.cuh"
#include "gemm/hopper/schedule.cuh"
#include "sm90/tma.cuh"

template <bool K_MAJOR, bool MULTICAST>
DEVICE void load_boxes(int count, uint32_t to, const CUtensorMap *map, int first, int k, int group, uint32_t full) {
#pragma unroll
  for (int box = 0; box < count; box++, first += BOX) {
    tma_load<MULTICAST>(to + box * BOX_BYTES, map, K_MAJOR ? k : first, K_MAJOR ? first : k, group, full);
  }
}

// Whether the stage that starts at k holds a low-rank update's operands, which are never gathered.
template <bool OVER_ROWS>
DEVICE bool is_update(const gemm_problem &problem, int k) {
  return OVER_ROWS && problem.update_depth > 0 && k >= problem.update_k;
}

// Issues one stage's TMA loads. Where a cluster's tiles share their columns, each block multicasts half of `right`.
template <int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR, bool GATHERS>
DEVICE void request_boxes(const gemm_problem &problem, const gemm_tile &tile, int k, int rank, uint32_t stage,
                          uint32_t full) {
  constexpr int half = TILE / 2 / BOX;
  bool updates = is_update<OVER_ROWS>(problem, k);
  const operand_maps *maps = updates ? &problem.update_maps : &problem.maps;
  k -= updates ? problem.update_k : 0;
  int left_boxes = GATHERS && !updates ? 0 : tile.rows > BOX ? 2 : 1, group = OVER_ROWS ? tile.group : 0;
  int apart = problem.paired ? 0 : TILE / 2;
  mbarrier_arrive_expect_tx(full, (left_boxes + 2 * half) * BOX_BYTES);
  auto load_half = [&](auto load, int which) {
    load(half, stage + (2 + which * half) * BOX_BYTES, &maps->right[which], tile.first_column + which * apart, k, group,
         full);
  };
  if (tile.shares_right) {
    load_half(load_boxes<RIGHT_K_MAJOR, true>, rank);
  } else {
    load_half(load_boxes<RIGHT_K_MAJOR, false>, 0), load_half(load_boxes<RIGHT_K_MAJOR, false>, 1);
  }
#pragma unroll
  for (int box = 0; box < 2; box++) {
    if (box >= left_boxes) break;
    load_boxes<OVER_ROWS || RIGHT_K_MAJOR, false>(1, stage + box * BOX_BYTES, &maps->left, tile.first_row + box * BOX,
                                                  k, 0, full);
  }
}

typedef enum { LOAD_NOTHING, LOAD_BOXES, LOAD_AND_GATHER } loading;

template <int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR, loading LOADING, int WARPS>
DEVICE void fill_stages(const gemm_problem &problem, gemm_shared<TILE> &shared, const gemm_tile &tile, int step,
                        int end, int rank, row_gatherer<OVER_ROWS, WARPS> &gatherer, pipeline_state *at) {
  constexpr bool gathers = LOADING == LOAD_AND_GATHER;
#pragma unroll 1
  for (; step < end; step++, advance<gemm_shared<TILE>::stages>(at)) {
    if (gathers && !OVER_ROWS && (step + 1) * BOX < tile.depth) {
      gatherer.spread(problem);
      gatherer.fetch(problem, tile, step + 1);
    }
    uint32_t stage = shared_address(shared.stage[at->stage]), full = shared_address(&shared.stage_full[at->stage]);
    mbarrier_wait(shared_address(&shared.stage_empty[at->stage]), at->parity);
    bool leads = LOADING == LOAD_BOXES || gatherer.warp == 0;
    if (LOADING == LOAD_NOTHING) {
      if (leads) mbarrier_arrive_as_warp(full);
    } else if (leads && elect_one()) {
      request_boxes<TILE, OVER_ROWS, RIGHT_K_MAJOR, gathers>(problem, tile, tile.first_k + step * BOX, rank, stage,
                                                             full);
    }
    bool copies = gathers && !is_update<OVER_ROWS>(problem, step * BOX);
    if (copies && gatherer.all_inside) {
      gatherer.template copy<false>(problem, tile, step, stage);
    } else if (copies) {
      gatherer.template copy<true>(problem, tile, step, stage);
    }
    if (gathers || (LOADING == LOAD_NOTHING && problem.gather)) mbarrier_arrive_after_copies(full);
  }
}

// The consumers learn of a tile by waiting for its first stage, and only then read `shared.tiles`. So every tile takes
// at least one stage, even with nothing to load, and so does the marker of the end.
template <int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR, int GATHERERS>
DEVICE void run_producer(const gemm_problem &problem, gemm_shared<TILE> &shared, int warp) {
  int rank = blockIdx.x & (problem.cluster - 1);
  tile_schedule schedule = start_schedule<OVER_ROWS>(problem);
  work_cursor cursor = {blockIdx.x >> (problem.cluster - 1)};
  gemm_tile next = tile_of_item<TILE, OVER_ROWS>(problem, cursor.item, rank, &schedule);
  bool gathers = GATHERERS > 0 && problem.gather;
  row_gatherer<OVER_ROWS, GATHERERS ? GATHERERS : 1> gatherer = {warp};
  if (gathers) gatherer.fetch(problem, next, 0);

  pipeline_state at = {0, 1};
  for (uint32_t count = 0;; count++) {
    gemm_tile tile = next;
    if (warp == 0 && elect_one()) shared.tiles[count % shared.tiles_ahead] = tile;
    __syncwarp();
    if (OVER_ROWS && tile.depth > 0) tile.group = (int)number_of(problem.weight_numbers, tile.group);
    if (OVER_ROWS && gathers) gatherer.spread(problem);
    // Scheduling the next tile is interleaved with this one's loads, to hide its latency: the atomic is issued three
    // stages before the end, and its result is used before the last stage.
    enum { START, CLAIM, FIND };
    int last = max(tile.depth - 1, 0) / BOX;
#pragma unroll 1
    for (int part = START, step = 0; part <= FIND; part++) {
      if (part == CLAIM && tile.rows >= 0) claim_item(problem, schedule, rank, &cursor);
      if (part == FIND && tile.rows >= 0) {
        uint32_t item = next_item(problem, schedule, rank, warp, shared, &cursor);
        next = tile_of_item<TILE, OVER_ROWS>(problem, item, rank, &schedule);
        if (!OVER_ROWS && gathers) gatherer.spread(problem);
        if (gathers) gatherer.fetch(problem, next, 0);
      }
      int end = part == START ? max(last - 2, 0) : part == CLAIM ? last : last + 1;
#define FILL(how) \
  fill_stages<TILE, OVER_ROWS, RIGHT_K_MAJOR, how>(problem, shared, tile, step, end, rank, gatherer, &at)
      tile.rows <= 0 || tile.depth == 0 ? FILL(LOAD_NOTHING) : gathers ? FILL(LOAD_AND_GATHER) : FILL(LOAD_BOXES);
#undef FILL
      step = end;
    }
    if (tile.rows < 0) break;
  }
  // The other block's consumers arrive on this block's `empty` barriers, so it must not exit until they have released
  // every stage. The exception is the stage that marked the end, which is never released.
  for (int i = 1; i < shared.stages && warp == 0 && problem.cluster > 1; i++, advance<gemm_shared<TILE>::stages>(&at)) {
    mbarrier_wait(shared_address(&shared.stage_empty[at.stage]), at.parity);
  }
}
