// An RMSNorm's result as E4M3 codes, without a trip through memory. It is rounded to x's dtype and then cast as by
// fp8_cast.h, for one group and a scale that is not cold, so the codes and the amax are those of the two kernels apart.
//
// With a residual it is add_rms_norm.h's. `amax` is overwritten. `transposed` is copied from the codes: of 16-bit
// values, that moves 5 bytes each in all, where the kernels apart move 8, and a cast after a pass for the sums 6.
#pragma once

#include "ops/fp8_cast.h"
#include "ops/rms_norm.h"

#define FP8_NORM_FORWARD(ARG)                          \
  ARG(IN, x, "T", "rows columns")                      \
  ARG(OPTIONAL_IN, residual, "R", "rows columns")      \
  ARG(OPTIONAL_IN, weight, "W", "columns")             \
  ARG(IN, scales, "f", "1")                            \
  ARG(OPTIONAL_OUT, summed, "T", "rows columns")       \
  ARG(OUT, amax, "f", "1")                             \
  ARG(OUT, codes, "b", "rows columns")                 \
  ARG(OPTIONAL_OUT, transposed, "b", "columns places") \
  ARG(OUT, inverse_scales, "f", "1")                   \
  ARG(REAL, eps, "", "")                               \
  ARG(REAL, offset, "", "")                            \
  ARG(FLAG, weight_in_fp32, "", "")
FO_DECLARE(fp8_norm_forward, FP8_NORM_FORWARD)

// Its y is the codes.
static inline fo_norm_forward fo_coded_norm(const fp8_norm_forward_args *args) {
  return (fo_norm_forward){.x = args->x,
                           .residual = args->residual,
                           .weight = args->weight,
                           .y = args->codes,
                           .sum = args->summed,
                           .eps = args->eps,
                           .offset = args->offset,
                           .round_before_weight = !args->weight_in_fp32};
}

// What remains once there are codes: a cast of bytes only moves them. It also inverts the scale.
static inline fp8_cast_args fo_cast_after_norm(const fp8_norm_forward_args *args) {
  return (fp8_cast_args){
      .x = args->codes, .scales = args->scales, .transposed = args->transposed, .inverse_scales = args->inverse_scales};
}
