// A warp for each own row, which takes its pairs one at a time in float64, as the CPU does.
#include "attention/passes.h"
#include "common/launch.cuh"
#include "common/warp.cuh"

enum { PAIR_WARPS = 4, LANE_CHANNELS = FO_ATTENTION_WIDEST / WARP };

// Channels past the width, and all of an absent tensor's, are zeros.
DEVICE void read_channels(const fo_tensor &x, int sequence, int position, int head, float *values) {
  int64_t offset = attention_offset(&x, sequence, position, head);
#pragma unroll
  for (int i = 0; i < LANE_CHANNELS; i++) {
    int channel = i * WARP + lane_id();
    values[i] = channel < x.shape[3] ? fo_load(&x, offset + channel * x.strides[3]) : 0;
  }
}

DEVICE double dot_of_warp(const float *a, const float *b) {
  double sum = 0;
#pragma unroll
  for (int i = 0; i < LANE_CHANNELS; i++) sum += (double)a[i] * b[i];
  return sum_of_lanes<WARP>(sum);
}

static __global__ void __launch_bounds__(PAIR_WARPS *WARP) walk_pairs(const __grid_constant__ attention_pass pass) {
  await_previous_kernel();
  int positions = (int)pass.own[0].shape[1], heads = (int)pass.own[0].shape[2];
  int row = (int)(blockIdx.x * PAIR_WARPS + threadIdx.x / WARP);
  int head = row % heads, position = row / heads % positions, sequence = row / heads / positions;
  if (sequence >= pass.own[0].shape[0]) return;

  float own[2][LANE_CHANNELS], other[2][LANE_CHANNELS];
  double out[2][LANE_CHANNELS] = {};
#pragma unroll
  for (int i = 0; i < 2; i++) read_channels(pass.own[i], sequence, position, head, own[i]);
  attention_span span = attention_span_at(&pass.spans, sequence, position, pass.by_keys);
  attention_softmax softmax = attention_start(&pass, head);
  for (int turn = 0; turn < attention_turns(&pass); turn++) {
    int other_head = attention_other_head(&pass, head, turn);
    for (int at = span.first; at < span.end; at++) {
      double dots[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        read_channels(pass.other[i], sequence, at, other_head, other[i]);
        dots[i] = dot_of_warp(own[i], other[i]);
      }
      attention_term term = attention_pair(&pass, dots, &softmax, sequence, pass.by_keys ? other_head : head,
                                           pass.by_keys ? at : position);
#pragma unroll
      for (int i = 0; i < 2; i++) {
#pragma unroll
        for (int j = 0; j < LANE_CHANNELS; j++) out[i][j] = term.kept * out[i][j] + term.factor[i] * other[i][j];
      }
    }
  }

  double inverse = pass.backward || softmax.sum == 0 ? 1 : 1 / softmax.sum;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const fo_tensor &to = pass.out[i];
    int64_t offset = attention_offset(&to, sequence, position, head);
#pragma unroll
    for (int j = 0; j < LANE_CHANNELS; j++) {
      int channel = j * WARP + lane_id();
      if (channel < to.shape[3]) fo_store(&to, offset + channel * to.strides[3], (float)(out[i][j] * inverse));
    }
  }
  __syncwarp();  // Every lane has read the old delta.
  if (lane_id() == 0) attention_finish(&pass, softmax, sequence, head, position);
}

void attend_by_pairs(const attention_pass &pass, const fo_gpu *gpu) {
  const int64_t *shape = pass.own[0].shape;
  unsigned blocks = (unsigned)fo_ceil_div(shape[0] * shape[1] * shape[2], PAIR_WARPS);
  launch_early(walk_pairs, {blocks, PAIR_WARPS * WARP}, gpu, pass);
}
