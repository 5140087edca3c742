// How both back ends make the gated and dense kernels out of the plain grouped GEMM.
#pragma once

#include "ops/dense_gemm.h"
#include "ops/grouped_gate.h"

// In elements from `data`. On a GPU the tensor must not be listed.
FO_INLINE int64_t fo_group_start(const fo_tensor *tensor, int64_t group) {
  return tensor->listed ? tensor->listed[group] : group * tensor->strides[0];
}

// One group's part of a tensor whose first dimension is the groups.
FO_INLINE fo_tensor fo_group_part(const fo_tensor *tensor, int64_t group) {
  fo_tensor part = *tensor;
  if (part.data) part.data = (char *)part.data + fo_group_start(tensor, group) * fo_item_size(part.dtype);
  part.listed = NULL;
  for (int dim = 1; dim < FO_MAX_DIMS; dim++) {
    part.shape[dim - 1] = tensor->shape[dim];
    part.strides[dim - 1] = tensor->strides[dim];
  }
  return part;
}

// The reverse, for a single group.
static inline fo_tensor fo_as_one_group(const fo_tensor *part) {
  fo_tensor tensor = *part;
  for (int dim = 0; dim < FO_MAX_DIMS; dim++) {
    tensor.shape[dim] = dim == 0 ? 1 : part->shape[dim - 1];
    tensor.strides[dim] = dim == 0 ? 0 : part->strides[dim - 1];
  }
  return tensor;
}

// Swaps dimensions `dim` and `dim + 1`.
static inline fo_tensor fo_transposed(const fo_tensor *tensor, int dim) {
  fo_tensor swapped = *tensor;
  for (int i = 0; i < 2; i++) {
    swapped.shape[dim + i] = tensor->shape[dim + 1 - i];
    swapped.strides[dim + i] = tensor->strides[dim + 1 - i];
  }
  return swapped;
}

// The gate's or the up columns of pre-activations or their gradient. An ungated layout's up is absent.
static inline fo_tensor fo_gate_part(const fo_tensor *pre, int layout, bool up) {
  int64_t columns = pre->shape[1] / 2;
  fo_tensor part = *pre;
  if (layout == FO_HALVES) {
    part = fo_columns(pre, up ? columns : 0, columns);
  } else if (layout == FO_INTERLEAVED) {
    part = fo_columns(pre, up ? 1 : 0, columns);
    part.strides[1] *= 2;
  } else if (up) {
    memset(&part, 0, sizeof part);
  }
  return part;
}

// Gate's or up's half of the outputs of a weight, [groups, outputs, inputs].
static inline fo_tensor fo_weight_half(const fo_tensor *weight, bool up) {
  fo_tensor half = *weight;
  half.shape[1] /= 2;
  if (up && half.data) half.data = (char *)half.data + half.shape[1] * half.strides[1] * fo_item_size(half.dtype);
  return half;
}

// The GEMM whose result is to be added for a low-rank update.
static inline grouped_gemm_args fo_update_gemm(const grouped_gemm_args *args) {
  return (grouped_gemm_args){
      .x = args->low,
      .weight = args->low_weight,
      .offsets = args->offsets,
      .scatter = args->scatter,
      .y = args->y,
      COPY_GEMM_SETTINGS(args),
  };
}

// The GEMM that makes `pre`, or with an up_weight, one half of it.
static inline grouped_gemm_args fo_pre_gemm(const grouped_gate_forward_args *args, bool up) {
  bool halved = fo_given(&args->up_weight);
  return (grouped_gemm_args){
      .x = args->x,
      .weight = up ? args->up_weight : args->weight,
      .offsets = args->offsets,
      .bias = halved ? fo_gate_part(&args->bias, FO_HALVES, up) : args->bias,
      .gather = args->gather,
      .low = args->low,
      .low_weight = halved ? fo_weight_half(&args->low_weight, up) : args->low_weight,
      .y = halved ? fo_gate_part(&args->pre, FO_HALVES, up) : args->pre,
      COPY_GEMM_SETTINGS(args),
  };
}

// The GEMM that leaves dh in dpre's gate columns.
static inline grouped_gemm_args fo_dh_gemm(const grouped_gate_backward_args *args) {
  return (grouped_gemm_args){
      .x = args->dy,
      .weight = args->weight,
      .offsets = args->offsets,
      .gather = args->gather,
      .low = args->low,
      .low_weight = args->low_weight,
      .y = fo_gate_part(&args->dpre, args->layout, false),
      COPY_GEMM_SETTINGS(args),
  };
}

// The same sums with dy and x exchanged, where that makes dweight's rows dense.
static inline grouped_weight_gradient_args fo_with_dense_rows(const grouped_weight_gradient_args *args) {
  grouped_weight_gradient_args same = *args;
  if (args->dweight.strides[1] == 1 && args->dweight.strides[2] != 1) {
    same.dy = args->x, same.dy_gather = args->x_gather;
    same.x = args->dy, same.x_gather = args->dy_gather;
    same.dweight = fo_transposed(&args->dweight, 1);
  }
  return same;
}

// The two GEMMs of `dense_gradients`. One whose y is absent has no elements.
static inline dense_gemm_args fo_input_gradient_gemm(const dense_gradients_args *args) {
  dense_gemm_args gemm = {.x = args->dy, .weight = fo_transposed(&args->weight, 0), .y = args->dx};
  gemm.workspace = args->workspace, gemm.accumulate = args->accumulate, gemm.tf32 = args->tf32;
  return gemm;
}

static inline dense_gemm_args fo_weight_gradient_gemm(const dense_gradients_args *args) {
  dense_gemm_args gemm = {.x = fo_transposed(&args->dy, 0), .weight = fo_transposed(&args->x, 0), .y = args->dweight};
  gemm.workspace = args->workspace, gemm.tf32 = args->tf32;
  return gemm;
}
