// A packet is a vector of eight neighbouring elements, moved with 16-byte accesses and kept packed in registers.
#pragma once

#include "common/warp.cuh"
#include "kernel.h"

enum { PACKET = 8 };

template <fo_dtype T>
struct packet {
  static constexpr int item_size = T == FO_F32 ? 4 : 2;
  static constexpr int words = PACKET * item_size / 4;
  uint32_t word[words];
};

// `offset` counts elements. No cache hint: streaming loads beside plain stores lose 4% of the bandwidth.
template <fo_dtype T>
static __device__ __forceinline__ packet<T> load_packet(const void *data, int64_t offset) {
  const uint4 *address = (const uint4 *)((const char *)data + offset * packet<T>::item_size);
  packet<T> loaded;
#pragma unroll
  for (int i = 0; i < packet<T>::words; i += 4) {
    uint4 piece = address[i / 4];
    memcpy(loaded.word + i, &piece, sizeof piece);
  }
  return loaded;
}

template <fo_dtype T>
static __device__ __forceinline__ void store_packet(void *data, int64_t offset, const packet<T> &stored) {
  uint4 *address = (uint4 *)((char *)data + offset * packet<T>::item_size);
#pragma unroll
  for (int i = 0; i < packet<T>::words; i += 4) {
    __stwb(address + i / 4, make_uint4(stored.word[i], stored.word[i + 1], stored.word[i + 2], stored.word[i + 3]));
  }
}

template <fo_dtype T>
static __device__ __forceinline__ float low_half(uint32_t pair) {
  return T == FO_BF16 ? fo_from_bits(pair << 16) : fo_from_f16((uint16_t)pair);
}

template <fo_dtype T>
static __device__ __forceinline__ float high_half(uint32_t pair) {
  return T == FO_BF16 ? fo_from_bits(pair & 0xffff0000u) : fo_from_f16((uint16_t)(pair >> 16));
}

template <fo_dtype T>
static __device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if (T == FO_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <fo_dtype T>
static __device__ __forceinline__ float element(const packet<T> &values, int i) {
  if constexpr (T == FO_F32) {
    return fo_from_bits(values.word[i]);
  } else {
    return i % 2 ? high_half<T>(values.word[i / 2]) : low_half<T>(values.word[i / 2]);
  }
}

template <fo_dtype T>
static __device__ __forceinline__ void unpack(const packet<T> &packed, float *values) {
#pragma unroll
  for (int i = 0; i < PACKET; i++) values[i] = element(packed, i);
}

template <fo_dtype T>
static __device__ __forceinline__ packet<T> pack(const float *values) {
  packet<T> packed;
#pragma unroll
  for (int i = 0; i < packet<T>::words; i++) {
    if constexpr (T == FO_F32) {
      packed.word[i] = fo_to_bits(values[i]);
    } else {
      packed.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return packed;
}

// Makes the compiler forget what it unpacked from `values`. Unpacking again is cheaper than the registers.
template <fo_dtype T>
static __device__ __forceinline__ void keep_packed(packet<T> &values) {
#pragma unroll
  for (int i = 0; i < packet<T>::words; i++) asm volatile("" : "+r"(values.word[i]));
}

// For weights and tables, whose dtype is not worth a template.
static __device__ __forceinline__ void load_reused(const fo_tensor &tensor, int64_t offset, float *values) {
  if (tensor.dtype == FO_BF16) {
    unpack(load_packet<FO_BF16>(tensor.data, offset), values);
  } else if (tensor.dtype == FO_F32) {
    unpack(load_packet<FO_F32>(tensor.data, offset), values);
  } else {
    unpack(load_packet<FO_F16>(tensor.data, offset), values);
  }
}

// Whether every row of a tensor of `rank` dimensions is made of whole, aligned packets. True of an absent tensor.
static inline bool in_packets(const fo_tensor &tensor, int rank) {
  if (!fo_given(&tensor)) return true;
  int64_t strides = 0;
  for (int dim = 0; dim < rank - 1; dim++) strides |= tensor.strides[dim];
  for (int fold = 0; fold < tensor.folds; fold++) strides |= tensor.fold_strides[fold];
  return tensor.strides[rank - 1] == 1 && tensor.shape[rank - 1] % PACKET == 0 && (uintptr_t)tensor.data % 16 == 0 &&
         strides * fo_item_size(tensor.dtype) % 16 == 0;
}
