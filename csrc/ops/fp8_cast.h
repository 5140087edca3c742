// Casts to FP8 codes, held as bytes, and the scales that they use: code = round(value * scale), by fp8_cast_math.h.
//
// `scales` and `amax` have an entry for each group, or one for all. With `scales`, each amax is raised to its group's
// largest magnitude, and is not cleared first: fp8_update_scales does that. Without them the scaling is current: a
// first pass overwrites `amax`, which decides the scales. A NaN makes its amax NaN. `inverse_scales` always receives
// the inverses of the scales used. Outputs wider than their values are padded with zero codes.
#pragma once

#include "ops/fp8_cast_math.h"

// Casts x[gather[r]] for each row r of a group; the rest are neither read nor written. `transposed` is laid out as
// fp8_product.h says. Unsound offsets make the inverse scales NaN, and no codes are written.
#define FP8_CAST(ARG)                                   \
  ARG(IN, x, "T", "x_rows columns")                     \
  ARG(OPTIONAL_IN, offsets, "i", "groups")              \
  ARG(OPTIONAL_IN, gather, "i", "rows")                 \
  ARG(OPTIONAL_IN, scales, "f", "scale_count")          \
  ARG(OPTIONAL_OUT, amax, "f", "amax_count")            \
  ARG(OPTIONAL_OUT, codes, "b", "code_rows width")      \
  ARG(OPTIONAL_OUT, transposed, "b", "columns places")  \
  ARG(OUT, inverse_scales, "f", "groups")               \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_cast, FP8_CAST)

// With a `seed`, rounding is stochastic, by bits that depend only on it, `salt` and the value's indices.
#define FP8_CAST_WEIGHT(ARG)                                  \
  ARG(IN, weight, "T", "groups? outputs inputs")              \
  ARG(OPTIONAL_IN, scales, "f", "scale_count")                \
  ARG(OPTIONAL_IN, seed, "i", "1")                            \
  ARG(OPTIONAL_OUT, amax, "f", "amax_count")                  \
  ARG(OPTIONAL_OUT, codes, "b", "groups? outputs width")      \
  ARG(OPTIONAL_OUT, transposed, "b", "groups? inputs height") \
  ARG(OUT, inverse_scales, "f", "groups")                     \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)                   \
  ARG(INTEGER, salt, "", "")
FO_DECLARE(fp8_cast_weight, FP8_CAST_WEIGHT)

// The same outputs from a weight that is codes already.
#define FP8_ARRANGE_CODES(ARG)                                \
  ARG(IN, weight, "b", "groups? outputs inputs")              \
  ARG(IN, weight_inverse_scales, "f", "groups")               \
  ARG(OPTIONAL_OUT, codes, "b", "groups? outputs width")      \
  ARG(OPTIONAL_OUT, transposed, "b", "groups? inputs height") \
  ARG(OUT, inverse_scales, "f", "groups")
FO_DECLARE(fp8_arrange_codes, FP8_ARRANGE_CODES)

#define FP8_DEQUANTIZE(ARG)                       \
  ARG(IN, codes, "b", "groups? outputs inputs")   \
  ARG(IN, inverse_scales, "f", "groups")          \
  ARG(OUT, values, "T", "groups? outputs inputs") \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)
FO_DECLARE(fp8_dequantize, FP8_DEQUANTIZE)

#define FP8_AMAX_RULE_NAMES "max most_recent"
typedef enum { FO_AMAX_MAX, FO_AMAX_MOST_RECENT } fo_amax_rule;

// Delayed scaling's step. Each amax enters its history at the end, pushing out the first, and is cleared.
// Its scale becomes largest code / (the history's max, or the amax) / 2^margin, unless that divisor is 0.
// An amax that is not finite leaves its scale alone, and enters as 0.
#define FP8_UPDATE_SCALES(ARG)                     \
  ARG(OUT, amax, "f", "tensors? groups")           \
  ARG(OUT, history, "f", "tensors? groups length") \
  ARG(OUT, scales, "f", "tensors? groups")         \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)        \
  ARG(CHOICE, rule, "", FP8_AMAX_RULE_NAMES)       \
  ARG(REAL, margin, "", "")
FO_DECLARE(fp8_update_scales, FP8_UPDATE_SCALES)
