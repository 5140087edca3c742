// A warp, and what its lanes work out together.
#pragma once

constexpr int WARP = 32;

#define ALL_LANES 0xffffffffu

// The sum of `value` over this lane and those before it. A whole warp calls this.
template <class Value, class Lane>
static __device__ __forceinline__ Value sum_through_lane(Value value, Lane lane) {
#pragma unroll
  for (Lane distance = 1; distance < WARP; distance *= 2) {
    Value below = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane >= distance) value += below;
  }
  return value;
}
