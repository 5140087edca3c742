// Passes the addresses of a list of arrays (see `listed` in tensor.h) by value, among a kernel's parameters. That needs
// no copy to the device, and a CUDA graph captures it.
#pragma once

#include "tensor.h"

struct group_starts {
  int64_t stride;
  bool is_listed;
  int64_t listed[FO_MAX_LISTED_GROUPS];

  // In elements from the tensor's `data`. The struct must be part of a __grid_constant__ parameter.
  __device__ __forceinline__ int64_t operator[](int64_t group) const {
    return is_listed ? listed[group] : group * stride;
  }
};

static inline group_starts starts_of(const fo_tensor &tensor) {
  group_starts starts = {.stride = tensor.strides[0], .is_listed = tensor.listed != NULL};
  if (tensor.listed) memcpy(starts.listed, tensor.listed, (size_t)tensor.shape[0] * sizeof(int64_t));
  return starts;
}

// Whether every group starts a multiple of `bytes` from the first.
static inline bool groups_are_aligned(const fo_tensor &tensor, int bytes) {
  int64_t bits = tensor.strides[0];
  for (int64_t group = 0; tensor.listed && group < tensor.shape[0]; group++) bits |= tensor.listed[group];
  return bits * fo_item_size(tensor.dtype) % bytes == 0;
}
