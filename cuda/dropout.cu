#include "ops/dropout.h"

#include "common/divider.cuh"
#include "common/launch.cuh"
#include "common/runs.cuh"

enum { THREADS = 256, BATCH = 4 };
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

// The draws take as long as the memory does, so 16-bit values are masked as they lie, and a thread's BATCH runs share
// their keys. They are a block's width apart, so that accesses coalesce.
template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    drop_pairs(const __grid_constant__ dropout_args args, divider row_runs, uint32_t runs, uint32_t threshold) {
  await_previous_kernel();
  uint32_t first = blockIdx.x * (THREADS * BATCH) + threadIdx.x, rows[BATCH], in_rows[BATCH];
  packet<T> values[BATCH], before[BATCH] = {};
#pragma unroll
  for (int b = 0; b < BATCH; b++) {
    rows[b] = first + b * THREADS, in_rows[b] = take_digit(&rows[b], row_runs), values[b] = {};
    if (first + b * THREADS >= runs) continue;
    values[b] = load_packet<T>(args.x.data, rows[b] * args.x.strides[0] + in_rows[b] * PACKET);
    if (args.accumulate) before[b] = load_packet<T>(args.y.data, rows[b] * args.y.strides[0] + in_rows[b] * PACKET);
  }
#pragma unroll
  for (int b = 0; b < BATCH; b++) {
    uint32_t words[4];
    fo_dropout_draws(&args, rows[b], in_rows[b], words);
#pragma unroll
    for (int i = 0; i < packet<T>::words; i++) {
      uint32_t low = fo_is_kept(words, 2 * i, threshold) ? 0xffffu : 0;
      values[b].word[i] &= fo_is_kept(words, 2 * i + 1, threshold) ? low | 0xffff0000u : low;
    }
  }
#pragma unroll
  for (int b = 0; b < BATCH; b++) {
    if (args.accumulate) {
      float sums[PACKET];
#pragma unroll
      for (int i = 0; i < PACKET; i++) sums[i] = element(before[b], i) + element(values[b], i);
      values[b] = pack<T>(sums);
    }
    int64_t offset = rows[b] * args.y.strides[0] + in_rows[b] * PACKET;
    if (first + b * THREADS < runs) store_packet(args.y.data, offset, values[b]);
  }
}

void dropout_cuda(const dropout_args *args, const fo_gpu *gpu) {
  int64_t row_runs = fo_ceil_div(args->x.shape[1], PACKET), runs = args->x.shape[0] * row_runs;
  if (runs == 0) return;
  bool packed = !gpu->portable && in_packets(args->x, 2) && in_packets(args->y, 2);
  uint32_t threshold = fo_dropout_threshold(args->probability);
  if (packed && args->x.dtype != FO_F32 && runs < 1 << 28) {
    launch_early(args->x.dtype == FO_BF16 ? drop_pairs<FO_BF16> : drop_pairs<FO_F16>,
                 {(unsigned)fo_ceil_div(runs, THREADS * BATCH), THREADS}, gpu, *args, divider_of(row_runs),
                 (uint32_t)runs, threshold);
    return;
  }
  launch_early(FOR_DTYPE(drop, args->x.dtype), {looping_blocks(runs, THREADS), THREADS}, gpu, *args, row_runs,
               threshold, packed);
}
