// q and k in one launch. A thread of the fast kernel reads its piece of the tables once and uses it for several heads.
#include "common/launch.cuh"
#include "common/packet.cuh"
#include "ops/rope.h"

enum { THREADS = 256, SLOT = 2 * PACKET };

// A slot is a thread's two packets of a head: eight pairs, or sixteen channels that pass through.
// A group is the heads of q, or of k, that one thread takes.
typedef struct {
  uint32_t slots, rotated_slots, q_groups, groups, sequences, positions, channels;
  bool heads_adjacent;  // in memory, rather than positions; neighbouring threads follow suit
} rope_grid;

static __device__ __forceinline__ uint32_t take_digit(uint32_t *index, uint32_t base) {
  uint32_t rest = *index / base, digit = *index - rest * base;
  *index = rest;
  return digit;
}

// Where element i of a slot's sixteen has its partner.
template <bool INTERLEAVED>
static __device__ __forceinline__ int partner_of(int i) {
  return i ^ (INTERLEAVED ? 1 : PACKET);
}

template <fo_dtype T, fo_dtype Y, bool INTERLEAVED, int HEADS>
static __global__ __launch_bounds__(THREADS) void rope_packets(const __grid_constant__ rope_rotate_args args,
                                                               const rope_grid grid) {
  uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, group, position;
  uint32_t slot = take_digit(&index, grid.slots);
  if (grid.heads_adjacent) {
    group = take_digit(&index, grid.groups);
    position = take_digit(&index, grid.positions);
  } else {
    position = take_digit(&index, grid.positions);
    group = take_digit(&index, grid.groups);
  }
  uint32_t sequence = index;
  if (sequence >= grid.sequences) return;

  bool in_q = group < grid.q_groups, rotated = slot < grid.rotated_slots;
  const fo_tensor &x = in_q ? args.q : args.k, &out = in_q ? args.q_out : args.k_out;
  uint32_t first_head = (in_q ? group : group - grid.q_groups) * HEADS;
  int heads = (int)fo_min(x.shape[1] - first_head, HEADS);
  bool split = rotated && !INTERLEAVED;
  uint32_t channel = slot * (split ? PACKET : SLOT), gap = split ? grid.rotated_slots * PACKET : PACKET;
  bool has_second = channel + gap < grid.channels;

  packet<T> loaded[HEADS][2] = {};
  int64_t from = rope_head_offset(&x, sequence, first_head, position) + channel;
#pragma unroll
  for (int head = 0; head < HEADS; head++, from += x.strides[1]) {
    if (head < heads) loaded[head][0] = load_packet<T>(x.data, from);
    if (head < heads && has_second) loaded[head][1] = load_packet<T>(x.data, from + gap);
  }

  float cosines[SLOT], cross[SLOT];
  if (rotated) {
    int64_t cos_at = rope_table_offset(&args.cos, sequence, position) + channel;
    int64_t sin_at = rope_table_offset(&args.sin, sequence, position) + channel;
    load_reused(args.cos, cos_at, cosines);
    load_reused(args.cos, cos_at + gap, cosines + PACKET);
    load_reused(args.sin, sin_at, cross);
    load_reused(args.sin, sin_at + gap, cross + PACKET);
#pragma unroll
    for (int a = 0; a < SLOT; a++) {
      int b = partner_of<INTERLEAVED>(a);
      if (b < a) continue;
      rope_pair factors = rope_cross_factors(cross[a], cross[b], args.transposed);
      cross[a] = factors.a;
      cross[b] = factors.b;
    }
  }

  int64_t to = rope_head_offset(&out, sequence, first_head, position) + channel;
#pragma unroll
  for (int head = 0; head < HEADS; head++, to += out.strides[1]) {
    if (head >= heads) break;
    float values[SLOT], results[SLOT];
    unpack(loaded[head][0], values);
    unpack(loaded[head][1], values + PACKET);
    auto rotate = [&](fo_dtype products) {
#pragma unroll
      for (int i = 0; i < SLOT; i++) {
        results[i] = rope_value(products, values[i], cosines[i], values[partner_of<INTERLEAVED>(i)], cross[i]);
      }
    };
    if (!rotated) {
#pragma unroll
      for (int i = 0; i < SLOT; i++) results[i] = values[i];
    } else if (Y == FO_F32 || args.compute_in_fp32) {
      rotate(FO_F32);
    } else {
      rotate(Y);
    }
    store_packet(out.data, to, pack<Y>(results));
    if (has_second) store_packet(out.data, to + gap, pack<Y>(results + PACKET));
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

template <fo_dtype T, fo_dtype Y, int HEADS = T == FO_F32 ? 2 : 4>
static bool launch_packets(const rope_rotate_args &args, const fo_tensor &x, const fo_tensor &out, const fo_gpu *gpu) {
  if (x.dtype != T || out.dtype != Y) return false;
  int64_t slots = fo_ceil_div(x.shape[3], SLOT), q_groups = fo_ceil_div(args.q.shape[1], HEADS);
  int64_t groups = q_groups + fo_ceil_div(args.k.shape[1], HEADS), threads = x.shape[0] * x.shape[2] * groups * slots;
  if (threads > INT32_MAX || x.shape[3] > INT32_MAX) return false;
  rope_grid grid = {
      .slots = (uint32_t)slots,
      .rotated_slots = (uint32_t)(args.cos.shape[2] / SLOT),
      .q_groups = (uint32_t)q_groups,
      .groups = (uint32_t)groups,
      .sequences = (uint32_t)x.shape[0],
      .positions = (uint32_t)x.shape[2],
      .channels = (uint32_t)x.shape[3],
      .heads_adjacent = llabs(x.strides[1]) <= llabs(x.strides[2]),
  };
  auto kernel = args.interleaved ? rope_packets<T, Y, true, HEADS> : rope_packets<T, Y, false, HEADS>;
  int block = tune("FO_ROPE_THREADS", THREADS);
  kernel<<<(unsigned)fo_ceil_div(threads, block), block, 0, stream_of(gpu)>>>(args, grid);
  return true;
}

void rope_rotate_cuda(const rope_rotate_args *args, const fo_gpu *gpu) {
  bool has_q = fo_given(&args->q);
  const fo_tensor &x = has_q ? args->q : args->k, &out = has_q ? args->q_out : args->k_out;
  int64_t tokens = x.shape[0] * x.shape[2], count = tokens * (args->q.shape[1] + args->k.shape[1]) * x.shape[3];
  if (count == 0) return;
  bool packets = !gpu->portable && args->cos.shape[2] % SLOT == 0 && in_packets(args->cos, 3) &&
                 in_packets(args->sin, 3) && in_packets(args->q, 4) && in_packets(args->k, 4) &&
                 in_packets(args->q_out, 4) && in_packets(args->k_out, 4);
  if (packets && tune("FO_ROPE_HEADS", 4) == 2 && launch_packets<FO_BF16, FO_BF16, 2>(*args, x, out, gpu)) return;
  if (packets && tune("FO_ROPE_HEADS", 4) == 1 && launch_packets<FO_BF16, FO_BF16, 1>(*args, x, out, gpu)) return;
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
