// The GEMM that the CPU's matrix kernels share, and the groups of rows that it takes.
#pragma once

#include "ops/gemm.h"

// `count` rows of a matrix from `first` on, or the rows that those entries of `index` name.
typedef struct {
  fo_tensor matrix;
  const fo_tensor *index;  // may be NULL or absent
  int64_t first, count;
} fo_rows;

static inline fo_rows fo_all_rows(fo_tensor matrix) {
  return (fo_rows){matrix, NULL, 0, matrix.shape[0]};
}

static inline fo_rows fo_group_rows(const fo_tensor *matrix, const fo_tensor *index, const fo_tensor *offsets,
                                    int64_t group) {
  int64_t rows = fo_indexed_rows(matrix, index), first = fo_group_end(offsets, group - 1, rows);
  return (fo_rows){*matrix, index, first, fo_group_end(offsets, group, rows) - first};
}

// The matrix's row for the i-th of `rows`, or -1.
static inline int64_t fo_row_of(const fo_rows *rows, int64_t i) {
  return rows->index ? fo_indexed_row(&rows->matrix, rows->index, rows->first + i) : rows->first + i;
}

// c = a b^T + bias, or with `over_rows`, a^T b + bias. With `accumulate`, that is added to c.
typedef struct {
  fo_rows a, b, c;
  fo_tensor bias;
  bool over_rows, accumulate;
  const float *row_scales;  // multiplies each row of a b^T, before the bias; may be NULL
  // Where a and b are FP8 codes: a's format, b's being E4M3, and their inverse scales.
  int a_format;
  float inverse_scales[2];
} fo_gemm;

// These three return false where the kernel must give up, as blas.h describes.
bool fo_multiply(const fo_gemm *gemm);
bool fo_multiply_dense(const dense_gemm_args *args);
bool fo_multiply_groups(const grouped_gemm_args *args);

void fo_fill_rows(fo_rows rows, float value);

// Sums a span of columns over the rows, each times its entry of `scales`, which may be absent.
void fo_sum_rows(const fo_rows *dy, const fo_tensor *scales, int64_t start, int count, float *sums);

// The end of the last group, or -1 if the offsets are not valid.
int64_t fo_grouped_rows(const fo_tensor *offsets, int64_t groups, int64_t rows);
