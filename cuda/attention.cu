#include "ops/attention.h"

#include "attention/passes.h"
#include "common/divider.cuh"
#include "common/launch.cuh"
#include "common/packet.cuh"

constexpr int DELTA_THREADS = 256, DELTA_LANES = 8, SINK_THREADS = WARP * WARP;

static bool suits_tensor_cores(const fo_tensor &x) {
  return x.dtype != FO_F32 && in_packets(x, 4);
}

static void run_pass(const attention_pass &pass, const fo_gpu *gpu) {
  if (!attention_pass_is_needed(&pass)) return;
  for (int i = 0; i < 2; i++) {
    if (!suits_tensor_cores(pass.own[i]) || !suits_tensor_cores(pass.other[i]) || !suits_tensor_cores(pass.out[i])) {
      return attend_by_pairs(pass, gpu);
    }
  }
  if (!tries_hopper(gpu) || !attend_on_hopper(pass, gpu)) attend_portably(pass, gpu);
}

void attention_forward_cuda(const attention_forward_args *args, const fo_gpu *gpu) {
  run_pass(attention_forward_pass(args), gpu);
}

// DELTA_LANES lanes for each head of each token.
static __global__ void __launch_bounds__(DELTA_THREADS)
    write_deltas(const __grid_constant__ attention_gradients_args args, divider heads, divider positions, bool packed) {
  await_previous_kernel();
  const fo_tensor &y = args.y, &dy = args.dy;
  uint32_t sequence = blockIdx.x * (DELTA_THREADS / DELTA_LANES) + threadIdx.x / DELTA_LANES;
  uint32_t head = take_digit(&sequence, heads), position = take_digit(&sequence, positions);
  int64_t in_y = attention_offset(&y, sequence, position, head),
          in_dy = attention_offset(&dy, sequence, position, head);
  int lane = threadIdx.x % DELTA_LANES, width = sequence < y.shape[0] ? (int)y.shape[3] : 0;
  float delta = 0;
  if (packed) {
    for (int channel = lane * PACKET; channel < width; channel += DELTA_LANES * PACKET) {
      float a[PACKET], b[PACKET];
      load_reused(y, in_y + channel, a);
      load_reused(dy, in_dy + channel, b);
#pragma unroll
      for (int i = 0; i < PACKET; i++) delta = fmaf(a[i], b[i], delta);
    }
    delta = sum_of_lanes<DELTA_LANES>(delta);
  } else {
    double sum = 0;
    for (int channel = lane; channel < width; channel += DELTA_LANES) {
      sum += (double)fo_load(&y, in_y + channel * y.strides[3]) * fo_load(&dy, in_dy + channel * dy.strides[3]);
    }
    delta = (float)sum_of_lanes<DELTA_LANES>(sum);
  }
  if (width > 0 && lane == 0) *attention_statistic(&args.deltas, sequence, head, position) = delta;
}

// A block for each head.
static __global__ void __launch_bounds__(SINK_THREADS)
    write_sink_gradients(const __grid_constant__ attention_gradients_args args) {
  __shared__ double of_warps[WARP];
  await_previous_kernel();
  int positions = (int)args.q.shape[1], tokens = (int)args.q.shape[0] * positions;
  double sum = 0;
  for (int token = threadIdx.x; token < tokens; token += SINK_THREADS) {
    sum += attention_sink_term(&args, token / positions, blockIdx.x, token % positions);
  }
  sum = sum_of_lanes<WARP>(sum);
  if (lane_id() == 0) of_warps[threadIdx.x / WARP] = sum;
  __syncthreads();
  sum = sum_of_lanes<WARP>(of_warps[lane_id()]);
  if (threadIdx.x == 0) fo_store(&args.dsinks, blockIdx.x * args.dsinks.strides[0], (float)sum);
}

void attention_gradients_cuda(const attention_gradients_args *args, const fo_gpu *gpu) {
  int64_t positions = args->q.shape[1], heads = args->q.shape[2], rows = args->q.shape[0] * positions * heads;
  if (rows > 0) {
    launch_early(write_deltas, {(unsigned)fo_ceil_div(rows * DELTA_LANES, DELTA_THREADS), DELTA_THREADS}, gpu, *args,
                 divider_of(heads), divider_of(positions), suits_tensor_cores(args->y) && suits_tensor_cores(args->dy));
  }
  run_pass(attention_backward_pass(args, true), gpu);
  run_pass(attention_backward_pass(args, false), gpu);
  if (fo_given(&args->dsinks)) launch_early(write_sink_gradients, {(unsigned)heads, SINK_THREADS}, gpu, *args);
}
