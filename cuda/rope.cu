// q and k in one launch.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/divider.cuh"
#include "common/launch.cuh"
#include "common/packet.cuh"
#include "ops/rope.h"

enum { THREADS = 128, SLOT = 2 * PACKET, LONGEST_RUN = 1024 };

// A slot is a thread's two packets of a head: eight pairs, or sixteen channels that pass through.
// A group is the heads that one thread takes. A block stays within q or within k, which are sides 0 and 1.
// Every sequence takes its turn at a run of positions before the next run starts, so that the tables stay in L2.
typedef struct {
  divider slots, groups[2], run, sequences;
  uint32_t rotated_slots, positions, channels, q_blocks;
  bool heads_adjacent;  // in memory, rather than positions; neighbouring threads follow suit
} rope_grid;

// Where element i of a slot's sixteen has its partner.
template <bool INTERLEAVED>
static __device__ __forceinline__ int partner_of(int i) {
  return i ^ (INTERLEAVED ? 1 : PACKET);
}

// A slot's share of the tables, for any mix of dtypes.
template <fo_dtype T, fo_dtype Y, bool INTERLEAVED>
struct rotation_in_fp32 {
  float cosines[SLOT], cross[SLOT];
  bool round_products;

  __device__ void load(const rope_rotate_args &args, int64_t cos_at, int64_t sin_at, uint32_t gap) {
    load_reused(args.cos, cos_at, cosines);
    load_reused(args.cos, cos_at + gap, cosines + PACKET);
    load_reused(args.sin, sin_at, cross);
    load_reused(args.sin, sin_at + gap, cross + PACKET);
    round_products = Y != FO_F32 && !args.compute_in_fp32;
#pragma unroll
    for (int a = 0; a < SLOT; a++) {
      int b = partner_of<INTERLEAVED>(a);
      if (b < a) continue;
      rope_pair factors = rope_cross_factors(cross[a], cross[b], args.transposed);
      cross[a] = factors.a;
      cross[b] = factors.b;
    }
  }

  __device__ void apply(bool rotated, const packet<T> *slot, packet<Y> *results) const {
    float values[SLOT], sums[SLOT];
    unpack(slot[0], values);
    unpack(slot[1], values + PACKET);
    auto rotate = [&](fo_dtype products) {
#pragma unroll
      for (int i = 0; i < SLOT; i++) {
        sums[i] = rope_value(products, values[i], cosines[i], values[partner_of<INTERLEAVED>(i)], cross[i]);
      }
    };
    if (!rotated) {
#pragma unroll
      for (int i = 0; i < SLOT; i++) sums[i] = values[i];
    } else if (round_products) {
      rotate(Y);
    } else {
      rotate(FO_F32);
    }
    results[0] = pack<Y>(sums);
    results[1] = pack<Y>(sums + PACKET);
  }
};

// The same where everything has one 16-bit dtype. Its paired instructions round each product and sum just as eager
// does.
template <fo_dtype T, bool INTERLEAVED>
struct rotation_in_pairs {
  using pair = std::conditional_t<T == FO_BF16, __nv_bfloat162, __half2>;
  packet<T> cosines[2], cross[2];

  static __device__ uint32_t partners(const packet<T> *slot, int half, int word) {
    return INTERLEAVED ? __byte_perm(slot[half].word[word], 0, 0x1032) : slot[1 - half].word[word];
  }

  __device__ void load(const rope_rotate_args &args, int64_t cos_at, int64_t sin_at, uint32_t gap) {
    packet<T> sines[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      cosines[half] = load_packet<T>(args.cos.data, cos_at + half * gap);
      sines[half] = load_packet<T>(args.sin.data, sin_at + half * gap);
    }
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      int half = i / 4, word = i % 4;
      uint32_t signs_of_a = INTERLEAVED ? 0x8000u : half == 0 ? 0x80008000u : 0u;
      cross[half].word[word] = args.transposed ? partners(sines, half, word) ^ signs_of_a ^ 0x80008000u
                                               : sines[half].word[word] ^ signs_of_a;
    }
  }

  __device__ void apply(bool rotated, const packet<T> *slot, packet<T> *results) const {
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      int half = i / 4, word = i % 4;
      uint32_t own = slot[half].word[word], other = partners(slot, half, word);
      pair sum = __hadd2_rn(__hmul2_rn((const pair &)own, (const pair &)cosines[half].word[word]),
                            __hmul2_rn((const pair &)other, (const pair &)cross[half].word[word]));
      results[half].word[word] = rotated ? (const uint32_t &)sum : own;
    }
  }
};

template <fo_dtype T, fo_dtype Y, bool INTERLEAVED, int HEADS, class Rotation>
static __global__ __launch_bounds__(THREADS) void rope_packets(const __grid_constant__ rope_rotate_args args,
                                                               const __grid_constant__ rope_grid grid) {
  await_previous_kernel();
  bool in_k = blockIdx.x >= grid.q_blocks;
  uint32_t index = (blockIdx.x - (in_k ? grid.q_blocks : 0)) * THREADS + threadIdx.x, group, position;
  uint32_t slot = take_digit(&index, grid.slots);
  if (grid.heads_adjacent) {
    group = take_digit(&index, grid.groups[in_k]);
    position = take_digit(&index, grid.run);
  } else {
    position = take_digit(&index, grid.run);
    group = take_digit(&index, grid.groups[in_k]);
  }
  uint32_t sequence = take_digit(&index, grid.sequences), first_head = group * HEADS;
  position += index * grid.run.divisor;
  if (position >= grid.positions) return;

  const fo_tensor &x = in_k ? args.k : args.q, &out = in_k ? args.k_out : args.q_out;
  int heads = (int)(x.shape[1] - first_head);
  bool rotated = slot < grid.rotated_slots, split = rotated && !INTERLEAVED;
  uint32_t channel = slot * (split ? (int)PACKET : (int)SLOT), gap = split ? grid.rotated_slots * PACKET : PACKET;
  bool has_second = channel + gap < grid.channels;

  packet<T> loaded[HEADS][2] = {};
  int64_t from = rope_head_offset(&x, sequence, first_head, position) + channel;
#pragma unroll
  for (int head = 0; head < HEADS; head++, from += x.strides[1]) {
    if (head < heads) loaded[head][0] = load_packet<T>(x.data, from);
    if (head < heads && has_second) loaded[head][1] = load_packet<T>(x.data, from + gap);
  }
  Rotation rotation = {};
  if (rotated) {
    rotation.load(args, rope_table_offset(&args.cos, sequence, position) + channel,
                  rope_table_offset(&args.sin, sequence, position) + channel, gap);
  }
  int64_t to = rope_head_offset(&out, sequence, first_head, position) + channel;
#pragma unroll
  for (int head = 0; head < HEADS; head++, to += out.strides[1]) {
    packet<Y> results[2];
    rotation.apply(rotated, loaded[head], results);
    if (head < heads) store_packet(out.data, to, results[0]);
    if (head < heads && has_second) store_packet(out.data, to + gap, results[1]);
  }
}

// A thread takes one pair, or one channel that passes through.
static __global__ void rope_portable(const __grid_constant__ rope_rotate_args args, int64_t tokens, int64_t channels) {
  rope_pairing pairing = rope_pairing_of(&args, channels);
  int64_t items = channels - pairing.pairs, heads = args.q.shape[1] + args.k.shape[1], positions = args.cos.shape[1];
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < tokens * heads * items;
       i += (int64_t)gridDim.x * THREADS) {
    int64_t item = i % items, head = i / items % heads, token = i / items / heads;
    int64_t sequence = token / positions, position = token % positions;
    bool in_q = head < args.q.shape[1];
    const fo_tensor *x = in_q ? &args.q : &args.k, *out = in_q ? &args.q_out : &args.k_out;
    if (!in_q) head -= args.q.shape[1];
    int64_t channel = item < pairing.pairs ? item * pairing.step : item + pairing.pairs;
    int64_t from = rope_head_offset(x, sequence, head, position) + channel * x->strides[3];
    int64_t to = rope_head_offset(out, sequence, head, position) + channel * out->strides[3];
    float a = fo_load(x, from);
    if (item >= pairing.pairs) {
      fo_store(out, to, a);
      continue;
    }
    auto table = [&](const fo_tensor *values, int64_t column) {
      return fo_load(values, rope_table_offset(values, sequence, position) + column * values->strides[2]);
    };
    float b = fo_load(x, from + pairing.channel_gap * x->strides[3]);
    int64_t column_b = channel + pairing.column_gap;
    rope_pair cross = rope_cross_factors(table(&args.sin, channel), table(&args.sin, column_b), args.transposed);
    fo_dtype products = args.compute_in_fp32 ? FO_F32 : out->dtype;
    fo_store(out, to, rope_value(products, a, table(&args.cos, channel), b, cross.a));
    fo_store(out, to + pairing.channel_gap * out->strides[3],
             rope_value(products, b, table(&args.cos, column_b), a, cross.b));
  }
}

template <fo_dtype T, fo_dtype Y, int HEADS, class Halves, class Interleaved>
static bool launch_rotation(const rope_rotate_args &args, const fo_tensor &x, const fo_gpu *gpu) {
  bool heads_adjacent = llabs(x.strides[1]) <= llabs(x.strides[2]);
  int64_t runs = heads_adjacent ? fo_ceil_div(x.shape[2], LONGEST_RUN) : 1, run = fo_ceil_div(x.shape[2], runs);
  int64_t slots = fo_ceil_div(x.shape[3], SLOT), group_threads = x.shape[0] * runs * run * slots;
  int64_t q_groups = fo_ceil_div(args.q.shape[1], HEADS), k_groups = fo_ceil_div(args.k.shape[1], HEADS);
  if (group_threads * (q_groups + k_groups) > INT32_MAX - THREADS || x.shape[3] > INT32_MAX) return false;
  rope_grid grid = {
      .slots = divider_of(slots),
      .groups = {divider_of(fo_max(q_groups, 1)), divider_of(fo_max(k_groups, 1))},
      .run = divider_of(run),
      .sequences = divider_of(x.shape[0]),
      .rotated_slots = (uint32_t)(args.cos.shape[2] / SLOT),
      .positions = (uint32_t)x.shape[2],
      .channels = (uint32_t)x.shape[3],
      .q_blocks = (uint32_t)fo_ceil_div(group_threads * q_groups, THREADS),
      .heads_adjacent = heads_adjacent,
  };
  auto kernel =
      args.interleaved ? rope_packets<T, Y, true, HEADS, Interleaved> : rope_packets<T, Y, false, HEADS, Halves>;
  unsigned blocks = grid.q_blocks + (unsigned)fo_ceil_div(group_threads * k_groups, THREADS);
  launch_early(kernel, {blocks, THREADS}, gpu, args, grid);
  return true;
}

// Tables that have to be widened are worth sharing between two heads.
template <fo_dtype T, fo_dtype Y>
static bool launch_packets(const rope_rotate_args &args, const fo_tensor &x, const fo_tensor &out, const fo_gpu *gpu) {
  if (x.dtype != T || out.dtype != Y) return false;
  if constexpr (T == Y && T != FO_F32) {
    if (args.cos.dtype == T && !args.compute_in_fp32) {
      return launch_rotation<T, Y, 1, rotation_in_pairs<T, false>, rotation_in_pairs<T, true>>(args, x, gpu);
    }
  }
  return launch_rotation<T, Y, 2, rotation_in_fp32<T, Y, false>, rotation_in_fp32<T, Y, true>>(args, x, gpu);
}

void rope_rotate_cuda(const rope_rotate_args *args, const fo_gpu *gpu) {
  bool has_q = fo_given(&args->q);
  const fo_tensor &x = has_q ? args->q : args->k, &out = has_q ? args->q_out : args->k_out;
  int64_t tokens = x.shape[0] * x.shape[2], count = tokens * (args->q.shape[1] + args->k.shape[1]) * x.shape[3];
  if (count == 0) return;
  bool packets = !gpu->portable && args->cos.shape[2] % SLOT == 0 && in_packets(args->cos, 3) &&
                 in_packets(args->sin, 3) && in_packets(args->q, 4) && in_packets(args->k, 4) &&
                 in_packets(args->q_out, 4) && in_packets(args->k_out, 4);
  // The mixed pairs are autocast's: 16-bit q and k with fp32 tables, forward and backward.
  if (packets &&
      (launch_packets<FO_BF16, FO_BF16>(*args, x, out, gpu) || launch_packets<FO_F16, FO_F16>(*args, x, out, gpu) ||
       launch_packets<FO_F32, FO_F32>(*args, x, out, gpu) || launch_packets<FO_BF16, FO_F32>(*args, x, out, gpu) ||
       launch_packets<FO_F16, FO_F32>(*args, x, out, gpu) || launch_packets<FO_F32, FO_BF16>(*args, x, out, gpu) ||
       launch_packets<FO_F32, FO_F16>(*args, x, out, gpu))) {
    return;
  }
  rope_portable<<<looping_blocks(count / 2 + 1, THREADS), THREADS, 0, stream_of(gpu)>>>(*args, tokens, x.shape[3]);
}
