// y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last dimension.
#pragma once

#include "ops/norm.h"

#define LAYER_NORM_FORWARD(ARG)            \
  ARG(IN, x, "T", "... columns")           \
  ARG(OPTIONAL_IN, weight, "W", "columns") \
  ARG(OPTIONAL_IN, bias, "B", "columns")   \
  ARG(OUT, y, "Y", "... columns")          \
  ARG(REAL, eps, "", "")
FO_DECLARE(layer_norm_forward, LAYER_NORM_FORWARD)

#define LAYER_NORM_BACKWARD(ARG)                   \
  ARG(IN, x, "T", "... columns")                   \
  ARG(OPTIONAL_IN, weight, "W", "columns")         \
  ARG(IN, dy, "Y", "... columns")                  \
  ARG(OPTIONAL_OUT, dx, "T", "... columns")        \
  ARG(OPTIONAL_OUT, dweight, "W", "columns")       \
  ARG(OPTIONAL_OUT, dbias, "B", "columns")         \
  ARG(OPTIONAL_OUT, partials, "f", "blocks slots") \
  ARG(REAL, eps, "", "")
FO_DECLARE(layer_norm_backward, LAYER_NORM_BACKWARD)

enum { layer_norm_traits = FO_NORM_CENTERED | FO_NORM_BIASED };

FO_PROBLEMS_WITH_BIAS(layer_norm)

// x arrives less its mean as fp32 summed it. Summing x again finds what that missed, which is all there is in a row
// that is nearly constant.
enum { layer_forward_sums = 2, layer_backward_sums = 4 };

FO_INLINE void layer_forward_terms(float x, float *sums) {
  sums[0] += x * x;
  sums[1] += x;
}

FO_INLINE void layer_forward_factors(const float *sums, fo_norm_row row, float *factors) {
  float remainder = sums[1] * row.inverse_columns, variance = sums[0] * row.inverse_columns - remainder * remainder;
  factors[0] = fo_rsqrt((variance < 0.0f ? 0.0f : variance) + row.eps);
  factors[1] = remainder;
}

FO_INLINE float layer_forward_value(const float *factors, float x) {
  return (x - factors[1]) * factors[0];
}

// With r the first factor and n the normed value:  dx = r (g - mean(g) - n mean(g n)).
FO_INLINE void layer_backward_terms(float x, float g, float *sums) {
  layer_forward_terms(x, sums);
  sums[2] += g * x;
  sums[3] += g;
}

FO_INLINE void layer_backward_factors(const float *sums, fo_norm_row row, float *factors, const float *dscalars) {
  (void)dscalars;
  layer_forward_factors(sums, row, factors);
  factors[2] = (sums[2] - factors[1] * sums[3]) * row.inverse_columns * factors[0];
  factors[3] = sums[3] * row.inverse_columns;
}

FO_INLINE float layer_backward_value(const float *factors, float x, float g) {
  return factors[0] * (g - factors[3] - layer_forward_value(factors, x) * factors[2]);
}
