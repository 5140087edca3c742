// Norms that read each row once and keep it in registers, PACKETS packets a thread. Narrow rows share a block.
// T is the dtype of x, and Y that of y and dy.
#pragma once

#include "common/row_sum.cuh"
#include "norm.h"

enum { NORM_MAX_THREADS = 512 };

// Runs the statement for each of this thread's packets that lies inside a row of `columns`.
#define FOR_EACH_PACKET(p, column, columns)                                                                     \
  _Pragma("unroll") for (int p = 0; p < PACKETS; p++) if (int column = (p * blockDim.x + threadIdx.x) * PACKET; \
                                                          column < (columns))

#define FOR_EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < PACKET; i++)

template <fo_dtype T, int PACKETS>
static __device__ __forceinline__ void load_row(const fo_tensor &matrix, uint32_t row, int columns, packet<T> *values) {
  int64_t offset = fo_row_offset(&matrix, row);
#pragma unroll
  for (int p = 0; p < PACKETS; p++) values[p] = {};
  FOR_EACH_PACKET(p, column, columns) values[p] = load_packet<T>(matrix.data, offset + column);
}

template <fo_dtype T, int PACKETS>
static __device__ __forceinline__ void keep_row_packed(packet<T> *values) {
#pragma unroll
  for (int p = 0; p < PACKETS; p++) keep_packed(values[p]);
}

// Zero for the norms that do not centre, whose subtraction of it the compiler drops.
template <class Math, fo_dtype T, int PACKETS>
static __device__ __forceinline__ float row_mean(packet<T> *x, int64_t columns,
                                                 row_sum_buffers<FO_NORM_MAX_SUMS> *buffers, int *turn) {
  if (!(Math::traits & FO_NORM_CENTERED)) return 0.0f;
  float sum = 0.0f;
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    FOR_EACH_ELEMENT(i) sum += element(x[p], i);
  }
  sum_over_row<1>(&sum, buffers, turn);
  keep_row_packed<T, PACKETS>(x);
  return sum / (float)(int)columns;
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
  return row_registers <= 16 ? 3 : row_registers <= 40 ? 2 : 1;
}

template <class Math, fo_dtype T, int PACKETS>
constexpr int forward_registers = PACKETS *packet<T>::words *(Math::traits &FO_NORM_RESIDUAL ? 2 : 1) +
                                  (Math::traits & FO_NORM_BIASED ? PACKET : 0);

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static __global__
__launch_bounds__(NORM_MAX_THREADS, resident_blocks(forward_registers<Math, T, PACKETS>)) void norm_forward(
    const __grid_constant__ fo_norm_forward norm) {
  __shared__ row_sum_buffers<FO_NORM_MAX_SUMS> buffers;
  int turn = 0;
  uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  int columns = row < norm.x.shape[0] ? (int)norm.x.shape[1] : 0;  // rows past the end still join the sums
  packet<T> x[PACKETS];
  load_row<T, PACKETS>(norm.x, row, columns, x);
  if (Math::traits & FO_NORM_RESIDUAL) {
    packet<T> residual[PACKETS];
    load_row<T, PACKETS>(norm.residual, row, columns, residual);
    int64_t offset = fo_row_offset(&norm.sum, row);
    FOR_EACH_PACKET(p, column, columns) {
      float sum[PACKET];
      FOR_EACH_ELEMENT(i) sum[i] = element(x[p], i) + element(residual[p], i);
      x[p] = pack<T>(sum);
      store_packet(norm.sum.data, offset + column, x[p]);
    }
  }
  fo_norm_row constants = fo_norm_row_of(Math::traits, norm.x.shape[1], norm.eps, &norm.weight, &norm.bias);
  float mean = row_mean<Math, T, PACKETS>(x, norm.x.shape[1], &buffers, &turn);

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

// A grid of one block has the whole gradient, which saves small inputs the second launch.
static __device__ __forceinline__ void store_partial(const fo_norm_backward &norm, int64_t slot, float value) {
  if (gridDim.x == 1) {
    fo_norm_store_gradient(&norm, slot, value);
  } else {
    fo_norm_partials(&norm, blockIdx.x)[slot] = value;
  }
}

// Adds up the block's rows' sums for one packet a thread: `count` columns in all, going to `first_slot` on.
static __device__ __noinline__ void store_column_sums(const fo_norm_backward &norm, const float *staged, int count,
                                                      int64_t first_slot) {
  __syncthreads();
  for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < count; column += blockDim.x * blockDim.y) {
    float total = 0.0f;
    for (int row = 0; row < blockDim.y; row++) total += staged[row * blockDim.x * PACKET + column];
    store_partial(norm, first_slot + column, total);
  }
  __syncthreads();
}

template <int PACKETS>
static __device__ __forceinline__ void store_column_gradient(const fo_norm_backward &norm, float (*sums)[PACKET],
                                                             int64_t first_slot, float *staged) {
#pragma unroll
  for (int p = 0; p < PACKETS; p++) {
    int first = p * blockDim.x * PACKET;
    FOR_EACH_ELEMENT(i) staged[(threadIdx.y * blockDim.x + threadIdx.x) * PACKET + i] = sums[p][i];
    store_column_sums(norm, staged, min((int)norm.x.shape[1] - first, (int)blockDim.x * PACKET), first_slot + first);
  }
}

static __device__ __forceinline__ void store_scalar_gradients(const fo_norm_backward &norm, const float *dscalars,
                                                              float *staged) {
#pragma unroll
  for (int i = 0; i < FO_NORM_SCALAR_COUNT; i++) {
    if (threadIdx.x == 0) staged[threadIdx.y * FO_NORM_SCALAR_COUNT + i] = dscalars[i];
  }
  __syncthreads();
  int scalar = threadIdx.y * blockDim.x + threadIdx.x;
  if (scalar >= FO_NORM_SCALAR_COUNT || fo_norm_scalar_slot(&norm, scalar) < 0) return;
  float total = 0.0f;
  for (int row = 0; row < blockDim.y; row++) total += staged[row * FO_NORM_SCALAR_COUNT + scalar];
  store_partial(norm, fo_norm_scalar_slot(&norm, scalar), total);
}

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
constexpr int backward_registers = PACKETS *(packet<T>::words *(Math::traits &FO_NORM_RESIDUAL ? 2 : 1) +
                                             packet<Y>::words +
                                             (Math::traits & FO_NORM_SCALARS  ? 1
                                              : Math::traits & FO_NORM_BIASED ? 2 * PACKET
                                                                              : PACKET)) +
                                   1;

// Each block loops over rows, and keeps its share of the parameters' gradients in registers.
template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static __global__
__launch_bounds__(NORM_MAX_THREADS, resident_blocks(backward_registers<Math, T, Y, PACKETS>)) void norm_backward(
    const __grid_constant__ fo_norm_backward norm, int prefetch) {
  constexpr bool has_scalars = Math::traits & FO_NORM_SCALARS, has_bias = Math::traits & FO_NORM_BIASED;
  __shared__ row_sum_buffers<FO_NORM_MAX_SUMS> buffers;
  __shared__ float staged[NORM_MAX_THREADS * (has_scalars ? FO_NORM_SCALAR_COUNT : PACKET)];
  int turn = 0;
  float dweight[PACKETS][PACKET] = {}, dbias[PACKETS][PACKET] = {}, dscalars[FO_NORM_SCALAR_COUNT] = {};
  fo_norm_row constants = fo_norm_row_of(Math::traits, norm.x.shape[1], norm.eps, &norm.weight, NULL);
  uint32_t rows = (uint32_t)norm.x.shape[0], step = gridDim.x * blockDim.y;
  auto weighted = [&](const packet<Y> &dy, int column, float *g) {
    unpack(dy, g);
    if (fo_norm_per_column(Math::traits, &norm.weight)) apply_weight(norm.weight, norm.offset, FO_F32, column, g);
  };

  for (uint32_t first_row = blockIdx.x * blockDim.y; first_row < rows; first_row += step) {
    uint32_t row = first_row + threadIdx.y;
    int columns = row < rows ? (int)norm.x.shape[1] : 0;
    packet<T> x[PACKETS], dsum[PACKETS];
    packet<Y> dy[PACKETS];
    load_row<T, PACKETS>(norm.x, row, columns, x);
    load_row<Y, PACKETS>(norm.dy, row, columns, dy);
    if (Math::traits & FO_NORM_RESIDUAL) load_row<T, PACKETS>(norm.dsum, row, fo_given(&norm.dsum) ? columns : 0, dsum);
    if (prefetch && row + step < rows) {
      int64_t x_at = fo_row_offset(&norm.x, row + step), dy_at = fo_row_offset(&norm.dy, row + step);
      FOR_EACH_PACKET(p, column, columns) {
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"((const char *)norm.x.data + (x_at + column) * packet<T>::item_size));
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"((const char *)norm.dy.data + (dy_at + column) * packet<Y>::item_size));
      }
    }
    float mean = row_mean<Math, T, PACKETS>(x, norm.x.shape[1], &buffers, &turn);

    float sums[Math::backward_sums] = {}, factors[FO_NORM_MAX_FACTORS], g[PACKET];
    FOR_EACH_PACKET(p, column, columns) {
      weighted(dy[p], column, g);
      FOR_EACH_ELEMENT(i) Math::backward_terms(element(x[p], i) - mean, g[i], sums);
    }
    sum_over_row<Math::backward_sums>(sums, &buffers, &turn);
    if (row >= rows) continue;
    Math::backward_factors(sums, constants, factors, dscalars);
    keep_row_packed<T, PACKETS>(x);
    keep_row_packed<Y, PACKETS>(dy);

    int64_t offset = fo_row_offset(&norm.dx, row);
    FOR_EACH_PACKET(p, column, columns) {
      weighted(dy[p], column, g);
      FOR_EACH_ELEMENT(i) {
        float centered = element(x[p], i) - mean;
        if (!has_scalars) dweight[p][i] += element(dy[p], i) * Math::forward_value(factors, centered);
        if (has_bias) dbias[p][i] += element(dy[p], i);
        g[i] = Math::backward_value(factors, centered, g[i]);
        if (Math::traits & FO_NORM_RESIDUAL) g[i] += element(dsum[p], i);
      }
      if (fo_given(&norm.dx)) store_packet(norm.dx.data, offset + column, pack<T>(g));
    }
  }

  if (has_scalars) store_scalar_gradients(norm, dscalars, staged);
  if (!has_scalars && fo_given(&norm.dweight)) store_column_gradient<PACKETS>(norm, dweight, 0, staged);
  if (has_bias && fo_given(&norm.dbias))
    store_column_gradient<PACKETS>(norm, dbias, fo_norm_bias_slot(&norm, 0), staged);
}
