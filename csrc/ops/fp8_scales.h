// Delayed scaling: the next scales for the casts of fp8_cast.h, from a history of the amaxes that they recorded.
#pragma once

#include "ops/fp8_cast_math.h"

#define FP8_AMAX_RULE_NAMES "max most_recent"
typedef enum { FO_AMAX_MAX, FO_AMAX_MOST_RECENT } fo_amax_rule;

// Each amax enters its history at the end, pushing out the first, and is cleared.
// Its scale becomes largest code / (the history's max, or the amax) / 2^margin, unless that divisor is 0.
// An amax that is not finite leaves its scale alone, enters as 0, and makes its cast's `inverse_scales` entry NaN.
#define FP8_UPDATE_SCALES(ARG)                              \
  ARG(OUT, amax, "f", "tensors? groups")                    \
  ARG(OUT, history, "f", "tensors? groups length")          \
  ARG(OUT, scales, "f", "tensors? groups")                  \
  ARG(OPTIONAL_OUT, inverse_scales, "f", "tensors? groups") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)                 \
  ARG(CHOICE, rule, "", FP8_AMAX_RULE_NAMES)                \
  ARG(REAL, margin, "", "")
FO_DECLARE(fp8_update_scales, FP8_UPDATE_SCALES)

// What an amax adds to its history, as bits.
FO_INLINE uint32_t fo_recorded_bits(float amax) {
  return fo_magnitude_bits(amax) < FO_INFINITY_BITS ? fo_magnitude_bits(amax) : 0;
}

FO_INLINE void fo_pass_on_overflow(const fp8_update_scales_args *args, int64_t tensor, int64_t group, float amax) {
  if (fo_given(&args->inverse_scales) && fo_magnitude_bits(amax) >= FO_INFINITY_BITS) {
    ((float *)args->inverse_scales.data)[fo_offset(&args->inverse_scales, tensor, group)] = NAN;
  }
}

// `greatest` is that of the history, which holds `amax` already.
FO_INLINE float fo_next_scale(const fp8_update_scales_args *args, float headroom, float amax, uint32_t greatest,
                              float scale) {
  if (fo_magnitude_bits(amax) >= FO_INFINITY_BITS) return scale;
  uint32_t chosen = args->rule == FO_AMAX_MAX ? greatest : fo_magnitude_bits(amax);
  return fo_fp8_scale(args->format, fo_from_bits(chosen), headroom, scale);
}
