#pragma once

#include <cuda_runtime.h>
#include <stdlib.h>

#include "kernel.h"

static inline cudaStream_t stream_of(const fo_gpu *gpu) {
  return (cudaStream_t)gpu->stream;
}

// For kernels that loop over their work by the size of the grid.
static inline unsigned looping_blocks(int64_t items, int threads) {
  return (unsigned)fo_min(fo_ceil_div(items, threads), 1 << 20);
}

static inline int tune(const char *name, int fallback) {
  const char *text = getenv(name);
  return text ? atoi(text) : fallback;
}
