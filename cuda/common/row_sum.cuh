// Sums over the threads of a row, in a fixed order.
//
// A block is (threads of a row, rows). blockDim.x is a power of two up to a warp, or a whole number of warps; the block
// is a whole number of warps, and all its threads take part.
#pragma once

#include "common/packet.cuh"

// Successive sums alternate between two buffers, so that one barrier each is enough: nobody can write a buffer again
// before passing the barrier of the sum in between, which everyone reaches only after reading it.
template <int MOST>
struct row_sum_buffers {
  float by_warp[2][MOST][WARP];
};

template <int COUNT>
static __device__ __forceinline__ void sum_over_lanes(float *values, int lanes) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] += __shfl_xor_sync(0xffffffffu, values[i], distance);
  }
}

// Every thread gets its row's totals. `turn` starts at 0.
template <int COUNT, int MOST>
static __device__ __forceinline__ void sum_over_row(float *values, row_sum_buffers<MOST> *buffers, int *turn) {
  sum_over_lanes<COUNT>(values, blockDim.x);
  if (blockDim.x <= WARP) return;
  int warps = blockDim.x / WARP, first = threadIdx.y * warps, lane = threadIdx.x % WARP;
  float(*by_warp)[WARP] = buffers->by_warp[*turn];
  *turn ^= 1;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    if (lane == 0) by_warp[i][first + threadIdx.x / WARP] = values[i];
  }
  __syncthreads();
  int lanes = 1 << (32 - __clz(warps - 1)), warp = lane & (lanes - 1);
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = warp < warps ? by_warp[i][first + warp] : 0.0f;
  sum_over_lanes<COUNT>(values, lanes);
}
