// y = x / sqrt(mean(x^2) + eps) * (weight + offset), over the last dimension.
#pragma once

#include "ops/norm.h"

#define RMS_NORM_FORWARD(ARG)              \
  ARG(IN, x, "T", "... columns")           \
  ARG(OPTIONAL_IN, weight, "W", "columns") \
  ARG(OUT, y, "Y", "... columns")          \
  ARG(REAL, eps, "", "")                   \
  ARG(REAL, offset, "", "")                \
  ARG(FLAG, weight_in_fp32, "", "")
FO_DECLARE(rms_norm_forward, RMS_NORM_FORWARD)

#define RMS_NORM_BACKWARD(ARG)                     \
  ARG(IN, x, "T", "... columns")                   \
  ARG(OPTIONAL_IN, weight, "W", "columns")         \
  ARG(IN, dy, "Y", "... columns")                  \
  ARG(OPTIONAL_OUT, dx, "T", "... columns")        \
  ARG(OPTIONAL_OUT, dweight, "W", "columns")       \
  ARG(OPTIONAL_OUT, partials, "f", "blocks slots") \
  ARG(REAL, eps, "", "")                           \
  ARG(REAL, offset, "", "")
FO_DECLARE(rms_norm_backward, RMS_NORM_BACKWARD)

enum { rms_norm_traits = 0 };

static inline fo_norm_forward rms_norm_forward_problem(const rms_norm_forward_args *args) {
  return (fo_norm_forward){.x = args->x,
                           .weight = args->weight,
                           .y = args->y,
                           .eps = args->eps,
                           .offset = args->offset,
                           .round_before_weight = !args->weight_in_fp32};
}

static inline fo_norm_backward rms_norm_backward_problem(const rms_norm_backward_args *args) {
  return (fo_norm_backward){.x = args->x,
                            .weight = args->weight,
                            .dy = args->dy,
                            .dx = args->dx,
                            .dweight = args->dweight,
                            .partials = args->partials,
                            .eps = args->eps,
                            .offset = args->offset};
}

enum { rms_forward_sums = 1, rms_backward_sums = 2 };

FO_INLINE void rms_forward_terms(float x, float *sums) {
  sums[0] += x * x;
}

FO_INLINE void rms_forward_factors(const float *sums, fo_norm_row row, float *factors) {
  factors[0] = fo_rsqrt(sums[0] * row.inverse_columns + row.eps);
}

FO_INLINE float rms_forward_value(const float *factors, float x) {
  return x * factors[0];
}

// With r the factor above and n = x r:  dx = r (g - n mean(g n)).
FO_INLINE void rms_backward_terms(float x, float g, float *sums) {
  rms_forward_terms(x, sums);
  sums[1] += g * x;
}

FO_INLINE void rms_backward_factors(const float *sums, fo_norm_row row, float *factors, const float *dscalars) {
  (void)dscalars;
  rms_forward_factors(sums, row, factors);
  factors[1] = sums[1] * row.inverse_columns * factors[0];
}

FO_INLINE float rms_backward_value(const float *factors, float x, float g) {
  return factors[0] * (g - rms_forward_value(factors, x) * factors[1]);
}
