// MXFP8: each block of 32 values shares a power-of-two scale. Hopper has no instruction for it, so these write the
// values that the codes stand for, which are exact in bf16, for the ordinary products to multiply.
#pragma once

#include "ops/fp8_cast_math.h"

enum { FO_MX_BLOCK = 32 };

// Rounds x[gather[r]] for each row r of a group; the rest, and all if the offsets are unsound, are not written.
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
  ARG(IN, weight, "T", "groups? outputs inputs")                  \
  ARG(OPTIONAL_OUT, along_rows, "W", "groups? outputs inputs")    \
  ARG(OPTIONAL_OUT, along_columns, "W", "groups? outputs inputs") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_round_weight_blocks, FP8_ROUND_WEIGHT_BLOCKS)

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
