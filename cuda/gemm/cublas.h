#pragma once

#include "ops/dense_gemm.h"

// Returns false, having launched nothing, where cuBLASLt is not installed or does not take the arguments.
bool launch_with_cublas(const dense_gemm_args &args, const fo_gpu *gpu);
