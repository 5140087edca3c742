#pragma once

#include "common/packet.cuh"
#include "ops/gated_activation.h"

// Runs `compute(moderate)` with a constant, so that the usual case has no branch between its eight elements.
template <fo_dtype T, fo_activation ACTIVATION, class Compute>
static __device__ __forceinline__ void by_range(const packet<T> &gate, Compute compute) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < PACKET; i++) largest = fmaxf(largest, fabsf(element(gate, i)));
  if (ACTIVATION == FO_SILU && largest < MODERATE_GATE) {
    compute(true);
  } else {
    compute(false);
  }
}
