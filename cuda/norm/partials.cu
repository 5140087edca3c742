// The second step of a norm's parameter gradients: adds up the blocks' partial sums, in a fixed order.
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "norm/partials.h"

enum { THREADS = 1024 };

// A block is (slots, lanes); each lane adds every lanes-th partial, and the lanes are then added as a tree.
// The last additions round the largest values, so they are made in double, which costs nothing at this size.
static __global__ __launch_bounds__(THREADS) void add_up_partials(const __grid_constant__ fo_norm_backward norm,
                                                                  int blocks) {
  __shared__ double totals[THREADS];
  await_previous_kernel();
  int64_t slot = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  bool inside = slot < fo_norm_slots(&norm);
  double total = 0;
#pragma unroll 8
  for (int block = threadIdx.y; block < (inside ? blocks : 0); block += blockDim.y)
    total += fo_norm_partials(&norm, block)[slot];
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  totals[thread] = total;
  for (int distance = THREADS / 2; distance >= blockDim.x; distance /= 2) {
    __syncthreads();
    if (thread < distance) totals[thread] = total += totals[thread + distance];
  }
  if (inside && threadIdx.y == 0) fo_norm_store_gradient(&norm, slot, (float)total);
}

void launch_add_up_partials(const fo_norm_backward &norm, int blocks, const fo_gpu *gpu) {
  int64_t slots = fo_norm_slots(&norm);
  if (slots == 0) return;
  // The fewer the slots, the more lanes each gets.
  unsigned width = slots >= 2048 ? WARP : slots > FO_NORM_SCALAR_COUNT ? 8 : FO_NORM_SCALAR_COUNT;
  launch_early(add_up_partials, {(unsigned)fo_ceil_div(slots, width), dim3(width, THREADS / width)}, gpu, norm, blocks);
}
