// The Hopper GEMM. Each returns false, having launched nothing, where the portable kernels must do the work.
#pragma once

#include "loss/exponentials.cuh"
#include "ops/fp8_gemm.h"
#include "ops/grouped_gate.h"

bool launch_on_hopper(const grouped_gemm_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_weight_gradient_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const fp8_gemm_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const fp8_weight_gradient_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_gate_forward_args &args, const fo_gpu *gpu);
bool launch_on_hopper(const grouped_gate_backward_args &args, const fo_gpu *gpu);

// The fused loss's GEMMs. The first two fill `factors`, and the third `parts`.
bool logits_on_hopper(const fo_head_chunk &chunk, const fo_tensor &bias, const int32_t *count, const fo_gpu *gpu);
bool exponentials_on_hopper(const fo_head_chunk &chunk, const fo_tensor &bias, const row_exponentials &rows,
                            bool stored, const fo_gpu *gpu);
bool dhidden_parts_on_hopper(const fo_head_chunk &chunk, const fo_gpu *gpu);
bool dweight_on_hopper(const fo_head_chunk &chunk, const fo_gpu *gpu);
