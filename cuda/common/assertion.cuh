// Stops the program at a bad value that only the GPU sees, as PyTorch's kernels do: nothing later in the context runs,
// and the host's next wait fails. The calls cost registers, so they belong in small kernels, as the last statement.
#pragma once

#undef NDEBUG  // which would hide the declaration of __assert_fail
#include <assert.h>
#include <stdio.h>

#include "ops/cross_entropy.h"

// The context does not survive, so it is never cleared.
[[maybe_unused]] static __device__ int someone_has_failed;

// Only the first thread to fail reports. An assertion's text is fixed, so the values go to stdout on a line before it.
#define FAIL_ASSERTION(op, condition, format, ...)         \
  do {                                                     \
    if (atomicExch(&someone_has_failed, 1) != 0) break;    \
    printf("fusedops: %s: " format "\n", op, __VA_ARGS__); \
    __assert_fail(condition, __FILE__, __LINE__, op);      \
  } while (0)

// The grid's threads share out the labels.
static __device__ __forceinline__ void assert_labels(const char *op, const fo_tensor &labels, int64_t classes,
                                                     int64_t ignore_index) {
  int64_t bad = -1, step = (int64_t)gridDim.x * blockDim.x;
#pragma unroll 4
  for (int64_t token = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; token < labels.shape[0]; token += step) {
    if (!fo_label_is_valid(fo_load_index(&labels, token), classes, ignore_index)) bad = token;
  }
  if (bad < 0) return;
  FAIL_ASSERTION(op, "0 <= label < classes || label == ignore_index", FO_BAD_LABEL, (long long)bad,
                 (long long)fo_load_index(&labels, bad), (long long)classes, (long long)ignore_index);
}
