// y = w0 n(x^3) + w1 n(x^2) + w2 n(x) + bias, with n(u) = u / sqrt(mean(u^2) + eps) over the last dimension.
#pragma once

#include "ops/norm.h"

#define POLY_NORM_FORWARD(ARG)    \
  ARG(IN, x, "T", "... columns")  \
  ARG(IN, weight, "W", "3")       \
  ARG(IN, bias, "B", "1?")        \
  ARG(OUT, y, "Y", "... columns") \
  ARG(REAL, eps, "", "")
FO_DECLARE(poly_norm_forward, POLY_NORM_FORWARD)

#define POLY_NORM_BACKWARD(ARG)                    \
  ARG(IN, x, "T", "... columns")                   \
  ARG(IN, weight, "W", "3")                        \
  ARG(IN, dy, "Y", "... columns")                  \
  ARG(OPTIONAL_OUT, dx, "T", "... columns")        \
  ARG(OPTIONAL_OUT, dweight, "W", "3")             \
  ARG(OPTIONAL_OUT, dbias, "B", "1?")              \
  ARG(OPTIONAL_OUT, partials, "f", "blocks slots") \
  ARG(REAL, eps, "", "")
FO_DECLARE(poly_norm_backward, POLY_NORM_BACKWARD)

enum { poly_norm_traits = FO_NORM_SCALARS };

FO_PROBLEMS_WITH_BIAS(poly_norm)

// Index i stands for the power 3 - i throughout, as in the weight.
enum { poly_forward_sums = 3, poly_backward_sums = 7 };

FO_INLINE void poly_forward_terms(float x, float *sums) {
  float square = x * x, cube = square * x;
  sums[0] += cube * cube;
  sums[1] += square * square;
  sums[2] += square;
}

FO_INLINE float poly_inverse_rms(const float *sums, fo_norm_row row, int i) {
  return fo_rsqrt(sums[i] * row.inverse_columns + row.eps);
}

// Within a row, y is a cubic in x.
FO_INLINE void poly_forward_factors(const float *sums, fo_norm_row row, float *factors) {
  for (int i = 0; i < 3; i++) factors[i] = row.scalars[i] * poly_inverse_rms(sums, row, i);
  factors[3] = row.scalars[3];
}

FO_INLINE float poly_forward_value(const float *factors, float x) {
  return ((factors[0] * x + factors[1]) * x + factors[2]) * x + factors[3];
}

// For the power p, with r its inverse RMS and S = sum(dy x^p):
//   dw = r S,  dx = p w r (dy x^(p-1) - x^(2p-1) r^2 S / columns)
FO_INLINE void poly_backward_terms(float x, float dy, float *sums) {
  poly_forward_terms(x, sums);
  float square = x * x, cube = square * x;
  sums[3] += dy * cube;
  sums[4] += dy * square;
  sums[5] += dy * x;
  sums[6] += dy;
}

// r^3 alone would leave fp32's range long before the result does, so the two halves of each term stay apart.
FO_INLINE void poly_backward_factors(const float *sums, fo_norm_row row, float *factors, float *dscalars) {
  for (int i = 0; i < 3; i++) {
    float r = poly_inverse_rms(sums, row, i), dweight = r * sums[3 + i];
    factors[i] = (float)(3 - i) * row.scalars[i] * r;
    factors[3 + i] = dweight * row.inverse_columns * r;
    dscalars[i] += dweight;
  }
  dscalars[3] += sums[6];
}

FO_INLINE float poly_backward_value(const float *factors, float x, float dy) {
  float square = x * x;
  return factors[0] * square * (dy - square * x * factors[3]) + factors[1] * x * (dy - square * factors[4]) +
         factors[2] * (dy - x * factors[5]);
}
