// Norms for any width, strides and mix of dtypes: a block takes a row at a time, and reads it again for each pass.
#pragma once

#include "common/row_sum.cuh"
#include "ops/norm.h"

enum { PORTABLE_MAX_THREADS = 1024 };

// A thread always takes the same columns, so it needs no barrier to read back what it wrote.
#define FOR_EACH_COLUMN(column, columns) for (int64_t column = threadIdx.x; column < (columns); column += blockDim.x)

typedef struct {
  const fo_tensor *matrix;
  int64_t offset;
} row_view;

static __device__ __forceinline__ row_view view_row(const fo_tensor &matrix, int64_t row) {
  return {&matrix, fo_row_offset(&matrix, row)};
}

static __device__ __forceinline__ float get(row_view row, int64_t column) {
  return fo_load(row.matrix, row.offset + column * row.matrix->strides[1]);
}

static __device__ __forceinline__ void put(row_view row, int64_t column, float value) {
  fo_store(row.matrix, row.offset + column * row.matrix->strides[1], value);
}

template <class Math>
static __device__ __forceinline__ float column_scale(const fo_tensor &weight, float offset, int64_t column) {
  return fo_norm_per_column(Math::traits, &weight) ? fo_load(&weight, column * weight.strides[0]) + offset : 1.0f;
}

template <class Math>
static __device__ __forceinline__ float mean_of(row_view x, row_sum_buffers *buffers, int *turn) {
  if (!(Math::traits & FO_NORM_CENTERED)) return 0.0f;
  float sum = 0.0f;
  FOR_EACH_COLUMN(column, x.matrix->shape[1]) sum += get(x, column);
  sum_over_row<1>(&sum, buffers, turn);
  return sum / (float)x.matrix->shape[1];
}

template <class Math>
static __global__ __launch_bounds__(PORTABLE_MAX_THREADS) void norm_forward_portable(
    const __grid_constant__ fo_norm_forward norm) {
  __shared__ row_sum_buffers buffers;
  int turn = 0;
  int64_t columns = norm.x.shape[1];
  fo_norm_row constants = fo_norm_row_of(Math::traits, columns, norm.eps, &norm.weight, &norm.bias);
  for (int64_t row = blockIdx.x; row < norm.x.shape[0]; row += gridDim.x) {
    row_view x = view_row(norm.x, row), y = view_row(norm.y, row);
    if (Math::traits & FO_NORM_RESIDUAL) {
      row_view residual = view_row(norm.residual, row), sum = view_row(norm.sum, row);
      FOR_EACH_COLUMN(column, columns) put(sum, column, get(x, column) + get(residual, column));
      x = sum;
    }
    float mean = mean_of<Math>(x, &buffers, &turn), sums[Math::forward_sums] = {}, factors[FO_NORM_MAX_FACTORS];
    FOR_EACH_COLUMN(column, columns) Math::forward_terms(get(x, column) - mean, sums);
    sum_over_row<Math::forward_sums>(sums, &buffers, &turn);
    Math::forward_factors(sums, constants, factors);
    FOR_EACH_COLUMN(column, columns) {
      float normed = Math::forward_value(factors, get(x, column) - mean);
      float scale = column_scale<Math>(norm.weight, norm.offset, column);
      float value = norm.round_before_weight ? fo_round(x.matrix->dtype, normed) * fo_round(norm.weight.dtype, scale)
                                             : normed * scale;
      if (fo_norm_per_column(Math::traits, &norm.bias)) value += fo_load(&norm.bias, column * norm.bias.strides[0]);
      put(y, column, value);
    }
  }
}

// The parameters' gradients build up in the block's row of `partials`, since a row may be of any width.
template <class Math>
static __global__ __launch_bounds__(PORTABLE_MAX_THREADS) void norm_backward_portable(
    const __grid_constant__ fo_norm_backward norm) {
  __shared__ row_sum_buffers buffers;
  int turn = 0;
  int64_t columns = norm.x.shape[1];
  fo_norm_row constants = fo_norm_row_of(Math::traits, columns, norm.eps, &norm.weight, NULL);
  extern __shared__ float own_partials[];
  float *partials = fo_given(&norm.partials) ? fo_norm_partials(&norm, blockIdx.x) : own_partials;
  float dscalars[FO_NORM_SCALAR_COUNT] = {};
  for (int64_t row = blockIdx.x; row < norm.x.shape[0]; row += gridDim.x) {
    row_view x = view_row(norm.x, row), dy = view_row(norm.dy, row);
    row_view dsum = view_row(norm.dsum, row), dx = view_row(norm.dx, row), dx_copy = view_row(norm.dx_copy, row);
    float mean = mean_of<Math>(x, &buffers, &turn), sums[Math::backward_sums] = {}, factors[FO_NORM_MAX_FACTORS];
    FOR_EACH_COLUMN(column, columns) {
      Math::backward_terms(get(x, column) - mean,
                           get(dy, column) * column_scale<Math>(norm.weight, norm.offset, column), sums);
    }
    sum_over_row<Math::backward_sums>(sums, &buffers, &turn);
    Math::backward_factors(sums, constants, factors, dscalars);
    auto accumulate = [&](int64_t slot, float term) {
      partials[slot] = (row == blockIdx.x ? 0.0f : partials[slot]) + term;
    };
    FOR_EACH_COLUMN(column, columns) {
      float centered = get(x, column) - mean, incoming = get(dy, column);
      if (fo_norm_per_column(Math::traits, &norm.dweight))
        accumulate(column, incoming * Math::forward_value(factors, centered));
      if (fo_norm_per_column(Math::traits, &norm.dbias)) accumulate(fo_norm_bias_slot(&norm, column), incoming);
      bool copies = (Math::traits & FO_NORM_RESIDUAL) && fo_given(&norm.dx_copy);
      if (!fo_given(&norm.dx) && !copies) continue;
      float value =
          Math::backward_value(factors, centered, incoming * column_scale<Math>(norm.weight, norm.offset, column));
      if (fo_given(&norm.dsum)) value += get(dsum, column);
      if (fo_given(&norm.dx)) put(dx, column, value);
      if (copies) put(dx_copy, column, value);
    }
  }
#pragma unroll
  for (int i = 0; i < FO_NORM_SCALAR_COUNT; i++) {
    int64_t slot = fo_norm_scalar_slot(&norm, i);
    if ((Math::traits & FO_NORM_SCALARS) && threadIdx.x == 0 && slot >= 0) partials[slot] = dscalars[i];
  }
  if (fo_given(&norm.partials)) return;
  __syncthreads();
  FOR_EACH_COLUMN(slot, fo_norm_slots(&norm)) fo_norm_store_gradient(&norm, slot, partials[slot]);
}
