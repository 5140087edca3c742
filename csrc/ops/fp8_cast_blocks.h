// MXFP8: each block of 32 values shares a power-of-two scale. Hopper has no instruction for it, so these write the
// values that the codes stand for, which are exact in bf16, for the ordinary GEMMs to multiply.
#pragma once

#include "ops/fp8_cast_math.h"
#include "ops/fp8_cast_rows.h"

enum { FO_MX_BLOCK = 32 };

// Rounds x[gather[r]] for each row r of a group; the rest, and all if the offsets are invalid, are not written.
// Blocks along a column start afresh at each group.
#define FP8_ROUND_BLOCKS(ARG)                               \
  ARG(IN, x, "T", "x_rows columns")                         \
  ARG(OPTIONAL_IN, offsets, "i", "groups")                  \
  ARG(OPTIONAL_IN, gather, "i", "rows")                     \
  ARG(OPTIONAL_OUT, along_rows, "W", "out_rows columns")    \
  ARG(OPTIONAL_OUT, along_columns, "W", "out_rows columns") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_round_blocks, FP8_ROUND_BLOCKS)

#define FP8_ROUND_WEIGHT_BLOCKS(ARG)                              \
  ARG(LIST_IN, weight, "T", "groups? outputs inputs")             \
  ARG(OPTIONAL_OUT, along_rows, "W", "groups? outputs inputs")    \
  ARG(OPTIONAL_OUT, along_columns, "W", "groups? outputs inputs") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_round_weight_blocks, FP8_ROUND_WEIGHT_BLOCKS)

// For parameters: codes, and for each block along a row its unit's biased exponent, 255 standing for NaN.
#define FP8_QUANTIZE_BLOCKS(ARG)          \
  ARG(IN, values, "T", "rows columns")    \
  ARG(OUT, codes, "b", "rows columns")    \
  ARG(OUT, exponents, "b", "rows blocks") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_quantize_blocks, FP8_QUANTIZE_BLOCKS)

#define FP8_DEQUANTIZE_BLOCKS(ARG)       \
  ARG(IN, codes, "b", "rows columns")    \
  ARG(IN, exponents, "b", "rows blocks") \
  ARG(OUT, values, "T", "rows columns")  \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_dequantize_blocks, FP8_DEQUANTIZE_BLOCKS)

// What the first two kernels have in common. The outputs have three dimensions.
typedef struct {
  fo_cast_rows from;
  fo_tensor along_rows, along_columns;
  int format;
} fo_rounding;

static inline fo_rounding fo_rounding_of_rows(const fp8_round_blocks_args *args) {
  fo_rounding rounding = {fo_rows_to_cast(&args->x, &args->offsets, &args->gather), fo_as_one_group(&args->along_rows),
                          fo_as_one_group(&args->along_columns), args->format};
  return rounding;
}

static inline fo_rounding fo_rounding_of_weight(const fp8_round_weight_blocks_args *args) {
  fo_rounding rounding = {fo_weight_to_cast(&args->weight), args->along_rows, args->along_columns, args->format};
  return rounding;
}

FO_INLINE uint8_t fo_mx_exponent(float unit) {
  return (uint8_t)(fo_to_bits(unit) >> 23);
}

FO_INLINE float fo_from_mx_exponent(uint8_t exponent) {
  return exponent == 0 ? 0x1p-127f : exponent == 255 ? NAN : fo_from_bits((uint32_t)exponent << 23);
}

// The least power of two that, as a divisor, brings `amax` within the format. NaN unless `amax` is finite.
FO_INLINE float fo_mx_unit(int format, float amax) {
  uint32_t bits = fo_to_bits(amax * (1.0f / fo_fp8_largest(format)));
  if (bits >= FO_INFINITY_BITS) return NAN;
  return bits <= 0x400000u ? 0x1p-127f : fo_from_bits((bits + 0x7fffffu) & FO_INFINITY_BITS);
}

// 1 / unit, without dividing.
FO_INLINE float fo_mx_scale(float unit) {
  return fo_from_bits(0x7f000000u - (fo_to_bits(unit) & FO_INFINITY_BITS));
}

FO_INLINE float fo_mx_round(int format, float value, float unit) {
  return fo_from_fp8(format, fo_to_fp8(format, value * fo_mx_scale(unit))) * unit;
}
