// For any width, strides and mix of dtypes. A block is one warp, which takes a head at a time and reads it twice.
#pragma once

#include "common/row_sum.cuh"
#include "ops/norm_rope.h"

// A thread always takes the same channels, so it needs no barrier to read back what it wrote.
#define FOR_EACH_CHANNEL(channel, side) \
  for (int64_t channel = threadIdx.x; channel < (side).x.shape[3]; channel += WARP)

static __host__ __device__ inline int64_t count_heads(const norm_rope_side &side) {
  return side.y.shape[0] * side.y.shape[1] * side.y.shape[2];
}

struct one_head {
  const norm_rope_problem &problem;
  int64_t sequence, head, position;

  __device__ one_head(const norm_rope_problem &problem, const fo_tensor &x, int64_t index)
      : problem(problem),
        sequence(index / x.shape[1] / x.shape[2]),
        head(index % x.shape[1]),
        position(index / x.shape[1] % x.shape[2]) {}

  __device__ int64_t offset(const fo_tensor &x, int64_t channel) const {
    return rope_head_offset(&x, sequence, head, position) + channel * x.strides[3];
  }

  __device__ float get(const fo_tensor &x, int64_t channel) const {
    return fo_load(&x, offset(x, channel));
  }

  __device__ float table(const fo_tensor &values, int64_t column) const {
    return fo_load(&values, rope_table_offset(&values, sequence, position) + column * values.strides[2]);
  }

  // One channel of the rotation of the head that `value(channel)` gives, for a result in `dtype`.
  template <class Value>
  __device__ float rotated(int64_t channel, fo_dtype dtype, Value value) const {
    rope_pairing pairing = rope_pairing_of(&problem.cos, problem.sides[0].x.shape[3], problem.interleaved);
    if (channel >= 2 * pairing.pairs) return fo_round(dtype, value(channel));
    bool second = problem.interleaved ? channel % 2 : channel >= pairing.pairs;
    int64_t a = second ? channel - pairing.channel_gap : channel, column_b = a + pairing.column_gap;
    rope_pair cross = rope_cross_factors(table(problem.sin, a), table(problem.sin, column_b), problem.transposed);
    float cosine = table(problem.cos, second ? column_b : a), partner = value(second ? a : a + pairing.channel_gap);
    fo_dtype products = problem.compute_in_fp32 ? FO_F32 : dtype;
    return fo_round(dtype, rope_value(products, value(channel), cosine, partner, second ? cross.b : cross.a));
  }
};

static __device__ __forceinline__ float scale_of(const fo_tensor &weight, float offset, int64_t channel) {
  return fo_given(&weight) ? fo_load(&weight, channel * weight.strides[0]) + offset : 1.0f;
}

static __global__ __launch_bounds__(WARP) void norm_rope_forward_portable(
    const __grid_constant__ norm_rope_problem problem, fo_norm_row row) {
  for (const norm_rope_side &side : problem.sides) {
    for (int64_t index = blockIdx.x; index < count_heads(side); index += gridDim.x) {
      one_head head(problem, side.x, index);
      float sum = 0.0f, factor;
      FOR_EACH_CHANNEL(channel, side) rms_forward_terms(head.get(side.x, channel), &sum);
      sum_over_lanes<1>(&sum, WARP);
      rms_forward_factors(&sum, row, &factor);
      auto normed = [&](int64_t channel) {
        float value = rms_forward_value(&factor, head.get(side.x, channel));
        float scale = scale_of(side.weight, problem.offset, channel);
        if (problem.weight_in_fp32) return fo_round(problem.normed, value * scale);
        return fo_round(problem.normed, fo_round(side.x.dtype, value) * fo_round(side.weight.dtype, scale));
      };
      FOR_EACH_CHANNEL(channel, side) {
        fo_store(&side.y, head.offset(side.y, channel), head.rotated(channel, side.y.dtype, normed));
      }
    }
  }
}

// The weights' gradients build up in the block's row of `partials`.
static __global__ __launch_bounds__(WARP) void norm_rope_backward_portable(
    const __grid_constant__ norm_rope_problem problem, fo_norm_row row) {
  for (int in_k = 0; in_k < 2; in_k++) {
    const norm_rope_side &side = problem.sides[in_k];
    float *partials = fo_given(&side.dweight) ? norm_rope_partials(&problem, in_k, blockIdx.x) : nullptr;
    if (partials) FOR_EACH_CHANNEL(channel, side) partials[channel] = 0.0f;
    for (int64_t index = blockIdx.x; index < count_heads(side); index += gridDim.x) {
      one_head head(problem, side.x, index);
      auto dnormed = [&](int64_t channel) {
        return head.rotated(channel, problem.normed, [&](int64_t each) { return head.get(side.y, each); });
      };
      float sums[rms_backward_sums] = {}, factors[FO_NORM_MAX_FACTORS];
      FOR_EACH_CHANNEL(channel, side) {
        float g = dnormed(channel) * scale_of(side.weight, problem.offset, channel);
        rms_backward_terms(head.get(side.x, channel), g, sums);
      }
      sum_over_lanes<rms_backward_sums>(sums, WARP);
      rms_backward_factors(sums, row, factors, nullptr);
      FOR_EACH_CHANNEL(channel, side) {
        float x = head.get(side.x, channel), incoming = dnormed(channel);
        if (partials) partials[channel] += incoming * rms_forward_value(factors, x);
        if (!fo_given(&side.dx)) continue;
        float g = incoming * scale_of(side.weight, problem.offset, channel);
        fo_store(&side.dx, head.offset(side.dx, channel), rms_backward_value(factors, x, g));
      }
    }
  }
}
