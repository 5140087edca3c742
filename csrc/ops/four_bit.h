// Weights of four bits a value, in the format of bitsandbytes. A weight is flattened, and its blocks ignore row ends:
//
//   values[i] = level(nibble i of codes) * scale[i / block],  where a byte's high nibble comes first
//
// With double quantisation the scales are bytes too, and each step below rounds to fp32:
//
//   scale[j] = scale_levels[scale_codes[j]] * scales[j / scale_block] + scale_offset
#pragma once

#include "kernel.h"

// Arrays but `values` may be longer than they need be. Blocks are powers of two. `codes` and `values` reach the back
// ends as vectors, so their elements must be evenly spaced.
#define FOUR_BIT_DECODE(ARG)                        \
  ARG(IN, codes, "b", "rows? bytes")                \
  ARG(IN, scales, "S", "scales")                    \
  ARG(OPTIONAL_IN, scale_codes, "b", "scale_codes") \
  ARG(OPTIONAL_IN, scale_levels, "f", "256")        \
  ARG(OPTIONAL_IN, scale_offset, "f", "1?")         \
  ARG(INTEGER, block, "", "")                       \
  ARG(INTEGER, scale_block, "", "")                 \
  ARG(CHOICE, format, "", "nf4 fp4")                \
  ARG(OUT, values, "T", "... elements")
FO_DECLARE(four_bit_decode, FOUR_BIT_DECODE)

enum { FO_NF4_BLOCK = 64 };

// The nearest NF4 codes. A block's scale is its largest magnitude, or NaN if it has one.
#define NF4_ENCODE(ARG)            \
  ARG(IN, values, "T", "elements") \
  ARG(OUT, codes, "b", "bytes")    \
  ARG(OUT, scales, "T", "scales")
FO_DECLARE(nf4_encode, NF4_ENCODE)

enum { FO_NF4, FO_FP4 };
enum { FO_FOUR_BIT_LEVELS = 16 };

typedef struct {
  float level[FO_FOUR_BIT_LEVELS];
} four_bit_levels;

// NF4's are quantiles of a normal distribution (Dettmers et al., 2023). FP4's have a sign, and are twelfths.
static inline four_bit_levels fo_four_bit_levels(int format) {
  four_bit_levels levels = {{-1.0f, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f,
                             0.0f, 0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f,
                             1.0f}};
  const float twelfths[] = {0.0f, 0.0625f, 8.0f, 12.0f, 4.0f, 6.0f, 2.0f, 3.0f};
  for (int code = 0; format == FO_FP4 && code < FO_FOUR_BIT_LEVELS; code++) {
    levels.level[code] = (code < 8 ? twelfths[code] : -twelfths[code - 8]) / 12.0f;
  }
  return levels;
}

FO_INLINE uint8_t *fo_byte_at(const fo_tensor *vector, int64_t i) {
  return (uint8_t *)vector->data + i * vector->strides[0];
}

FO_INLINE int fo_nibble(const fo_tensor *codes, int64_t i) {
  return *fo_byte_at(codes, i / 2) >> (i % 2 ? 0 : 4) & 15;
}

// The scale of block j. `scale_shift` is the log of `scale_block`.
FO_INLINE float fo_block_scale(const four_bit_decode_args *args, int64_t j, int scale_shift) {
  if (!fo_given(&args->scale_codes)) return fo_load(&args->scales, j * args->scales.strides[0]);
  float level =
      ((const float *)args->scale_levels.data)[*fo_byte_at(&args->scale_codes, j) * args->scale_levels.strides[0]];
  float outer = fo_load(&args->scales, (j >> scale_shift) * args->scales.strides[0]);
#ifdef __CUDA_ARCH__
  float product = __fmul_rn(level, outer);  // which is never fused with the sum
#else
  float product = level * outer;
#endif
  return product + *(const float *)args->scale_offset.data;
}

// A running largest magnitude, in which a NaN stays.
FO_INLINE float fo_larger_magnitude(float largest, float value) {
  return fabsf(value) > largest || isnan(value) ? fabsf(value) : largest;
}

// Zero's code, where the scale is zero or not finite.
FO_INLINE int fo_nearest_nf4(const four_bit_levels *levels, float value, float scale) {
  float ratio = scale > 0.0f && scale < INFINITY ? value / scale : 0.0f;
  int code = 0;
  for (int i = 1; i < FO_FOUR_BIT_LEVELS; i++) code += ratio > 0.5f * (levels->level[i - 1] + levels->level[i]);
  return code;
}
