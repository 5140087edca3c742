// The portable GEMM: any sizes, strides and alignment, on sm_80 and later.
#pragma once

#include "ops/dense_gemm.h"
#include "ops/fp8_gemm.h"

void launch_portable(const grouped_gemm_args &args, const fo_gpu *gpu);
void launch_portable(const grouped_weight_gradient_args &args, const fo_gpu *gpu);
void launch_portable(const dense_gemm_args &args, const fo_gpu *gpu);
void launch_portable(const fp8_gemm_args &args, const fo_gpu *gpu);
void launch_portable(const fp8_weight_gradient_args &args, const fo_gpu *gpu);
