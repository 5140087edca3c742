// The norm of many gradients together, and the factor by which an optimizer's step is to multiply them. Sums are taken
// in an order that only the sizes decide.
#pragma once

#include "kernel.h"

enum { FO_SQUARES_RUN = 32768 };

// `sums` gets the sum of the squares of each run of values.
#define GRADIENT_SQUARES(ARG)       \
  ARG(IN, gradient, "T", "*values") \
  ARG(OUT, sums, "f", "*runs")
FO_DECLARE_BATCHED(gradient_squares, GRADIENT_SQUARES)

// total = sum(sums), norm = sqrt(total) / loss_scale, and factor = min(1, max_norm / (norm + 1e-6)) / loss_scale.
// The factor is NaN if the norm is not finite, or `found_inf` is not zero.
#define GRADIENT_FACTOR(ARG)              \
  ARG(IN, sums, "f", "*runs")             \
  ARG(OPTIONAL_IN, loss_scale, "f", "1?") \
  ARG(OPTIONAL_IN, found_inf, "f", "1?")  \
  ARG(OUT, total, "f", "1?")              \
  ARG(OUT, norm, "f", "1?")               \
  ARG(OUT, factor, "f", "1?")             \
  ARG(REAL, max_norm, "", "")
FO_DECLARE(gradient_factor, GRADIENT_FACTOR)

FO_INLINE void fo_write_gradient_factor(const gradient_factor_args *args, double total) {
  double loss_scale = fo_given(&args->loss_scale) ? fo_load(&args->loss_scale, 0) : 1.0;
  double norm = sqrt(total) / loss_scale, share = args->max_norm / (norm + 1e-6);
  bool usable = isfinite(norm) && !(fo_given(&args->found_inf) && fo_load(&args->found_inf, 0) != 0.0f);
  fo_store(&args->total, 0, (float)total);
  fo_store(&args->norm, 0, (float)norm);
  fo_store(&args->factor, 0, usable ? (float)((share < 1.0 ? share : 1.0) / loss_scale) : NAN);
}
