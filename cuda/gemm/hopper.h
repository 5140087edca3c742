// The Hopper GEMM. Each returns false, having launched nothing, where the portable kernels must do the work.
#pragma once

#include "ops/fp8_product.h"
#include "ops/grouped_gate.h"

bool launch_on_hopper(const grouped_product_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_weight_gradient_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const fp8_product_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const fp8_weight_gradient_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_gate_forward_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_gate_backward_args &args, const fo_gpu *gpu);
