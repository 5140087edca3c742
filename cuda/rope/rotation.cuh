// Rotates a slot, with its share of the tables kept in registers. `load` takes the tables and the options from the
// arguments of rope or of norm_rope.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "rope/grid.cuh"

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

  template <class Args>
  __device__ void load(const Args &args, int64_t cos_at, int64_t sin_at, uint32_t gap) {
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

// The same where everything has one 16-bit dtype. Its paired instructions round each product and sum as eager does.
template <fo_dtype T, bool INTERLEAVED>
struct rotation_in_pairs {
  using pair = std::conditional_t<T == FO_BF16, __nv_bfloat162, __half2>;
  packet<T> cosines[2], cross[2];

  static __device__ uint32_t partners(const packet<T> *slot, int half, int word) {
    return INTERLEAVED ? __byte_perm(slot[half].word[word], 0, 0x1032) : slot[1 - half].word[word];
  }

  template <class Args>
  __device__ void load(const Args &args, int64_t cos_at, int64_t sin_at, uint32_t gap) {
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
