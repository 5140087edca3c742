#include "ops/dropout.h"

#include "common/launch.cuh"
#include "common/runs.cuh"

enum { THREADS = 256 };
static_assert((int)FO_DROPOUT_RUN == PACKET);

// A thread for each run, whose loads are in flight while it draws.
template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    drop(const __grid_constant__ dropout_args args, int64_t row_runs, uint32_t threshold, bool packed) {
  await_previous_kernel();
  int64_t runs = args.x.shape[0] * row_runs, step = (int64_t)gridDim.x * THREADS;
  for (int64_t number = (int64_t)blockIdx.x * THREADS + threadIdx.x; number < runs; number += step) {
    int64_t row = number / row_runs, in_row = number - row * row_runs;
    column_run run = {row, in_row * PACKET, (int)fo_min(PACKET, args.x.shape[1] - in_row * PACKET), packed};
    float values[PACKET], before[PACKET] = {};
    load_run<T>(args.x, run, values);
    if (args.accumulate) load_run<T>(args.y, run, before);
    uint32_t words[4];
    fo_dropout_draws(&args, row, in_row, words);
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float kept = fo_is_kept(words, i, threshold) ? values[i] : 0.0f;
      values[i] = args.accumulate ? before[i] + kept : kept;
    }
    store_run<T>(args.y, run, values);
  }
}

void dropout_cuda(const dropout_args *args, const fo_gpu *gpu) {
  int64_t row_runs = fo_ceil_div(args->x.shape[1], PACKET), runs = args->x.shape[0] * row_runs;
  if (runs == 0) return;
  bool packed = !gpu->portable && in_packets(args->x, 2) && in_packets(args->y, 2);
  launch_early(FOR_DTYPE(drop, args->x.dtype), {looping_blocks(runs, THREADS), THREADS}, gpu, *args, row_runs,
               fo_dropout_threshold(args->probability), packed);
}
