// The arrays are small enough to stay in L2, so each pass is one launch, however its threads read them.
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "ops/decay_gate.h"

enum { THREADS = 256, HEAD_THREADS = WARP * WARP };

static __global__ void __launch_bounds__(THREADS) write_gates(const __grid_constant__ decay_gate_forward_args args) {
  await_previous_kernel();
  int64_t heads = args.x.shape[1], step = (int64_t)gridDim.x * THREADS;
  for (int64_t at = (int64_t)blockIdx.x * THREADS + threadIdx.x; at < args.x.shape[0] * heads; at += step) {
    decay_gate_write(&args, at / heads, at % heads);
  }
}

// A block takes a head.
static __global__ void __launch_bounds__(HEAD_THREADS)
    write_gradients(const __grid_constant__ decay_gate_backward_args args) {
  __shared__ double of_warps[WARP][2];
  await_previous_kernel();
  double sums[2] = {};
  for (int64_t row = threadIdx.x; row < args.x.shape[0]; row += HEAD_THREADS) {
    decay_gate_go_back(&args, row, blockIdx.x, sums);
  }
  sum_over_lanes<2>(sums, WARP);
  if (lane_id() == 0) of_warps[threadIdx.x / WARP][0] = sums[0], of_warps[threadIdx.x / WARP][1] = sums[1];
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  sums[0] = of_warps[lane_id()][0], sums[1] = of_warps[lane_id()][1];
  sum_over_lanes<2>(sums, WARP);
  if (lane_id() == 0) decay_gate_write_sums(&args, blockIdx.x, sums);
}

void decay_gate_forward_cuda(const decay_gate_forward_args *args, const fo_gpu *gpu) {
  unsigned blocks = looping_blocks(args->x.shape[0] * args->x.shape[1], THREADS);
  if (blocks > 0) launch_early(write_gates, {blocks, THREADS}, gpu, *args);
}

void decay_gate_backward_cuda(const decay_gate_backward_args *args, const fo_gpu *gpu) {
  launch_early(write_gradients, {(unsigned)args->x.shape[1], HEAD_THREADS}, gpu, *args);
}
