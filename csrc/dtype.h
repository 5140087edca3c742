// Element types and their conversions, for both back ends. All arithmetic is fp32.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define FO_INLINE static __host__ __device__ __forceinline__
#else
#define FO_INLINE static inline __attribute__((always_inline))
#endif

typedef enum { FO_ABSENT, FO_F32, FO_BF16, FO_F16, FO_I32, FO_I64, FO_BYTE, FO_BOOL, FO_DTYPE_COUNT } fo_dtype;

FO_INLINE int fo_item_size(fo_dtype dtype) {
  if (dtype == FO_BF16 || dtype == FO_F16) return 2;
  return dtype == FO_I64 ? 8 : dtype == FO_BYTE || dtype == FO_BOOL ? 1 : 4;
}

FO_INLINE uint32_t fo_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FO_INLINE float fo_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FO_INLINE float fo_from_bf16(uint16_t bits) {
  return fo_from_bits((uint32_t)bits << 16);
}

// Narrowing rounds to nearest even. The host versions select instead of branching, so that their loops vectorise.
FO_INLINE uint16_t fo_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  uint32_t pair;  // the two-value conversion has four times the throughput of the single one
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(value));
  return (uint16_t)pair;
#else
  uint32_t bits = fo_to_bits(value);
  uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return (uint16_t)((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded);
#endif
}

FO_INLINE float fo_from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  int32_t magnitude = bits & 0x7fff;
  uint32_t subnormal = fo_to_bits((float)magnitude * 0x1p-24f);
  uint32_t rebased = ((uint32_t)magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000u : 0x38000000u);
  return fo_from_bits((magnitude < 0x400 ? subnormal : rebased) | ((uint32_t)(bits & 0x8000) << 16));
#endif
}

FO_INLINE uint16_t fo_to_f16(float value) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(value));
  return (uint16_t)pair;
#else
  uint32_t magnitude = fo_to_bits(value) & 0x7fffffffu;
  // Floats next to 0.5 are spaced as fp16's subnormals are, so the addition does the rounding.
  uint32_t subnormal = fo_to_bits(fo_from_bits(magnitude) + 0.5f) - fo_to_bits(0.5f);
  uint32_t normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  uint32_t finite = magnitude < 0x38800000u ? subnormal : normal;
  uint32_t beyond = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return (uint16_t)((magnitude < 0x477ff000u ? finite : beyond) | ((fo_to_bits(value) >> 16) & 0x8000u));
#endif
}

// The value that storing into `dtype` and loading again would give.
FO_INLINE float fo_round(fo_dtype dtype, float value) {
  if (dtype == FO_F16) return fo_from_f16(fo_to_f16(value));
  if (dtype != FO_BF16) return value;
#ifdef __CUDA_ARCH__
  uint32_t pair;  // a bf16 above sixteen zeros is already the float
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0f));
  return fo_from_bits(pair);
#else
  return fo_from_bf16(fo_to_bf16(value));
#endif
}
