// Sums over the threads of a row, in a fixed order.
//
// A block is (threads of a row, rows). blockDim.x is a power of two up to a warp, or a whole number of warps; the block
// is a whole number of warps, and all its threads take part.
#pragma once

#include "common/packet.cuh"

enum { MOST_ROW_SUMS = 8 };

// Successive sums alternate between two buffers, so that one barrier each is enough: nobody can write a buffer again
// before passing the barrier of the sum in between, which everyone reaches only after reading it.
typedef struct {
  float by_warp[2][MOST_ROW_SUMS][WARP + 4];  // padded so that the sums start in different banks
} row_sum_buffers;

// Sums COUNT values over a warp, in far fewer shuffles than one sum each: at every step a lane hands half of its values
// to its partner. Each run of WARP / COUNT lanes ends with one of the totals.
template <int COUNT, int DISTANCE = WARP / 2>
static __device__ __forceinline__ float spread_sums(float *values) {
  if constexpr (COUNT == 1) {
    sum_over_lanes<1>(values, 2 * DISTANCE);
    return values[0];
  } else {
    bool upper = threadIdx.x & DISTANCE;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
      float kept = upper ? values[i + COUNT / 2] : values[i], sent = upper ? values[i] : values[i + COUNT / 2];
      values[i] = kept + __shfl_xor_sync(ALL_LANES, sent, DISTANCE);
    }
    return spread_sums<COUNT / 2, DISTANCE / 2>(values);
  }
}

// Every thread gets its row's totals. `turn` starts at 0.
template <int COUNT>
static __device__ __forceinline__ void sum_over_row(float *values, row_sum_buffers *buffers, int *turn) {
  if (blockDim.x <= WARP) return sum_over_lanes<COUNT>(values, blockDim.x);
  constexpr int PADDED = COUNT > 4 ? 8 : COUNT > 2 ? 4 : COUNT > 1 ? 2 : 1, RUN = WARP / PADDED;
  static_assert(COUNT <= MOST_ROW_SUMS);
  float padded[PADDED] = {};
#pragma unroll
  for (int i = 0; i < COUNT; i++) padded[i] = values[i];
  float total = spread_sums<PADDED>(padded);

  unsigned warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  float *by_warp = buffers->by_warp[*turn][lane / RUN] + threadIdx.y * warps;
  *turn ^= 1;
  if (lane % RUN == 0) by_warp[threadIdx.x / WARP] = total;
  __syncthreads();
  total = 0.0f;
#pragma unroll 1
  for (unsigned warp = lane % RUN; warp < warps; warp += RUN) total += by_warp[warp];
  sum_over_lanes<1>(&total, min(warps, RUN));
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = __shfl_sync(ALL_LANES, total, i * RUN);
}
