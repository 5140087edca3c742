// Reads the groups' offsets on the device. A whole warp calls these, and its lanes share out the groups.
#pragma once

#include "common/packet.cuh"
#include "ops/grouped_linear.h"

// The end of the last group, or -1 if the offsets are not valid.
static __device__ __forceinline__ int64_t grouped_rows(const fo_tensor &offsets, int64_t rows) {
  if (!fo_given(&offsets)) return rows;
  bool valid = true;
#pragma unroll 4
  for (int64_t group = threadIdx.x % WARP; group < offsets.shape[0]; group += WARP) {
    valid &= fo_group_is_valid(&offsets, group, rows);
  }
  return __all_sync(ALL_LANES, valid) ? fo_group_end(&offsets, offsets.shape[0] - 1, rows) : -1;
}

typedef struct {
  int64_t group, first, end;
} group_rows;

// Cuts each of the valid groups, and then the rows past them as one group more, into tiles of HEIGHT rows.
// Returns the rows of tile number `tile`, which are none if there are fewer tiles.
template <int HEIGHT>
static __device__ __forceinline__ group_rows find_row_tile(const fo_tensor &offsets, int64_t rows, int tile) {
  if (!fo_given(&offsets)) return {0, (int64_t)tile * HEIGHT, fo_min((tile + INT64_C(1)) * HEIGHT, rows)};
  int64_t groups = offsets.shape[0], run = groups / WARP + 1;
  auto end_of = [&](int64_t group) { return group < groups ? fo_group_end(&offsets, group, rows) : rows; };
  auto tiles_of = [&](int64_t group) { return (int)fo_ceil_div(end_of(group) - end_of(group - 1), HEIGHT); };

  int lane = threadIdx.x % WARP, own = 0;
#pragma unroll 1
  for (int64_t i = 0; i < run; i++) own += tiles_of(lane * run + i);
  int through = sum_through_lane(own, lane);
  int owner = __popc(__ballot_sync(ALL_LANES, through <= tile));
  if (owner == WARP) return {groups, rows, rows};

  tile -= __shfl_sync(ALL_LANES, through - own, owner);
  int64_t group = owner * run;
#pragma unroll 1
  for (; tile >= tiles_of(group); group++) tile -= tiles_of(group);
  int64_t first = end_of(group - 1) + (int64_t)tile * HEIGHT;
  return {group, first, fo_min(first + HEIGHT, end_of(group))};
}
