// What every cast does with its scales and its amax; see fp8_cast.h.
#pragma once

#include "fp8/tiles.cuh"
#include "ops/fp8_cast.h"

static __device__ __forceinline__ void write_inverse_scales(const fo_cast &cast, bool valid) {
#pragma unroll 1
  for (int64_t group = threadIdx.x; group < cast.inverse_scales.shape[0]; group += CAST_THREADS) {
    *fo_entry(&cast.inverse_scales, group) = valid ? fo_cast_inverse_scale(&cast, group) : NAN;
  }
}

// By one thread, once each warp has left its amax in shared memory.
static __device__ __forceinline__ void raise_amax(const fo_cast &cast, int64_t group, const uint32_t *amax_of_warp) {
  uint32_t amax = 0;
#pragma unroll
  for (int warp = 0; warp < CAST_THREADS / WARP; warp++) amax = fo_max_bits(amax, amax_of_warp[warp]);
  atomicMax((unsigned *)fo_entry(&cast.amax, group), amax);
}

static __global__ void clear_vector(const __grid_constant__ fo_tensor vector) {
  await_previous_kernel();
  for (int64_t i = threadIdx.x; i < vector.shape[0]; i += CAST_THREADS) *fo_entry(&vector, i) = 0.0f;
}

static inline bool is_capturing(const fo_gpu *gpu) {
  cudaStreamCaptureStatus capture;
  return cudaStreamIsCapturing(stream_of(gpu), &capture) != cudaSuccess || capture != cudaStreamCaptureStatusNone;
}

// Whether a delayed cast needs the launch that finds the amax of cold groups.
static inline bool may_be_cold(const fo_cast &cast, bool warm, const fo_gpu *gpu) {
  return fo_given(&cast.amax) && (!warm || is_capturing(gpu));
}
