// y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last dimension: RMSNorm of the centred row.
#pragma once

#include "ops/rms_norm.h"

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

static inline fo_norm_forward layer_norm_forward_problem(const layer_norm_forward_args *args) {
  return (fo_norm_forward){.x = args->x, .weight = args->weight, .bias = args->bias, .y = args->y, .eps = args->eps};
}

static inline fo_norm_backward layer_norm_backward_problem(const layer_norm_backward_args *args) {
  return (fo_norm_backward){.x = args->x,
                            .weight = args->weight,
                            .dy = args->dy,
                            .dx = args->dx,
                            .dweight = args->dweight,
                            .dbias = args->dbias,
                            .partials = args->partials,
                            .eps = args->eps};
}

enum { layer_forward_sums = rms_forward_sums, layer_backward_sums = 3 };

#define layer_forward_terms rms_forward_terms
#define layer_forward_factors rms_forward_factors
#define layer_forward_value rms_forward_value

// Centring x centres the gradient too: dx = r (g - mean(g) - n mean(g n)).
FO_INLINE void layer_backward_terms(float x, float g, float *sums) {
  rms_backward_terms(x, g, sums);
  sums[2] += g;
}

FO_INLINE void layer_backward_factors(const float *sums, fo_norm_row row, float *factors, const float *dscalars) {
  rms_backward_factors(sums, row, factors, dscalars);
  factors[2] = sums[2] * row.inverse_columns;
}

FO_INLINE float layer_backward_value(const float *factors, float x, float g) {
  return rms_backward_value(factors, x, g - factors[2]);
}
