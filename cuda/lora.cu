#include "ops/lora.h"

#include "common/launch.cuh"
#include "gemm/hopper.h"

enum { SLOT_THREADS = 256 };

// With fewer rows the Hopper kernel leaves SMs idle, and a second pass over y costs little.
enum { LEAST_HOPPER_ROWS = 512 };

// The dimensions of the first slot, from the outermost in memory to the innermost.
typedef struct {
  int dims[3];
  int64_t sizes[3];
} slot_order;

// These matrices are only a rank wide, so it is enough that the writes are coalesced.
static __global__ void __launch_bounds__(SLOT_THREADS)
    fill_slots(const __grid_constant__ lora_slots_args args, slot_order order, int64_t values) {
  await_previous_kernel();
  int64_t step = (int64_t)gridDim.x * SLOT_THREADS;
  for (int64_t i = (int64_t)blockIdx.x * SLOT_THREADS + threadIdx.x; i < values; i += step) {
    int64_t line = i / order.sizes[2], inner = i - line * order.sizes[2];
    int64_t outer = line / order.sizes[1], middle = line - outer * order.sizes[1], place[3];
#pragma unroll
    for (int dim = 0; dim < 3; dim++) place[dim] = dim == order.dims[0] ? outer : dim == order.dims[1] ? middle : inner;
    fo_fill_lora_slots(&args, place);
  }
}

void lora_slots_cuda(const lora_slots_args *args, const fo_gpu *gpu) {
  const fo_tensor &slots = args->slots;
  int64_t sizes[] = {slots.shape[0], slots.shape[1], fo_min(slots.shape[2], args->rank)};
  if (sizes[0] == 0 || sizes[1] == 0 || sizes[2] == 0) return;
  slot_order order = {};
  for (int dim = 0; dim < 3; dim++) {
    int place = 0;
    for (int other = 0; other < 3; other++) {
      place += slots.strides[other] > slots.strides[dim] || (slots.strides[other] == slots.strides[dim] && other < dim);
    }
    order.dims[place] = dim, order.sizes[place] = sizes[dim];
  }
  int64_t values = sizes[0] * sizes[1] * sizes[2];
  launch_early(fill_slots, {looping_blocks(values, SLOT_THREADS), SLOT_THREADS}, gpu, *args, order, values);
}

void lora_gemm_cuda(const lora_gemm_args *args, const fo_gpu *gpu) {
  if (tries_hopper(gpu) && args->y.shape[0] >= LEAST_HOPPER_ROWS && args->y.shape[1] > 0) {
    grouped_gemm_args whole = {
        .x = args->x,
        .weight = fo_as_one_group(&args->weight),
        .bias = fo_given(&args->bias) ? fo_as_one_group(&args->bias) : args->bias,
        .low = args->low,
        .low_weight = fo_as_one_group(&args->low_weight),
        .y = args->y,
    };
    if (launch_on_hopper(whole, gpu)) return;
  }
  dense_gemm_args gemms[] = {fo_lora_part(args, false), fo_lora_part(args, true)};
  for (const dense_gemm_args &gemm : gemms) dense_gemm_cuda(&gemm, gpu);
}
