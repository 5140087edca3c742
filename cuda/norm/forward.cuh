// The fast forward kernel: a block for each row, or for a few narrow ones.
#pragma once

#include "norm/fast.cuh"

template <fo_dtype T, int PACKETS>
static __device__ __forceinline__ void load_row(const fo_tensor &matrix, uint32_t row, int columns, packet<T> *values) {
  int64_t offset = fo_row_offset(&matrix, row);
#pragma unroll
  for (int p = 0; p < PACKETS; p++) values[p] = {};
  FOR_EACH_PACKET(p, column, columns) values[p] = load_packet<T>(matrix.data, offset + column);
}

// Adds the residual, of dtype R, to x, and stores the sum.
template <fo_dtype T, fo_dtype R, int PACKETS>
static __device__ __forceinline__ void add_residual(const fo_norm_forward &norm, uint32_t row, int columns,
                                                    packet<T> *x) {
  packet<R> residual[PACKETS];
  load_row<R, PACKETS>(norm.residual, row, columns, residual);
  int64_t offset = fo_row_offset(&norm.sum, row);
  FOR_EACH_PACKET(p, column, columns) {
    float sum[PACKET];
    FOR_EACH_ELEMENT(i) sum[i] = element(x[p], i) + element(residual[p], i);
    x[p] = pack<T>(sum);
    store_packet(norm.sum.data, offset + column, x[p]);
  }
}

// values *= weight + offset, with the sum rounded to `dtype`.
static __device__ __forceinline__ void apply_weight(const fo_tensor &weight, float offset, fo_dtype dtype, int column,
                                                    float *values) {
  float scales[PACKET];
  load_reused(weight, column, scales);
  if (offset != 0.0f) {
    FOR_EACH_ELEMENT(i) scales[i] += offset;
    if (dtype != FO_F32) {
      FOR_EACH_ELEMENT(i) scales[i] = fo_round(dtype, scales[i]);
    }
  }
  FOR_EACH_ELEMENT(i) values[i] *= scales[i];
}

// The registers that a thread's packets take decide how many threads an SM should hold.
constexpr int resident_blocks(int row_registers) {
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
  constexpr int most = 3;  // These hold 1536 threads.
#else
  constexpr int most = 4;
#endif
  return row_registers <= 8 ? most : row_registers <= 16 ? 3 : row_registers <= 40 ? 2 : 1;
}

template <class Math, fo_dtype T, int PACKETS>
constexpr int forward_registers() {
  int rows = (Math::traits & FO_NORM_RESIDUAL) ? 2 : 1, for_bias = (Math::traits & FO_NORM_BIASED) ? PACKET : 0;
  return rows * PACKETS * packet<T>::words + for_bias;
}

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static __global__
__launch_bounds__(NORM_MAX_THREADS, resident_blocks(forward_registers<Math, T, PACKETS>())) void norm_forward(
    const __grid_constant__ fo_norm_forward norm) {
  __shared__ row_sum_buffers buffers;
  await_previous_kernel();
  int turn = 0;
  uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  int columns = row < norm.x.shape[0] ? (int)norm.x.shape[1] : 0;  // rows past the end still join the sums
  packet<T> x[PACKETS];
  load_row<T, PACKETS>(norm.x, row, columns, x);
  if (Math::traits & FO_NORM_RESIDUAL) {
    if (T != FO_F32 || norm.residual.dtype == FO_F32) {
      add_residual<T, T, PACKETS>(norm, row, columns, x);
    } else if (norm.residual.dtype == FO_BF16) {
      add_residual<T, FO_BF16, PACKETS>(norm, row, columns, x);
    } else {
      add_residual<T, FO_F16, PACKETS>(norm, row, columns, x);
    }
  }
  fo_norm_row constants = fo_norm_row_of(Math::traits, norm.x.shape[1], norm.eps, &norm.weight, &norm.bias);
  float mean = row_mean<Math, T, PACKETS>(x, columns, &buffers, &turn);

  float sums[Math::forward_sums] = {}, factors[FO_NORM_MAX_FACTORS];
  FOR_EACH_PACKET(p, column, columns) {
    FOR_EACH_ELEMENT(i) Math::forward_terms(element(x[p], i) - mean, sums);
  }
  sum_over_row<Math::forward_sums>(sums, &buffers, &turn);
  Math::forward_factors(sums, constants, factors);
  keep_row_packed<T, PACKETS>(x);

  int64_t offset = fo_row_offset(&norm.y, row);
  FOR_EACH_PACKET(p, column, columns) {
    float y[PACKET];
    FOR_EACH_ELEMENT(i) y[i] = Math::forward_value(factors, element(x[p], i) - mean);
    if (norm.round_before_weight) {
      FOR_EACH_ELEMENT(i) y[i] = fo_round(T, y[i]);
    }
    if (fo_norm_per_column(Math::traits, &norm.weight)) {
      apply_weight(norm.weight, norm.offset, norm.round_before_weight ? norm.weight.dtype : FO_F32, column, y);
    }
    if ((Math::traits & FO_NORM_BIASED) && fo_given(&norm.bias)) {
      float bias[PACKET];
      load_reused(norm.bias, column, bias);
      FOR_EACH_ELEMENT(i) y[i] += bias[i];
    }
    store_packet(norm.y.data, offset + column, pack<Y>(y));
  }
}
