#include "ops/fp8_scales.h"

#include "common/launch.cuh"
#include "common/warp.cuh"

constexpr int THREADS = 1024;

// A block for each history.
static __global__ void __launch_bounds__(THREADS)
    update_scales(const __grid_constant__ fp8_update_scales_args args, float headroom) {
  __shared__ uint32_t of_warp[THREADS / WARP];
  await_previous_kernel();
  int64_t tensor = blockIdx.x / (unsigned)args.amax.shape[1], group = blockIdx.x % (unsigned)args.amax.shape[1];
  float *amax = (float *)args.amax.data + fo_offset(&args.amax, tensor, group), newest = *amax;
  float *scale = (float *)args.scales.data + fo_offset(&args.scales, tensor, group), before = *scale;
  float *history = (float *)args.history.data + fo_offset(&args.history, tensor, group);
  int64_t last = args.history.shape[2] - 1, step = args.history.strides[2];
  uint32_t greatest = 0;
  for (int64_t first = 0; first <= last; first += THREADS) {
    int64_t i = first + threadIdx.x;
    uint32_t bits = fo_recorded_bits(i < last ? history[(i + 1) * step] : i == last ? newest : 0.0f);
    __syncthreads();  // an entry is read before its neighbour overwrites it
    if (i <= last) history[i * step] = fo_from_bits(bits);
    greatest = fo_max_bits(greatest, bits);
  }
  greatest = __reduce_max_sync(ALL_LANES, greatest);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = greatest;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  greatest = __reduce_max_sync(ALL_LANES, of_warp[threadIdx.x]);
  if (threadIdx.x != 0) return;
  *scale = fo_next_scale(&args, headroom, newest, greatest, before);
  fo_pass_on_overflow(&args, tensor, group, newest);
  *amax = 0.0f;
}

void fp8_update_scales_cuda(const fp8_update_scales_args *args, const fo_gpu *gpu) {
  unsigned histories = (unsigned)(args->amax.shape[0] * args->amax.shape[1]);
  if (histories > 0) launch_early(update_scales, {histories, THREADS}, gpu, *args, exp2f(args->margin));
}
