// q and k in one launch.
#include "common/launch.cuh"
#include "rope/rotation.cuh"

enum { THREADS = 128 };

template <fo_dtype T, fo_dtype Y, bool INTERLEAVED, int HEADS, class Rotation>
static __global__ __launch_bounds__(THREADS) void rope_packets(const __grid_constant__ rope_rotate_args args,
                                                               const __grid_constant__ rope_grid grid) {
  await_previous_kernel();
  bool in_k = blockIdx.x >= grid.blocks[0];
  uint32_t index = (blockIdx.x - (in_k ? grid.blocks[0] : 0)) * THREADS + threadIdx.x;
  auto [slot, group, sequence, position] = rope_place_of(grid, in_k, index);
  uint32_t first_head = group * HEADS;
  if (position >= grid.positions) return;

  const fo_tensor &x = in_k ? args.k : args.q, &out = in_k ? args.k_out : args.q_out;
  int heads = (int)(x.shape[1] - first_head);
  auto [channel, gap, rotated] = rope_slot_of<INTERLEAVED>(grid, slot);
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
  rope_pairing pairing = rope_pairing_of(&args.cos, channels, args.interleaved);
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
  rope_grid grid;
  int64_t slots = fo_ceil_div(x.shape[3], SLOT);
  if (!plan_rope_grid<THREADS, HEADS>(x, args.cos, args.q.shape[1], args.k.shape[1], slots, &grid)) return false;
  auto kernel =
      args.interleaved ? rope_packets<T, Y, true, HEADS, Interleaved> : rope_packets<T, Y, false, HEADS, Halves>;
  launch_early(kernel, {grid.blocks[0] + grid.blocks[1], THREADS}, gpu, args, grid);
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
