// The tile scheduler. A work item is one tile for each block of a cluster. Items are numbered group after group, from
// the offsets on the device, so the host never needs the groups' sizes. Every producer warp runs all of this.
#pragma once

#include "common/async_copy.cuh"
#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/tile_map.h"
#include "ops/fp8_gemm.h"
#include "sm90/barrier.cuh"
#include "sm90/cluster.cuh"

// A cluster's item numbers only increase, so a window of 32 groups, one to a lane, slides over the offsets once.
// After the last group comes one more, of the rows that belong to none. With invalid offsets that is all the rows.
typedef struct {
  bool valid;
  uint32_t items;  // in all
  int first_group;
  int begin, end;                 // this lane's group
  uint32_t first_item, end_item;  // and its items
} tile_schedule;

template <bool OVER_ROWS>
DEVICE uint32_t row_tiles_of(const gemm_problem &problem, int group_rows) {
  return (uint32_t)((OVER_ROWS ? group_rows : problem.height) + TILE_ROWS - 1) / TILE_ROWS;
}

template <bool OVER_ROWS>
DEVICE uint32_t items_of(const gemm_problem &problem, int group_rows) {
  if (!OVER_ROWS && group_rows == 0 && problem.skip_empty_groups) return 0;
  return (row_tiles_of<OVER_ROWS>(problem, group_rows) * problem.column_tiles + problem.cluster - 1) >>
         (problem.cluster - 1);
}

template <bool OVER_ROWS>
DEVICE void slide_window(const gemm_problem &problem, int first_group, uint32_t first_item, tile_schedule *schedule) {
  int lane = lane_id(), group = first_group + lane;
  bool real = group < problem.groups;
  bool rest = OVER_ROWS && group == problem.groups && (problem.zero_rest || !schedule->valid);
  int begin = schedule->valid && (real || rest) ? (int)fo_group_end(&problem.offsets, group - 1, problem.rows) : 0;
  int end = schedule->valid && real ? (int)fo_group_end(&problem.offsets, group, problem.rows) : 0;
  if (rest) end = schedule->valid ? problem.rows : problem.out_rows;
  uint32_t own = real || rest ? items_of<OVER_ROWS>(problem, end - begin) : 0;
  uint32_t running = sum_through_lane(own, lane);
  schedule->first_group = first_group;
  schedule->begin = begin, schedule->end = end;
  schedule->end_item = first_item + running, schedule->first_item = schedule->end_item - own;
}

template <bool OVER_ROWS>
DEVICE tile_schedule start_schedule(const gemm_problem &problem) {
  bool valid = true;
  uint32_t items = 0;
#pragma unroll 4
  for (int group = lane_id(); group < problem.groups; group += WARP) {
    int64_t begin = fo_group_end(&problem.offsets, group - 1, problem.rows);
    int64_t end = fo_group_end(&problem.offsets, group, problem.rows);
    valid &= begin <= end && end <= problem.rows;
    items += items_of<OVER_ROWS>(problem, (int)(end - begin));
    if (OVER_ROWS && problem.zero_rest && group == problem.groups - 1) {
      items += items_of<OVER_ROWS>(problem, problem.rows - (int)end);
    }
  }
  tile_schedule schedule = {(bool)__all_sync(ALL_LANES, valid), __reduce_add_sync(ALL_LANES, items)};
  if (OVER_ROWS && !schedule.valid) schedule.items = items_of<OVER_ROWS>(problem, problem.out_rows);
  slide_window<OVER_ROWS>(problem, 0, 0, &schedule);
  return schedule;
}

// This block's tile in its cluster's `item`. The two tiles of a item are of one group, so they have the same depth.
template <int TILE, bool OVER_ROWS>
DEVICE gemm_tile tile_of_item(const gemm_problem &problem, uint32_t item, int rank, tile_schedule *schedule) {
  if (item >= schedule->items) return {.rows = -1};
  uint32_t later;
  while (!(later = __ballot_sync(ALL_LANES, item < schedule->end_item))) {
    slide_window<OVER_ROWS>(problem, schedule->first_group + WARP, __shfl_sync(ALL_LANES, schedule->end_item, WARP - 1),
                            schedule);
  }
  int lane = __ffs(later) - 1, group = schedule->first_group + lane;
  int begin = __shfl_sync(ALL_LANES, schedule->begin, lane), end = __shfl_sync(ALL_LANES, schedule->end, lane);
  uint32_t index = (item - __shfl_sync(ALL_LANES, schedule->first_item, lane)) * problem.cluster + rank;
  uint32_t row_tiles = row_tiles_of<OVER_ROWS>(problem, end - begin);

  gemm_tile tile = {.group = group, .bad_offsets = !schedule->valid};
  tile.first_k = OVER_ROWS ? 0 : begin;
  tile.depth = !OVER_ROWS ? end - begin : group < problem.groups ? problem.depth + problem.update_depth : 0;
  if (!OVER_ROWS && problem.in_fp8) {
    tile.first_k = (int)(fo_fp8_first_place(group, begin) / 2);
    tile.depth = (tile.depth + FO_FP8_RUN - 1) / FO_FP8_RUN * BOX;
  }
  if (index >= row_tiles * problem.column_tiles) return tile;
  fo_tile_place place = fo_place_tile(index, row_tiles, problem.column_tiles, problem.band);
  if (OVER_ROWS && problem.splits > 1) {
    uint32_t across = (problem.width + TILE - 1) / TILE, split = place.column / across;
    tile.first_k = (int)split * problem.depth, place.column -= split * across;
  }
  tile.first_row = (OVER_ROWS ? begin : 0) + place.row * TILE_ROWS;
  tile.rows = min((OVER_ROWS ? end : problem.height) - tile.first_row, TILE_ROWS);
  tile.first_column = place.column * (problem.paired ? TILE / 2 : TILE);
  tile.shares_right = problem.cluster > 1 && place.beside_partner;
  return tile;
}

// A cluster's first item is its own number. Later ones are claimed from an atomic counter, so that a block which starts
// late, behind a collective's kernel, delays no other. Each item is followed by exactly one claim, so the last
// `atomicInc` wraps the counter to zero for the next launch.
typedef struct {
  uint32_t item, claimed;
  uint32_t broadcasts;  // how many claims have gone through `shared.claims`
} work_cursor;

DEVICE uint32_t cluster_count(const gemm_problem &problem) {
  return gridDim.x >> (problem.cluster - 1);
}

DEVICE bool is_dynamic(const gemm_problem &problem, const tile_schedule &schedule) {
  return problem.work_counter && schedule.items > cluster_count(problem);
}

// Issues the atomic. Its result is first used in `next_item`, so the warp does not stall here.
DEVICE void claim_item(const gemm_problem &problem, const tile_schedule &schedule, int rank, work_cursor *cursor) {
  if (is_dynamic(problem, schedule) && rank == 0 && threadIdx.x == 0) {
    cursor->claimed = atomicInc(problem.work_counter, schedule.items - 1);
  }
}

// Only the cluster's first warp claims, and it broadcasts the result through `shared.claims`: to its own block by a
// plain store and an arrival, and to the other by st.async, whose four bytes complete that block's barrier.
template <int TILE>
DEVICE uint32_t next_item(const gemm_problem &problem, const tile_schedule &schedule, int rank, int warp,
                          gemm_shared<TILE> &shared, work_cursor *cursor) {
  if (!is_dynamic(problem, schedule)) return cursor->item += cluster_count(problem);
  uint32_t box = cursor->broadcasts % shared.tiles_ahead, parity = cursor->broadcasts / shared.tiles_ahead % 2;
  uint32_t arrived = shared_address(&shared.claim_full[box]);
  cursor->broadcasts++;
  if (rank == 0 && warp == 0) {
    if (threadIdx.x == 0) shared.claims[box] = cursor->claimed;
    if (threadIdx.x == 0 && problem.cluster > 1)
      send_to_block(shared_address(&shared.claims[box]), cursor->claimed, arrived, 1);
    mbarrier_arrive_as_warp(arrived);
  } else {
    if (warp == 0 && elect_one()) mbarrier_arrive_expect_tx(arrived, sizeof(uint32_t));
    mbarrier_wait(arrived, parity);
    cursor->claimed = shared.claims[box];
  }
  return cluster_count(problem) + uniform(cursor->claimed);
}
