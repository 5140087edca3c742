// A warp, and what its lanes work out together.
#pragma once

#include <stdint.h>

constexpr int WARP = 32;

#define ALL_LANES 0xffffffffu

#define DEVICE static __device__ __forceinline__

DEVICE int lane_id() {
  return threadIdx.x % WARP;
}

// threadIdx.x, for a loop that has too few registers to keep all that the compiler would work out from it beforehand.
DEVICE uint32_t thread_read_again() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers and branches. A wgmma
// behind a branch that it thinks divergent is serialised.
DEVICE int uniform(int value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

// A barrier among THREADS of the block. Number 0 belongs to __syncthreads.
template <int THREADS>
DEVICE void sync_named_barrier(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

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

// Sums each of COUNT values over each run of `lanes` lanes, with the same bits in all of them. A whole warp calls this.
template <int COUNT, class Value>
DEVICE void sum_over_lanes(Value *values, int lanes) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] += __shfl_xor_sync(ALL_LANES, values[i], distance);
  }
}

template <int LANES, class Value>
DEVICE Value sum_of_lanes(Value value) {
  sum_over_lanes<1>(&value, LANES);
  return value;
}
