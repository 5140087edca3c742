// Turns a cluster's turn number into its tiles, from the offsets on the device. Each loading warp runs all of it.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"
#include "tile_map.h"

// Turns only go up, so a window of 32 groups, one to a lane, slides over the offsets once.
// After the last group comes one more, of the rows that belong to none.
typedef struct {
  bool sound;
  uint32_t turns;  // in all
  int first_group;
  int begin, end;                 // this lane's group
  uint32_t first_turn, end_turn;  // and its turns
} tile_schedule;

template <bool OVER_ROWS>
DEVICE uint32_t row_tiles_of(const gemm_problem &problem, int group_rows) {
  return (uint32_t)((OVER_ROWS ? group_rows : problem.height) + TILE_ROWS - 1) / TILE_ROWS;
}

template <bool OVER_ROWS>
DEVICE uint32_t turns_of(const gemm_problem &problem, int group_rows) {
  if (!OVER_ROWS && group_rows == 0 && problem.accumulate && problem.rounded_later) return 0;
  return (row_tiles_of<OVER_ROWS>(problem, group_rows) * problem.column_tiles + problem.cluster - 1) >>
         (problem.cluster - 1);
}

template <bool OVER_ROWS>
DEVICE void slide_window(const gemm_problem &problem, int first_group, uint32_t first_turn, tile_schedule *schedule) {
  int lane = lane_id(), group = first_group + lane;
  bool real = group < problem.groups;
  bool rest = OVER_ROWS && group == problem.groups && (problem.zero_rest || !schedule->sound);
  int begin = schedule->sound && (real || rest) ? (int)fo_group_end(&problem.offsets, group - 1, problem.rows) : 0;
  int end = schedule->sound && real ? (int)fo_group_end(&problem.offsets, group, problem.rows) : 0;
  if (rest) end = schedule->sound ? problem.rows : problem.out_rows;
  uint32_t own = real || rest ? turns_of<OVER_ROWS>(problem, end - begin) : 0;
  uint32_t running = sum_through_lane(own, lane);
  schedule->first_group = first_group;
  schedule->begin = begin, schedule->end = end;
  schedule->end_turn = first_turn + running, schedule->first_turn = schedule->end_turn - own;
}

template <bool OVER_ROWS>
DEVICE tile_schedule start_schedule(const gemm_problem &problem) {
  bool sound = true;
  uint32_t turns = 0;
#pragma unroll 4
  for (int group = lane_id(); group < problem.groups; group += WARP) {
    int64_t begin = fo_group_end(&problem.offsets, group - 1, problem.rows);
    int64_t end = fo_group_end(&problem.offsets, group, problem.rows);
    sound &= begin <= end && end <= problem.rows;
    turns += turns_of<OVER_ROWS>(problem, (int)(end - begin));
    if (OVER_ROWS && problem.zero_rest && group == problem.groups - 1) {
      turns += turns_of<OVER_ROWS>(problem, problem.rows - (int)end);
    }
  }
  tile_schedule schedule = {(bool)__all_sync(ALL_LANES, sound), __reduce_add_sync(ALL_LANES, turns)};
  if (OVER_ROWS && !schedule.sound) schedule.turns = turns_of<OVER_ROWS>(problem, problem.out_rows);
  slide_window<OVER_ROWS>(problem, 0, 0, &schedule);
  return schedule;
}

// This block's tile in its cluster's `turn`. The two tiles of a turn are of one group, so they have the same depth.
template <int TILE, bool OVER_ROWS>
DEVICE gemm_tile tile_of_turn(const gemm_problem &problem, uint32_t turn, int rank, tile_schedule *schedule) {
  if (turn >= schedule->turns) return {.rows = -1};
  uint32_t later;
  while (!(later = __ballot_sync(ALL_LANES, turn < schedule->end_turn))) {
    slide_window<OVER_ROWS>(problem, schedule->first_group + WARP, __shfl_sync(ALL_LANES, schedule->end_turn, WARP - 1),
                            schedule);
  }
  int lane = __ffs(later) - 1, group = schedule->first_group + lane;
  int begin = __shfl_sync(ALL_LANES, schedule->begin, lane), end = __shfl_sync(ALL_LANES, schedule->end, lane);
  uint32_t index = (turn - __shfl_sync(ALL_LANES, schedule->first_turn, lane)) * problem.cluster + rank;
  uint32_t row_tiles = row_tiles_of<OVER_ROWS>(problem, end - begin);

  gemm_tile tile = {.group = group, .unsound = !schedule->sound};
  tile.first_k = OVER_ROWS ? 0 : begin;
  tile.depth = !OVER_ROWS ? end - begin : group < problem.groups ? problem.depth : 0;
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

// A cluster's first turn is its number. Later ones go to whoever asks first, so that a block which starts late, behind
// a collective's kernel, holds nobody up. Every turn ends in one claim, so the last claim wraps the count back to zero.
typedef struct {
  uint32_t turn, claimed;
  uint32_t letters;  // how many claims have gone through `mail`
} turn_taker;

DEVICE uint32_t cluster_count(const gemm_problem &problem) {
  return gridDim.x >> (problem.cluster - 1);
}

DEVICE bool claims_turns(const gemm_problem &problem, const tile_schedule &schedule) {
  return problem.claimed_tiles && schedule.turns > cluster_count(problem);
}

// Does not wait for the answer.
DEVICE void claim_turn(const gemm_problem &problem, const tile_schedule &schedule, int rank, turn_taker *taker) {
  if (claims_turns(problem, schedule) && rank == 0 && threadIdx.x == 0) {
    taker->claimed = atomicInc(problem.claimed_tiles, schedule.turns - 1);
  }
}

// The cluster's first warp claims the turn, and posts it to its other loading warps.
template <int TILE>
DEVICE uint32_t next_turn(const gemm_problem &problem, const tile_schedule &schedule, int rank, int warp,
                          gemm_shared<TILE> &shared, turn_taker *taker) {
  if (!claims_turns(problem, schedule)) return taker->turn += cluster_count(problem);
  uint32_t box = taker->letters % shared.tiles_ahead, parity = taker->letters / shared.tiles_ahead % 2;
  uint32_t arrived = shared_address(&shared.mail_full[box]);
  taker->letters++;
  if (rank == 0 && warp == 0) {
    if (threadIdx.x == 0) shared.mail[box] = taker->claimed;
    if (threadIdx.x == 0 && problem.cluster > 1)
      send_to_block(shared_address(&shared.mail[box]), taker->claimed, arrived, 1);
    barrier_arrive_as_warp(arrived);
  } else {
    if (warp == 0 && elected()) barrier_arrive_expecting(arrived, sizeof(uint32_t));
    barrier_wait(arrived, parity);
    taker->claimed = shared.mail[box];
  }
  return cluster_count(problem) + uniform(taker->claimed);
}
