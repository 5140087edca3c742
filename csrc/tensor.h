// A checked view of an array, as kernels see it.
#pragma once

#include "dtype.h"

enum { FO_MAX_DIMS = 4, FO_MAX_FOLDS = 7, FO_MAX_LISTED_GROUPS = 256 };

// Each group adds a row of tiles to a GPU's grid, whose blocks are counted in 31 bits.
enum { FO_MAX_GROUPS = 1 << 20 };

// An argument declared "... columns" arrives as a matrix, [rows, columns], with its leading dimensions merged.
// Those that strides keep from merging are the `folds`, innermost first; strides[0] is the outermost's.
typedef struct {
  void *data;      // borrowed; may be NULL when there are no elements
  fo_dtype dtype;  // FO_ABSENT, and everything zero, for an optional argument that was None
  int folds;       // a tensor with folds has fewer than 2^32 rows
  int64_t shape[FO_MAX_DIMS];
  int64_t strides[FO_MAX_DIMS];  // in elements; may be zero or negative; zero where the size is 1
  uint32_t fold_sizes[FO_MAX_FOLDS];
  int64_t fold_strides[FO_MAX_FOLDS];
  // For a list of arrays that stands for one: where each entry of the first dimension starts, in elements from `data`.
  // It then replaces strides[0]. It is host memory that lasts for the call, and NULL for an ordinary array.
  const int64_t *listed;
} fo_tensor;

FO_INLINE bool fo_given(const fo_tensor *tensor) {
  return tensor->dtype != FO_ABSENT;
}

FO_INLINE int64_t fo_min(int64_t a, int64_t b) {
  return a < b ? a : b;
}

FO_INLINE int64_t fo_max(int64_t a, int64_t b) {
  return a > b ? a : b;
}

FO_INLINE int64_t fo_ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Offsets count elements from `data`.
FO_INLINE int64_t fo_row_offset(const fo_tensor *matrix, int64_t row) {
  int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int fold = 0; fold < matrix->folds; fold++) {
    uint32_t outer = (uint32_t)row / matrix->fold_sizes[fold];
    offset += ((uint32_t)row - outer * matrix->fold_sizes[fold]) * matrix->fold_strides[fold];
    row = outer;
  }
  return offset + row * matrix->strides[0];
}

FO_INLINE int64_t fo_offset(const fo_tensor *matrix, int64_t row, int64_t column) {
  return fo_row_offset(matrix, row) + column * matrix->strides[1];
}

FO_INLINE float fo_load(const fo_tensor *tensor, int64_t offset) {
  if (tensor->dtype == FO_F32) return ((const float *)tensor->data)[offset];
  uint16_t bits = ((const uint16_t *)tensor->data)[offset];
  return tensor->dtype == FO_BF16 ? fo_from_bf16(bits) : fo_from_f16(bits);
}

FO_INLINE void fo_store(const fo_tensor *tensor, int64_t offset, float value) {
  if (tensor->dtype == FO_F32) {
    ((float *)tensor->data)[offset] = value;
  } else {
    ((uint16_t *)tensor->data)[offset] = tensor->dtype == FO_BF16 ? fo_to_bf16(value) : fo_to_f16(value);
  }
}

// `count` columns of a matrix, from `first` on.
FO_INLINE fo_tensor fo_columns(const fo_tensor *matrix, int64_t first, int64_t count) {
  fo_tensor part = *matrix;
  if (part.data) part.data = (char *)part.data + first * part.strides[1] * fo_item_size(part.dtype);
  part.shape[1] = count;
  return part;
}
