// Functions that take the GPU one instruction.
#pragma once

#include "common/warp.cuh"

// Within two units in the last place. Subnormal results become zero.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-11 of the result, which is fp16's rounding.
DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
