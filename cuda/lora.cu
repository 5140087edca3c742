#include "ops/lora.h"

#include "common/launch.cuh"

enum { SLOT_THREADS = 256 };

// These matrices are only a rank wide, so a launch costs more than their strides can.
static __global__ void __launch_bounds__(SLOT_THREADS) fill_slots(const __grid_constant__ lora_slots_args args) {
  await_previous_kernel();
  int64_t values = args.slots.shape[0] * args.rank, step = (int64_t)gridDim.x * SLOT_THREADS;
  for (int64_t i = (int64_t)blockIdx.x * SLOT_THREADS + threadIdx.x; i < values; i += step) {
    fo_fill_lora_slots(&args, i / args.rank, i % args.rank);
  }
}

void lora_slots_cuda(const lora_slots_args *args, const fo_gpu *gpu) {
  int64_t values = args->slots.shape[0] * args->rank;
  if (values > 0) launch_early(fill_slots, {looping_blocks(values, SLOT_THREADS), SLOT_THREADS}, gpu, *args);
}
