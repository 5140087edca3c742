// A run is up to eight neighbouring columns of a row. It moves as one packet where the matrix is aligned for that, and
// otherwise an element at a time.
#pragma once

#include "common/packet.cuh"

typedef struct {
  int64_t row, column;
  int count;  // with packets, eight or none
  bool in_packets;
} column_run;

// Zeros past the run's end.
template <fo_dtype T>
static __device__ __forceinline__ void load_run(const fo_tensor &matrix, column_run run, float *values) {
  int64_t offset = run.row * matrix.strides[0] + run.column * matrix.strides[1];
  if (run.in_packets && run.count > 0) return unpack(load_packet<T>(matrix.data, offset), values);
  fo_tensor typed = {matrix.data, T};
#pragma unroll
  for (int i = 0; i < PACKET; i++) values[i] = i < run.count ? fo_load(&typed, offset + i * matrix.strides[1]) : 0.0f;
}

template <fo_dtype T>
static __device__ __forceinline__ void store_run(const fo_tensor &matrix, column_run run, const float *values) {
  int64_t offset = run.row * matrix.strides[0] + run.column * matrix.strides[1];
  if (run.in_packets && run.count > 0) return store_packet(matrix.data, offset, pack<T>(values));
  fo_tensor typed = {matrix.data, T};
#pragma unroll
  for (int i = 0; i < PACKET; i++) {
    if (i < run.count) fo_store(&typed, offset + i * matrix.strides[1], values[i]);
  }
}
