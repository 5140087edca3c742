// Casts to FP8 codes, held as bytes, and the scales that they use: code = round(value * scale), by fp8_cast_math.h.
//
// `scales` and `amax` have an entry for each group, or one for all. With `scales`, each amax is raised to its group's
// largest magnitude, and is not cleared first: fp8_update_scales does that. Without them the scaling is current: a
// first pass overwrites `amax`, which decides the scales. A NaN makes its amax NaN. `inverse_scales` always receives
// the inverses of the scales used, or NaN where a current amax is not finite. An output may be padded to a multiple of
// FO_FP8_ALIGNMENT, and is then filled with zero codes.
//
// A scale of 0 is cold: it has no history. Given an `amax`, such a group alone gets the first pass and current scaling.
// `warm` promises that no scale is cold, which saves that launch, except in a CUDA graph, whose scales may be replaced.
#pragma once

#include "ops/fp8_cast_math.h"
#include "ops/fp8_cast_rows.h"

enum { FO_FP8_ALIGNMENT = 16 };  // TMA's, for the start of a row

// Casts x[gather[r]] for each row r of a group; the rest are neither read nor written. `transposed` is laid out as
// fp8_gemm.h says. Invalid offsets make the inverse scales NaN, and no codes are written.
#define FP8_CAST(ARG)                                  \
  ARG(IN, x, "T", "x_rows columns")                    \
  ARG(OPTIONAL_IN, offsets, "i", "groups")             \
  ARG(OPTIONAL_IN, gather, "i", "rows")                \
  ARG(OPTIONAL_IN, scales, "f", "scale_count")         \
  ARG(OPTIONAL_OUT, amax, "f", "amax_count")           \
  ARG(OPTIONAL_OUT, codes, "b", "code_rows width")     \
  ARG(OPTIONAL_OUT, transposed, "b", "columns places") \
  ARG(OUT, inverse_scales, "f", "groups")              \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)            \
  ARG(FLAG, warm, "", "")
FO_DECLARE(fp8_cast, FP8_CAST)

#define FP8_CAST_WEIGHT(ARG)                                  \
  ARG(LIST_IN, weight, "T", "groups? outputs inputs")         \
  ARG(OPTIONAL_IN, scales, "f", "scale_count")                \
  ARG(OPTIONAL_OUT, amax, "f", "amax_count")                  \
  ARG(OPTIONAL_OUT, codes, "b", "groups? outputs width")      \
  ARG(OPTIONAL_OUT, transposed, "b", "groups? inputs height") \
  ARG(OUT, inverse_scales, "f", "groups")                     \
  ARG(CHOICE, format, "", FP8_FORMAT_NAMES)                   \
  ARG(FLAG, warm, "", "")
FO_DECLARE(fp8_cast_weight, FP8_CAST_WEIGHT)

// The same outputs from a weight that is codes already.
#define FP8_ARRANGE_CODES(ARG)                                \
  ARG(LIST_IN, weight, "b", "groups? outputs inputs")         \
  ARG(LIST_IN, weight_inverse_scales, "f", "groups?")         \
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

// What fp8_cast, fp8_cast_weight and fp8_arrange_codes have in common. All arrays of values or codes have three
// dimensions.
typedef struct {
  fo_cast_rows from;
  fo_tensor scales, amax, codes, transposed, inverse_scales;
  int format;
} fo_cast;

static inline fo_cast fo_cast_of_rows(const fp8_cast_args *args) {
  fo_cast cast = {.from = fo_rows_to_cast(&args->x, &args->offsets, &args->gather),
                  .scales = args->scales,
                  .amax = args->amax,
                  .codes = fo_as_one_group(&args->codes),
                  .transposed = fo_as_one_group(&args->transposed),
                  .inverse_scales = args->inverse_scales,
                  .format = args->format};
  return cast;
}

// A weight whose columns are dense is read as its transpose, with the outputs exchanged.
static inline fo_cast fo_cast_of_weight(const fp8_cast_weight_args *args) {
  bool flip = args->weight.strides[1] == 1 && args->weight.strides[2] != 1;
  fo_tensor weight = flip ? fo_transposed(&args->weight, 1) : args->weight;
  fo_cast cast = {.from = fo_weight_to_cast(&weight),
                  .scales = args->scales,
                  .amax = args->amax,
                  .codes = flip ? args->transposed : args->codes,
                  .transposed = flip ? args->codes : args->transposed,
                  .inverse_scales = args->inverse_scales,
                  .format = args->format};
  return cast;
}

static inline fo_cast fo_cast_of_codes(const fp8_arrange_codes_args *args) {
  fp8_cast_weight_args same = {.weight = args->weight, .codes = args->codes, .transposed = args->transposed};
  return fo_cast_of_weight(&same);
}

// The first pass, which only raises the amax.
static inline fo_cast fo_amax_pass(const fo_cast *cast) {
  fo_cast pass = {.from = cast->from, .amax = cast->amax};
  return pass;
}

// A vector of one entry has a stride of 0, and so serves every group.
FO_INLINE float *fo_entry(const fo_tensor *vector, int64_t group) {
  return (float *)vector->data + group * vector->strides[0];
}

FO_INLINE bool fo_scales_by_amax(const fo_cast *cast, int64_t group) {
  return !fo_given(&cast->scales) || (*fo_entry(&cast->scales, group) == 0.0f && fo_given(&cast->amax));
}

// An amax that serves all the groups must be complete before any of them is cast.
FO_INLINE bool fo_needs_first_pass(const fo_cast *cast, int64_t group) {
  return fo_scales_by_amax(cast, group) || cast->amax.shape[0] < cast->scales.shape[0];
}

FO_INLINE float fo_cast_scale(const fo_cast *cast, int64_t group) {
  if (!fo_scales_by_amax(cast, group)) return *fo_entry(&cast->scales, group);
  return fo_fp8_scale(cast->format, *fo_entry(&cast->amax, group), 1.0f, 1.0f);
}

// Codes saturate, so an amax that is not finite is passed on as an inverse scale of NaN, for a loss scaler to see.
FO_INLINE float fo_cast_inverse_scale(const fo_cast *cast, int64_t group) {
  bool overflowed =
      fo_scales_by_amax(cast, group) && fo_magnitude_bits(*fo_entry(&cast->amax, group)) >= FO_INFINITY_BITS;
  return overflowed ? NAN : 1.0f / fo_cast_scale(cast, group);
}
