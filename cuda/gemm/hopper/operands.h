// Which tensors the Hopper GEMM can take, and the views and tensor maps through which it takes them. Host code.
#pragma once

#include "gemm/hopper/epilogue_params.h"

// Each returns false where the kernel cannot take the tensor. An absent one passes, and leaves its result zeroed.
bool view_rows(const fo_tensor &matrix, matrix_rows *rows);
bool view_bias(const fo_tensor &bias, gemm_problem *problem);
bool view_dweight(const fo_tensor &dweight, gemm_problem *problem, weight_gradient_epilogue *epilogue);
bool view_indices(const fo_tensor &vector, const int32_t **indices);

// A matrix of FP8 codes, or a stack of them if `last` is 2, as 16-bit pairs. It is left unusable where that fails.
fo_tensor as_pairs(const fo_tensor &codes, int last);

// These fill in `problem`'s operands and sizes.
bool set_left(const fo_tensor &matrix, const fo_tensor &gather, const fo_tensor &offsets, gemm_problem *problem);
bool set_weights(const fo_tensor &given, const fo_tensor *up, gemm_problem *problem);
// This one comes after those two. With `problem->paired`, low_weight has gate's outputs and then up's.
bool set_update(const fo_tensor &low, const fo_tensor &low_weight, gemm_problem *problem);
bool set_right_rows(const fo_tensor &matrix, gemm_problem *problem);
