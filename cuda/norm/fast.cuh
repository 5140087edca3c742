// Norms that read each row once and keep it in registers, PACKETS packets a thread. Narrow rows share a block.
// T is the dtype of x, and Y that of y and dy.
#pragma once

#include "common/launch.cuh"
#include "common/row_sum.cuh"
#include "ops/norm.h"

enum { NORM_MAX_THREADS = 512 };

// Runs the statement for each of this thread's packets that lies inside a row of `columns`.
#define FOR_EACH_PACKET(p, column, columns)                                                                     \
  _Pragma("unroll") for (int p = 0; p < PACKETS; p++) if (int column = (p * blockDim.x + threadIdx.x) * PACKET; \
                                                          column < (columns))

#define FOR_EACH_ELEMENT(i) _Pragma("unroll") for (int i = 0; i < PACKET; i++)

template <fo_dtype T, int PACKETS>
static __device__ __forceinline__ void keep_row_packed(packet<T> *values) {
#pragma unroll
  for (int p = 0; p < PACKETS; p++) keep_packed(values[p]);
}

// Zero for the norms that do not centre, whose subtraction of it the compiler drops.
template <class Math, fo_dtype T, int PACKETS>
static __device__ __forceinline__ float row_mean(packet<T> *x, int columns, row_sum_buffers *buffers, int *turn) {
  if (!(Math::traits & FO_NORM_CENTERED)) return 0.0f;
  float sum = 0.0f;
  FOR_EACH_PACKET(p, column, columns) {
    FOR_EACH_ELEMENT(i) sum += element(x[p], i);
  }
  sum_over_row<1>(&sum, buffers, turn);
  keep_row_packed<T, PACKETS>(x);
  return sum / (float)columns;
}
