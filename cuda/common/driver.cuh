// Driver functions are looked up at run time, so that the extension imports where there is no libcuda.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

static inline void *find_driver_function(const char *name) {
  void *function = NULL;
  cudaDriverEntryPointQueryResult found;
  cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found);
  return status == cudaSuccess && found == cudaDriverEntryPointSuccess ? function : NULL;
}

// NULL where the driver lacks it.
#define DRIVER_FUNCTION(name) ((decltype(&name))find_driver_function(#name))
