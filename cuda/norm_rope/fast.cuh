// The fast kernels. A head lies in the registers of neighbouring lanes, a slot each. Those are a power of two, so some
// may have no channels. A thread takes HEADS heads of one token, which share the tables and the weight.
#pragma once

#include "common/launch.cuh"
#include "common/row_sum.cuh"
#include "ops/norm_rope.h"
#include "rope/rotation.cuh"

enum { FORWARD_THREADS = 128, BACKWARD_THREADS = 256, BACKWARD_BLOCKS_PER_SM = 2 };

#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A thread's slot of each head in its group. It reads zeros for what lies past the heads, positions or channels, and
// still joins the sums.
template <int HEADS>
struct head_group {
  rope_place place;
  rope_slot slot;
  uint32_t channels;
  int heads;  // from the group's first to the last of all

  __device__ head_group(const rope_grid &grid, const norm_rope_side &side, rope_place place, rope_slot slot)
      : place(place), slot(slot), channels(grid.channels) {
    heads = place.position < grid.positions ? (int)(side.y.shape[1] - place.group * HEADS) : 0;
  }

  __device__ bool has(int head, int half) const {
    return head < heads && slot.channel + half * slot.gap < channels;
  }

  // Of the slot of the group's first head.
  __device__ int64_t start(const fo_tensor &x) const {
    int64_t offset = rope_head_offset(&x, place.sequence, place.group * HEADS, place.position) + slot.channel;
    asm volatile("" : "+l"(offset));  // or the compiler works it out again for every packet
    return offset;
  }

  template <fo_dtype T>
  __device__ void load(const fo_tensor &x, packet<T> (*values)[2]) const {
    int64_t from = start(x);
    FOR_EACH(head, HEADS) {
      FOR_EACH(half, 2) {
        values[head][half] = {};
        if (has(head, half)) values[head][half] = load_packet<T>(x.data, from + half * slot.gap);
      }
      from += x.strides[1];
    }
  }

  template <fo_dtype T>
  __device__ void store(const fo_tensor &x, int64_t start, int head, const packet<T> *values) const {
    int64_t to = start + head * x.strides[1];
    FOR_EACH(half, 2) {
      if (has(head, half)) store_packet(x.data, to + half * slot.gap, values[half]);
    }
  }

  template <class Rotation>
  __device__ Rotation rotation(const norm_rope_problem &problem) const {
    Rotation loaded = {};
    if (slot.rotated && heads > 0) {
      loaded.load(problem, rope_table_offset(&problem.cos, place.sequence, place.position) + slot.channel,
                  rope_table_offset(&problem.sin, place.sequence, place.position) + slot.channel, slot.gap);
    }
    return loaded;
  }
};

// weight + offset, rounded to `dtype`.
static __device__ __forceinline__ void load_scales(const fo_tensor &weight, float offset, fo_dtype dtype,
                                                   rope_slot slot, float *scales) {
  if (!fo_given(&weight)) {
    FOR_EACH(i, SLOT) scales[i] = 1.0f;
    return;
  }
  // A packet past the channels only multiplies zeros, and may as well be the last one again.
  FOR_EACH(half, 2) {
    load_reused(weight, min(slot.channel + half * slot.gap, (uint32_t)weight.shape[0] - PACKET),
                scales + half * PACKET);
  }
  if (offset == 0.0f) return;
  FOR_EACH(i, SLOT) scales[i] += offset;
  if (dtype == FO_BF16) FOR_EACH(i, SLOT) scales[i] = fo_round(FO_BF16, scales[i]);
  if (dtype == FO_F16) FOR_EACH(i, SLOT) scales[i] = fo_round(FO_F16, scales[i]);
}

template <fo_dtype T>
static __device__ __forceinline__ void unpack_slot(const packet<T> *packets, float *values) {
  FOR_EACH(half, 2) unpack(packets[half], values + half * PACKET);
}

template <fo_dtype T>
static __device__ __forceinline__ void pack_slot(const float *values, packet<T> *packets) {
  FOR_EACH(half, 2) packets[half] = pack<T>(values + half * PACKET);
}

// As many as fit without spilling registers.
constexpr int forward_blocks_per_sm(int heads, bool interleaved) {
  return heads == 4 && !interleaved ? 5 : 4;
}

// T is the dtype of q and k, N that of the normed heads, and Y that of the results.
template <fo_dtype T, fo_dtype N, fo_dtype Y, bool INTERLEAVED, int HEADS, class Rotation>
static __global__
__launch_bounds__(FORWARD_THREADS, forward_blocks_per_sm(HEADS, INTERLEAVED)) void norm_rope_forward_packets(
    const __grid_constant__ norm_rope_problem problem, const __grid_constant__ rope_grid grid, fo_norm_row row) {
  bool in_k = blockIdx.x >= grid.blocks[0];
  const norm_rope_side &side = problem.sides[in_k];
  rope_place place =
      rope_place_of(grid, in_k, (blockIdx.x - (in_k ? grid.blocks[0] : 0)) * FORWARD_THREADS + threadIdx.x);
  head_group<HEADS> group(grid, side, place, rope_slot_of<INTERLEAVED>(grid, place.slot));
  await_previous_kernel();
  packet<T> x[HEADS][2];
  group.load(side.x, x);
  Rotation rotation = group.template rotation<Rotation>(problem);
  float scales[SLOT];
  load_scales(side.weight, problem.offset, problem.weight_in_fp32 ? FO_F32 : side.weight.dtype, group.slot, scales);

  int64_t to = group.start(side.y);
  FOR_EACH(head, HEADS) {
    float values[SLOT], sum = 0.0f, factor;
    unpack_slot(x[head], values);
    FOR_EACH(i, SLOT) rms_forward_terms(values[i], &sum);
    sum_over_lanes<1>(&sum, grid.slots.divisor);
    rms_forward_factors(&sum, row, &factor);
    FOR_EACH(i, SLOT) values[i] = rms_forward_value(&factor, values[i]);
    if (!problem.weight_in_fp32) FOR_EACH(i, SLOT) values[i] = fo_round(T, values[i]);
    FOR_EACH(i, SLOT) values[i] *= scales[i];
    packet<N> normed[2];
    packet<Y> y[2];
    pack_slot(values, normed);
    rotation.apply(group.slot.rotated, normed, y);
    group.store(side.y, to, head, y);
  }
}

// Adds up the threads' sums for each channel.
static __device__ __forceinline__ void store_partials(const rope_grid &grid, rope_slot slot, const float *sums,
                                                      float *partials) {
  __shared__ packet<FO_F32> staged[2 * BACKWARD_THREADS];
  uint32_t lanes = grid.slots.divisor, first = (threadIdx.x & ~(lanes - 1)) * SLOT + slot.channel;
  __syncthreads();  // k's sums follow q's
  FOR_EACH(half, 2) staged[(first + half * slot.gap) / PACKET] = pack<FO_F32>(sums + half * PACKET);
  __syncthreads();
  const uint32_t *words = (const uint32_t *)staged;
  int heads = (int)divide(BACKWARD_THREADS, grid.slots);
  for (uint32_t channel = threadIdx.x; channel < grid.channels; channel += BACKWARD_THREADS) {
    double total = 0;  // an fp32 sum of a hundred similar values has a biased rounding error
#pragma unroll 8
    for (int head = 0; head < heads; head++) total += fo_from_bits(words[head * lanes * SLOT + channel]);
    partials[channel] = (float)total;
  }
}

// A grid-stride loop over q's blocks of work and then k's, with the weight's gradient in registers.
template <fo_dtype T, fo_dtype N, fo_dtype Y, bool INTERLEAVED, int HEADS, class Rotation>
static __global__ __launch_bounds__(BACKWARD_THREADS, BACKWARD_BLOCKS_PER_SM) void norm_rope_backward_packets(
    const __grid_constant__ norm_rope_problem problem, const __grid_constant__ rope_grid grid, fo_norm_row row) {
  await_previous_kernel();
  rope_slot slot = rope_slot_of<INTERLEAVED>(grid, threadIdx.x & (grid.slots.divisor - 1));
#pragma unroll 1
  for (int in_k = 0; in_k < 2; in_k++) {
    const norm_rope_side &side = problem.sides[in_k];
    float scales[SLOT], dweight[SLOT] = {};
    load_scales(side.weight, problem.offset, FO_F32, slot, scales);
    // k takes the blocks in reverse order, so that the blocks which had an extra iteration of q do not get one of k
    // too.
    uint32_t first_turn = in_k ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
#pragma unroll 1
    for (uint32_t turn = first_turn; turn < grid.blocks[in_k]; turn += gridDim.x) {
      head_group<HEADS> group(grid, side, rope_place_of(grid, in_k, turn * BACKWARD_THREADS + threadIdx.x), slot);
      packet<T> x[HEADS][2];
      packet<Y> dy[HEADS][2];
      group.load(side.y, dy);
      group.load(side.x, x);
      Rotation rotation = group.template rotation<Rotation>(problem);
      packet<N> dnormed[HEADS][2];
      FOR_EACH(head, HEADS) rotation.apply(slot.rotated, dy[head], dnormed[head]);

      int64_t to = group.start(side.dx);
      FOR_EACH(head, HEADS) {
        float values[SLOT], g[SLOT], sums[rms_backward_sums] = {}, factors[FO_NORM_MAX_FACTORS];
        unpack_slot(x[head], values);
        unpack_slot(dnormed[head], g);
        FOR_EACH(i, SLOT) rms_backward_terms(values[i], g[i] * scales[i], sums);
        sum_over_lanes<rms_backward_sums>(sums, grid.slots.divisor);
        if (head >= group.heads) continue;  // its zeros would give NaN if eps is 0
        rms_backward_factors(sums, row, factors, nullptr);
        FOR_EACH(i, SLOT) {
          dweight[i] += g[i] * rms_forward_value(factors, values[i]);
          g[i] = rms_backward_value(factors, values[i], g[i] * scales[i]);
        }
        packet<T> dx[2];
        pack_slot(g, dx);
        if (fo_given(&side.dx)) group.store(side.dx, to, head, dx);
      }
    }
    if (fo_given(&side.dweight)) store_partials(grid, slot, dweight, norm_rope_partials(&problem, in_k, blockIdx.x));
  }
}
