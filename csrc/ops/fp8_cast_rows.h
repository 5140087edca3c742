// The groups of rows that a cast reads: the parts of one matrix that offsets divide, or a weight's matrices.
#pragma once

#include "ops/gemm.h"

typedef struct {
  fo_tensor values;  // [groups, rows, columns]; for one matrix, the first stride is 0
  fo_tensor offsets, gather;
  int64_t groups, rows;
  bool is_weight;  // every group has all the rows
} fo_cast_rows;

static inline fo_cast_rows fo_rows_to_cast(const fo_tensor *x, const fo_tensor *offsets, const fo_tensor *gather) {
  int64_t groups = fo_given(offsets) ? offsets->shape[0] : 1;
  fo_cast_rows from = {fo_as_one_group(x), *offsets, *gather, groups, fo_indexed_rows(x, gather), false};
  return from;
}

static inline fo_cast_rows fo_weight_to_cast(const fo_tensor *weight) {
  fo_cast_rows from = {.values = *weight, .groups = weight->shape[0], .rows = weight->shape[1], .is_weight = true};
  return from;
}

FO_INLINE int64_t fo_cast_begin(const fo_cast_rows *from, int64_t group) {
  return from->is_weight ? 0 : fo_group_end(&from->offsets, group - 1, from->rows);
}

// The row of `values` that `row` stands for, or -1 for zeros.
FO_INLINE int64_t fo_cast_row(const fo_cast_rows *from, int64_t row) {
  if (!fo_given(&from->gather)) return row;
  int64_t found = fo_load_index(&from->gather, row);
  return found >= 0 && found < from->values.shape[1] ? found : -1;
}

// In elements, for an output of three dimensions.
FO_INLINE int64_t fo_offset_in_group(const fo_tensor *tensor, int64_t group, int64_t row, int64_t column) {
  return group * tensor->strides[0] + row * tensor->strides[1] + column * tensor->strides[2];
}
