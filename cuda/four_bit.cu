#include "ops/four_bit.h"

#include "common/launch.cuh"
#include "common/packet.cuh"

// A thread turns BATCH words of codes into as many packets. They lie a block's width apart, so that accesses coalesce.
enum { THREADS = 256, BATCH = 4 };

typedef struct {
  four_bit_levels levels;
  int shift, scale_shift;  // the logs of the blocks
  int64_t packets;         // The values after these go one at a time.
} decode_plan;

template <fo_dtype T>
static __global__ void __launch_bounds__(THREADS)
    decode(const __grid_constant__ four_bit_decode_args args, const __grid_constant__ decode_plan plan) {
  __shared__ float levels[FO_FOUR_BIT_LEVELS];  // each in a bank of its own
  if (threadIdx.x < FO_FOUR_BIT_LEVELS) levels[threadIdx.x] = plan.levels.level[threadIdx.x];
  __syncthreads();
  await_previous_kernel();
  int64_t threads = (int64_t)gridDim.x * THREADS;
  for (int64_t first = (int64_t)blockIdx.x * THREADS * BATCH + threadIdx.x; first < plan.packets;
       first += threads * BATCH) {
    uint32_t words[BATCH];
    float scales[BATCH];
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      int64_t number = fo_min(first + b * THREADS, plan.packets - 1);
      words[b] = ((const uint32_t *)args.codes.data)[number];
      scales[b] = fo_block_scale(&args, number * PACKET >> plan.shift, plan.scale_shift);
    }
#pragma unroll
    for (int b = 0; b < BATCH; b++) {
      float values[PACKET];
#pragma unroll
      for (int i = 0; i < PACKET; i++) values[i] = levels[words[b] >> 4 * (i ^ 1) & 15] * scales[b];
      int64_t number = first + b * THREADS;
      if (number < plan.packets) store_packet(args.values.data, number * PACKET, pack<T>(values));
    }
  }
  int64_t first = plan.packets * PACKET + (int64_t)blockIdx.x * THREADS + threadIdx.x;
  for (int64_t i = first; i < args.values.shape[0]; i += threads) {
    float scale = fo_block_scale(&args, i >> plan.shift, plan.scale_shift);
    fo_store(&args.values, i * args.values.strides[0], levels[fo_nibble(&args.codes, i)] * scale);
  }
}

void four_bit_decode_cuda(const four_bit_decode_args *args, const fo_gpu *gpu) {
  const fo_tensor &codes = args->codes, &values = args->values;
  if (values.shape[0] == 0) return;
  bool packed = !gpu->portable && codes.strides[0] == 1 && (uintptr_t)codes.data % sizeof(uint32_t) == 0 &&
                values.strides[0] == 1 && (uintptr_t)values.data % sizeof(uint4) == 0;
  decode_plan plan = {
      .levels = fo_four_bit_levels(args->format),
      .shift = __builtin_ctzll(args->block),
      .scale_shift = fo_given(&args->scale_codes) ? __builtin_ctzll(args->scale_block) : 0,
      .packets = packed ? values.shape[0] / PACKET : 0,
  };
  unsigned blocks = looping_blocks(values.shape[0], THREADS * BATCH * PACKET);
  launch_early(FOR_DTYPE(decode, values.dtype), {blocks, THREADS}, gpu, *args, plan);
}

// A warp for each block, and so a lane for each byte.
static __global__ void __launch_bounds__(THREADS)
    encode(const __grid_constant__ nf4_encode_args args, const __grid_constant__ four_bit_levels levels) {
  static_assert(FO_NF4_BLOCK == 2 * WARP);
  await_previous_kernel();
  int64_t count = args.values.shape[0], lane = threadIdx.x % WARP, step = (int64_t)gridDim.x * THREADS;
  for (int64_t byte = (int64_t)blockIdx.x * THREADS + threadIdx.x; 2 * (byte - lane) < count; byte += step) {
    float values[2], scale = 0.0f;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      values[i] = 2 * byte + i < count ? fo_load(&args.values, (2 * byte + i) * args.values.strides[0]) : 0.0f;
      scale = fo_larger_magnitude(scale, values[i]);
    }
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      scale = fo_larger_magnitude(scale, __shfl_xor_sync(ALL_LANES, scale, distance));
    }
    if (lane == 0) fo_store(&args.scales, byte / WARP * args.scales.strides[0], scale);
    int high = fo_nearest_nf4(&levels, values[0], scale), low = fo_nearest_nf4(&levels, values[1], scale);
    if (2 * byte < count) *fo_byte_at(&args.codes, byte) = (uint8_t)(high << 4 | low);
  }
}

void nf4_encode_cuda(const nf4_encode_args *args, const fo_gpu *gpu) {
  if (args->values.shape[0] == 0) return;
  launch_early(encode, {looping_blocks(args->values.shape[0], 2 * THREADS), THREADS}, gpu, *args,
               fo_four_bit_levels(FO_NF4));
}
