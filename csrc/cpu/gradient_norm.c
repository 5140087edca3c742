#include "ops/gradient_norm.h"

#include <inttypes.h>

#include "cpu/span.h"

enum { LANES = 8 };  // separate sums, so that the loop vectorises

static bool gradient_squares_check(const gradient_squares_args *args, fo_error *error) {
  int64_t runs = fo_ceil_div(args->gradient.shape[0], FO_SQUARES_RUN);
  return args->sums.shape[0] == runs ||
         fo_refuse(error, "sums has %" PRId64 " values but gradient needs %" PRId64, args->sums.shape[0], runs);
}

FO_VECTORISED static float sum_of_squares(const fo_tensor *gradient, int64_t start, int64_t end) {
  double sums[LANES] = {0}, total = 0;
  for (; start < end; start += FO_SPAN) {
    float values[FO_SPAN] = {0};
    int count = fo_span_length(start, end);
    fo_read_span(gradient, start, 1, count, values);
    for (int first = 0; first < count; first += LANES) {
      for (int lane = 0; lane < LANES; lane++) sums[lane] += (double)values[first + lane] * values[first + lane];
    }
  }
  for (int lane = 0; lane < LANES; lane++) total += sums[lane];
  return (float)total;
}

static void gradient_squares_cpu(const gradient_squares_args *args) {
  for (int64_t run = 0; run < args->sums.shape[0]; run++) {
    int64_t start = run * FO_SQUARES_RUN, end = fo_min(start + FO_SQUARES_RUN, args->gradient.shape[0]);
    fo_store(&args->sums, run, sum_of_squares(&args->gradient, start, end));
  }
}

static bool gradient_factor_check(const gradient_factor_args *args, fo_error *error) {
  return args->max_norm > 0 || fo_refuse(error, "max_norm is %g but must be positive", args->max_norm);
}

static void gradient_factor_cpu(const gradient_factor_args *args) {
  double total = 0;
  for (int64_t run = 0; run < args->sums.shape[0]; run++) total += fo_load(&args->sums, run);
  fo_write_gradient_factor(args, total);
}

FO_REGISTER(gradient_norm, gradient_squares, GRADIENT_SQUARES)
FO_REGISTER(gradient_norm, gradient_factor, GRADIENT_FACTOR)

FO_EXPORT(SQUARES_RUN)
