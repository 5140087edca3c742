// The CPU kernels work on spans: short runs of a tensor, widened to fp32 on the stack. That keeps dtypes and strides
// out of the arithmetic loops, which can then be vectorised.
#pragma once

#include "tensor.h"

enum { FO_SPAN = 512 };

// Also compiles a function for wider vectors, chosen at load time. The results are the same: nothing is contracted.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FO_VECTORISED __attribute__((target_clones("default", "avx2")))
#else
#define FO_VECTORISED
#endif

static inline int fo_span_length(int64_t start, int64_t end) {
  return (int)fo_min(FO_SPAN, end - start);
}

// `count` elements, `stride` apart, from `offset` on.
void fo_read_span(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, float *values);
void fo_write_span(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, const float *values);

// These change their last argument in place.
void fo_round_span(fo_dtype dtype, int count, float *values);
void fo_scale_span(float factor, int count, float *values);
void fo_add_span(int count, const float *terms, float *restrict sums);

static inline void fo_fill_span(float value, int count, float *values) {
  for (int i = 0; i < count; i++) values[i] = value;
}

// Columns `start` to `start + count` of a matrix's row.
static inline void fo_read_row(const fo_tensor *matrix, int64_t row, int64_t start, int count, float *values) {
  fo_read_span(matrix, fo_offset(matrix, row, start), matrix->strides[1], count, values);
}

static inline void fo_write_row(const fo_tensor *matrix, int64_t row, int64_t start, int count, const float *values) {
  fo_write_span(matrix, fo_offset(matrix, row, start), matrix->strides[1], count, values);
}

static inline void fo_read_vector(const fo_tensor *vector, int64_t start, int count, float *values) {
  fo_read_span(vector, start * vector->strides[0], vector->strides[0], count, values);
}

// Runs `statement` with `name` a constant equal to the float dtype `value`, so that its loops hold no test of it.
#define FO_WITH_DTYPE(value, name, statement) \
  do {                                        \
    if ((value) == FO_BF16) {                 \
      const fo_dtype name = FO_BF16;          \
      statement;                              \
    } else if ((value) == FO_F16) {           \
      const fo_dtype name = FO_F16;           \
      statement;                              \
    } else {                                  \
      const fo_dtype name = FO_F32;           \
      statement;                              \
    }                                         \
  } while (0)
