#pragma once

#include "ops/dense_gemm.h"
#include "ops/fp8_gemm.h"

// What an operand of FP8 codes stands for.
typedef struct {
  const float *inverse_scale;
  int format;
} fp8_coding;

// Returns false, having launched nothing, where cuBLASLt is not installed or does not take the arguments.
// The codings are for operands that are bytes.
bool launch_with_cublas(const dense_gemm_args &args, const fo_gpu *gpu, fp8_coding x = {}, fp8_coding weight = {});
