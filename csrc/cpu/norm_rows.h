// The CPU's walk over a norm's rows. An op supplies its math as functions on spans, which FO_CPU_NORM writes.
#pragma once

#include "cpu/span.h"

#include "ops/norm.h"

typedef struct {
  int traits;
  void (*forward_terms)(int count, const float *x, const float *g, double *sums);
  void (*forward_factors)(const float *sums, fo_norm_row row, float *factors);
  void (*forward_values)(const float *factors, int count, float *x);
  void (*backward_terms)(int count, const float *x, const float *g, double *sums);
  void (*backward_factors)(const float *sums, fo_norm_row row, float *factors, float *dscalars);
  void (*backward_values)(const float *factors, int count, const float *x, float *g);
} fo_norm_math;

extern const fo_norm_math *const fo_rms_norm_math;  // norm_rope uses it too

// `write` takes columns `start` to `start + count` of a row, not yet rounded, in place of y. It may change them.
typedef struct {
  void (*write)(const void *args, int64_t row, int64_t start, int count, float *values);
  const void *args;
} fo_norm_sink;

void fo_norm_forward_into(const fo_norm_math *math, const fo_norm_forward *norm, fo_norm_sink sink);
void fo_norm_forward_cpu(const fo_norm_math *math, const fo_norm_forward *norm);
void fo_norm_backward_cpu(const fo_norm_math *math, const fo_norm_backward *norm);

// The terms functions get spans padded with zeros to a whole number of lanes. Each lane keeps sums of its own, since
// the compiler may not reorder one long sum.
enum { FO_LANES = 16 };

#define FO_SUM_IN_LANES(function, sum_count, add_terms)                                         \
  FO_VECTORISED static void function(int count, const float *x, const float *g, double *sums) { \
    float lanes[sum_count][FO_LANES] = {{0}};                                                   \
    (void)g;                                                                                    \
    for (int start = 0; start < count; start += FO_LANES) {                                     \
      _Pragma("GCC unroll 1") for (int lane = 0; lane < FO_LANES; lane++) {                     \
        int i = start + lane;                                                                   \
        float terms[sum_count] = {0};                                                           \
        add_terms;                                                                              \
        for (int s = 0; s < (sum_count); s++) lanes[s][lane] += terms[s];                       \
      }                                                                                         \
    }                                                                                           \
    for (int s = 0; s < (sum_count); s++) {                                                     \
      for (int lane = 0; lane < FO_LANES; lane++) sums[s] += (double)lanes[s][lane];            \
    }                                                                                           \
  }

// Defines and registers both of an op's kernels.
#define FO_CPU_NORM(op, math, FORWARD_TABLE, BACKWARD_TABLE)                                                      \
  FO_SUM_IN_LANES(forward_terms, math##_forward_sums, math##_forward_terms(x[i], terms))                          \
  FO_SUM_IN_LANES(backward_terms, math##_backward_sums, math##_backward_terms(x[i], g[i], terms))                 \
  static void forward_factors(const float *sums, fo_norm_row row, float *factors) {                               \
    math##_forward_factors(sums, row, factors);                                                                   \
  }                                                                                                               \
  static void backward_factors(const float *sums, fo_norm_row row, float *factors, float *dscalars) {             \
    math##_backward_factors(sums, row, factors, dscalars);                                                        \
  }                                                                                                               \
  FO_VECTORISED static void forward_values(const float *factors, int count, float *restrict x) {                  \
    for (int i = 0; i < count; i++) x[i] = math##_forward_value(factors, x[i]);                                   \
  }                                                                                                               \
  FO_VECTORISED static void backward_values(const float *factors, int count, const float *x, float *restrict g) { \
    for (int i = 0; i < count; i++) g[i] = math##_backward_value(factors, x[i], g[i]);                            \
  }                                                                                                               \
  static const fo_norm_math op##_math = {op##_traits,    forward_terms,    forward_factors, forward_values,       \
                                         backward_terms, backward_factors, backward_values};                      \
  static bool op##_forward_check(const op##_forward_args *args, fo_error *error) {                                \
    return fo_norm_check_eps(args->eps, error);                                                                   \
  }                                                                                                               \
  static bool op##_backward_check(const op##_backward_args *args, fo_error *error) {                              \
    fo_norm_backward norm = op##_backward_problem(args);                                                          \
    return fo_norm_check_backward(&norm, error);                                                                  \
  }                                                                                                               \
  static void op##_forward_cpu(const op##_forward_args *args) {                                                   \
    fo_norm_forward norm = op##_forward_problem(args);                                                            \
    fo_norm_forward_cpu(&op##_math, &norm);                                                                       \
  }                                                                                                               \
  static void op##_backward_cpu(const op##_backward_args *args) {                                                 \
    fo_norm_backward norm = op##_backward_problem(args);                                                          \
    fo_norm_backward_cpu(&op##_math, &norm);                                                                      \
  }                                                                                                               \
  FO_REGISTER(op, op##_forward, FORWARD_TABLE)                                                                    \
  FO_REGISTER(op, op##_backward, BACKWARD_TABLE)
