// FP8's conversions and scale rules, which give the same bits on both back ends.
//
// E4M3 has no infinities and reaches 448; E5M2 is the high byte of fp16 and reaches 57344. Narrowing rounds to nearest
// even and saturates, infinities included. Every NaN becomes 0x7f.
#pragma once

#include <float.h>

#include "ops/fp8_gemm.h"

enum { FO_FP8_NAN = 0x7f, FO_INFINITY_BITS = 0x7f800000 };

FO_INLINE float fo_fp8_largest(int format) {
  return format == FO_E4M3 ? 448.0f : 57344.0f;
}

// These order as magnitudes do, with NaN on top, so an amax is an integer maximum.
FO_INLINE uint32_t fo_magnitude_bits(float value) {
  return fo_to_bits(value) & 0x7fffffffu;
}

FO_INLINE uint32_t fo_max_bits(uint32_t a, uint32_t b) {
  return a > b ? a : b;
}

// A format's place within fp32.
typedef struct {
  int dropped;            // low bits of the mantissa that it lacks
  uint32_t least_normal;  // as bits
  uint32_t rebase;        // the difference of the exponents' biases, as bits
  float subnormals;       // steps of its least value in 1
} fo_fp8_layout;

FO_INLINE fo_fp8_layout fo_layout_of(int format) {
  fo_fp8_layout e4m3 = {20, 121u << 23, 120u << 23, 0x1p9f}, e5m2 = {21, 113u << 23, 112u << 23, 0x1p16f};
  return format == FO_E4M3 ? e4m3 : e5m2;
}

FO_INLINE uint32_t fo_saturated_bits(int format, float value) {
  uint32_t magnitude = fo_magnitude_bits(value), largest = fo_to_bits(fo_fp8_largest(format));
  return magnitude < largest ? magnitude : largest;
}

FO_INLINE uint8_t fo_signed_code(uint32_t magnitude, float value) {
  uint32_t code = magnitude | ((fo_to_bits(value) >> 24) & 0x80u);
  return (uint8_t)(fo_magnitude_bits(value) > FO_INFINITY_BITS ? (uint32_t)FO_FP8_NAN : code);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define FO_HAS_FP8_INSTRUCTIONS
static __device__ __forceinline__ uint16_t fo_convert_fp8_pair(int format, float low, float high) {
  uint16_t pair;
  if (format == FO_E4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#endif

FO_INLINE uint8_t fo_to_fp8(int format, float value) {
#ifdef FO_HAS_FP8_INSTRUCTIONS
  return (uint8_t)fo_convert_fp8_pair(format, value, 0.0f);
#else
  fo_fp8_layout layout = fo_layout_of(format);
  uint32_t bits = fo_saturated_bits(format, value);
  // Floats next to this are spaced as the format's subnormals are, so the addition does the rounding.
  float anchor = 0x1p23f / layout.subnormals;
  uint32_t subnormal = fo_to_bits(fo_from_bits(bits) + anchor) - fo_to_bits(anchor);
  uint32_t half = (1u << (layout.dropped - 1)) - 1 + ((bits >> layout.dropped) & 1u);
  uint32_t normal = (bits - layout.rebase + half) >> layout.dropped;
  return fo_signed_code(bits < layout.least_normal ? subnormal : normal, value);
#endif
}

FO_INLINE uint16_t fo_to_fp8_pair(int format, float low, float high) {
#ifdef FO_HAS_FP8_INSTRUCTIONS
  return fo_convert_fp8_pair(format, low, high);
#else
  return (uint16_t)(fo_to_fp8(format, low) | fo_to_fp8(format, high) << 8);
#endif
}

// Every code is exact in fp16.
FO_INLINE float fo_from_fp8(int format, uint8_t code) {
  if (format == FO_E5M2) return fo_from_f16((uint16_t)(code << 8));
  // Among fp16's bits, subnormals included, the code stands for 2^-8 of its value.
  float value = fo_from_f16((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) * 256.0f;
  return (code & 0x7f) == FO_FP8_NAN ? NAN : value;
}

// The scale that takes `amax` to the largest code, over `headroom`; or `otherwise` if amax is 0 or not finite.
FO_INLINE float fo_fp8_scale(int format, float amax, float headroom, float otherwise) {
  if (amax == 0.0f || fo_magnitude_bits(amax) >= FO_INFINITY_BITS) return otherwise;
  float scale = fo_fp8_largest(format) / amax / headroom;
  return scale > FLT_MAX ? FLT_MAX : scale < FLT_MIN ? FLT_MIN : scale;  // never 0, which marks a cold scale
}
