// The fast backward kernel. Each block loops over rows, and keeps its share of the parameters' gradients in registers.
#pragma once

#include "common/async_copy.cuh"
#include "norm/fast.cuh"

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
    double total = 0;  // an fp32 sum of a hundred similar values has a biased rounding error
    for (int row = 0; row < blockDim.y; row++) total += staged[row * blockDim.x * PACKET + column];
    store_partial(norm, first_slot + column, (float)total);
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
  double total = 0;
  for (int row = 0; row < blockDim.y; row++) total += staged[row * FO_NORM_SCALAR_COUNT + scalar];
  store_partial(norm, fo_norm_scalar_slot(&norm, scalar), (float)total);
}

// A thread's packets of its next row, on their way into shared memory while it works on this one. Nobody else touches
// them, so they need no barrier.
template <fo_dtype T, int PACKETS>
struct next_row {
  static constexpr int pieces = packet<T>::words / 4, warp_bytes = PACKETS * WARP * sizeof(packet<T>);
  uint32_t first;  // a shared address; the other pieces follow a warp's width apart

  __device__ uint32_t piece(int p, int i) const {
    return first + (p * pieces + i) * WARP * 16;
  }

  __device__ void request(const fo_tensor &matrix, uint32_t row, int columns) const {
    const packet<T> *from =
        (const packet<T> *)((const char *)matrix.data + fo_row_offset(&matrix, row) * packet<T>::item_size);
    from += threadIdx.x;
    FOR_EACH_PACKET(p, column, columns) {
#pragma unroll
      for (int i = 0; i < pieces; i++) copy_async(piece(p, i), from[p * blockDim.x].word + 4 * i);
    }
  }

  // Packets that were not requested hold stale data.
  __device__ void take(packet<T> *values) const {
#pragma unroll
    for (int i = 0; i < PACKETS * pieces; i++) load_shared(piece(0, i), values[i / pieces].word + 4 * (i % pieces));
  }
};

// The row sums' buffers; the next rows of x, dy and dsum, which the final sums reuse; and weight + offset in fp32.
template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static inline size_t backward_shared_bytes(dim3 block) {
  size_t thread_bytes = sizeof(packet<T>) * (Math::traits & FO_NORM_RESIDUAL ? 2 : 1) + sizeof(packet<Y>);
  size_t scale_bytes = Math::traits & FO_NORM_SCALARS ? 0 : sizeof(packet<FO_F32>);
  return sizeof(row_sum_buffers) + PACKETS * block.x * (block.y * thread_bytes + scale_bytes);
}

template <class Math, fo_dtype T, fo_dtype Y, int PACKETS>
static __global__ __launch_bounds__(NORM_MAX_THREADS,
                                    1) void norm_backward(const __grid_constant__ fo_norm_backward norm) {
  constexpr bool has_scalars = Math::traits & FO_NORM_SCALARS, has_bias = Math::traits & FO_NORM_BIASED;
  constexpr bool has_dsum = Math::traits & FO_NORM_RESIDUAL;
  await_previous_kernel();
  extern __shared__ uint4 all_shared[];
  row_sum_buffers &buffers = *(row_sum_buffers *)all_shared;
  uint4 *shared = all_shared + sizeof buffers / sizeof(uint4);
  int turn = 0, thread = threadIdx.y * blockDim.x + threadIdx.x;
  constexpr int x_bytes = next_row<T, PACKETS>::warp_bytes, dy_bytes = next_row<Y, PACKETS>::warp_bytes;
  constexpr int warp_bytes = x_bytes + dy_bytes + (has_dsum ? x_bytes : 0);
  next_row<T, PACKETS> next_x = {shared_address(shared) + thread / WARP * warp_bytes + thread % WARP * 16};
  asm volatile("" : "+r"(next_x.first));  // or the compiler works it out again at every use
  next_row<Y, PACKETS> next_dy = {next_x.first + x_bytes};
  next_row<T, PACKETS> next_dsum = {next_dy.first + dy_bytes};
  float4 *scales = (float4 *)shared + blockDim.x * blockDim.y / WARP * (warp_bytes / 16) + threadIdx.x;
  uint32_t rows = (uint32_t)norm.x.shape[0], step = gridDim.x * blockDim.y;
  auto request = [&](uint32_t row) {
    if (row >= rows) return;
    next_x.request(norm.x, row, (int)norm.x.shape[1]);
    next_dy.request(norm.dy, row, (int)norm.x.shape[1]);
    if (has_dsum && fo_given(&norm.dsum)) next_dsum.request(norm.dsum, row, (int)norm.x.shape[1]);
  };
  request(blockIdx.x * blockDim.y + threadIdx.y);

  if (!has_scalars) {
    FOR_EACH_PACKET(p, column, threadIdx.y == 0 ? (int)norm.x.shape[1] : 0) {
      float w[PACKET] = {1, 1, 1, 1, 1, 1, 1, 1};
      if (fo_given(&norm.weight)) {
        load_reused(norm.weight, column, w);
        FOR_EACH_ELEMENT(i) w[i] += norm.offset;
      }
      scales[2 * p * blockDim.x] = {w[0], w[1], w[2], w[3]};
      scales[(2 * p + 1) * blockDim.x] = {w[4], w[5], w[6], w[7]};
    }
    __syncthreads();
  }
  auto weighted = [&](const packet<Y> &dy, int p, float *g) {
    unpack(dy, g);
    if (has_scalars) return;
    float4 low = scales[2 * p * blockDim.x], high = scales[(2 * p + 1) * blockDim.x];
    float w[PACKET] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    FOR_EACH_ELEMENT(i) g[i] *= w[i];
  };

  float dweight[PACKETS][PACKET] = {}, dbias[PACKETS][PACKET] = {}, dscalars[FO_NORM_SCALAR_COUNT] = {};
  fo_norm_row constants = fo_norm_row_of(Math::traits, norm.x.shape[1], norm.eps, &norm.weight, NULL);
  for (uint32_t first_row = blockIdx.x * blockDim.y; first_row < rows; first_row += step) {
    uint32_t row = first_row + threadIdx.y;
    int columns = row < rows ? (int)norm.x.shape[1] : 0;
    packet<T> x[PACKETS], dsum[PACKETS];
    packet<Y> dy[PACKETS];
    wait_for_copies();
    next_x.take(x);
    next_dy.take(dy);
    if (has_dsum) next_dsum.take(dsum);
    request(row + step);
    float mean = row_mean<Math, T, PACKETS>(x, columns, &buffers, &turn);

    float sums[Math::backward_sums] = {}, factors[FO_NORM_MAX_FACTORS], g[PACKET];
    FOR_EACH_PACKET(p, column, columns) {
      weighted(dy[p], p, g);
      FOR_EACH_ELEMENT(i) Math::backward_terms(element(x[p], i) - mean, g[i], sums);
    }
    sum_over_row<Math::backward_sums>(sums, &buffers, &turn);
    if (row >= rows) continue;
    Math::backward_factors(sums, constants, factors, dscalars);
    keep_row_packed<T, PACKETS>(x);
    keep_row_packed<Y, PACKETS>(dy);

    int64_t offset = fo_row_offset(&norm.dx, row), copy_offset = fo_row_offset(&norm.dx_copy, row);
    FOR_EACH_PACKET(p, column, columns) {
      weighted(dy[p], p, g);
      FOR_EACH_ELEMENT(i) {
        float centered = element(x[p], i) - mean;
        if (!has_scalars) dweight[p][i] += element(dy[p], i) * Math::forward_value(factors, centered);
        if (has_bias) dbias[p][i] += element(dy[p], i);
        g[i] = Math::backward_value(factors, centered, g[i]);
        if (has_dsum && fo_given(&norm.dsum)) g[i] += element(dsum[p], i);
      }
      if (fo_given(&norm.dx)) store_packet(norm.dx.data, offset + column, pack<T>(g));
      if (has_dsum && T == FO_F32 && fo_given(&norm.dx_copy)) {
        if (norm.dx_copy.dtype == FO_BF16) {
          store_packet(norm.dx_copy.data, copy_offset + column, pack<FO_BF16>(g));
        } else {
          store_packet(norm.dx_copy.data, copy_offset + column, pack<FO_F16>(g));
        }
      }
    }
  }

  __syncthreads();
  float *staged = (float *)shared;
  if (has_scalars) store_scalar_gradients(norm, dscalars, staged);
  if (!has_scalars && fo_given(&norm.dweight)) store_column_gradient<PACKETS>(norm, dweight, 0, staged);
  if (has_bias && fo_given(&norm.dbias))
    store_column_gradient<PACKETS>(norm, dbias, fo_norm_bias_slot(&norm, 0), staged);
}
