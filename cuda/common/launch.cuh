// How kernels are chosen and started.
#pragma once

#include <cuda_runtime.h>

#include "kernel.h"

static inline cudaStream_t stream_of(const fo_gpu *gpu) {
  return (cudaStream_t)gpu->stream;
}

static inline bool tries_hopper(const fo_gpu *gpu) {
  return gpu->hopper && !gpu->portable;
}

// The instance of `kernel` for a float dtype that is known only at run time. Further template arguments may follow.
#define FOR_DTYPE(kernel, dtype, ...)                               \
  ((dtype) == FO_BF16  ? kernel<FO_BF16 __VA_OPT__(, ) __VA_ARGS__> \
   : (dtype) == FO_F16 ? kernel<FO_F16 __VA_OPT__(, ) __VA_ARGS__>  \
                       : kernel<FO_F32 __VA_OPT__(, ) __VA_ARGS__>)

// For kernels that loop over their work by the size of the grid.
static inline unsigned looping_blocks(int64_t items, int threads) {
  return (unsigned)fo_min(fo_ceil_div(items, threads), 1 << 20);
}

// Must be the first access to global memory in every kernel started by `launch_early`. It waits until the stream's
// previous kernel has finished and its writes are visible, and lets the next one begin its own prologue.
static __device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

typedef struct {
  dim3 blocks, threads;
  size_t shared_bytes;
  unsigned cluster;  // blocks to a cluster, or 0
} launch_shape;

// Past 48 KiB of shared memory, a kernel's limit must be raised in each context. It is raised to all there is, so that
// one thread cannot lower what another just set. Such a kernel can therefore have no static shared memory.
void allow_all_shared_memory(const void *kernel, const fo_gpu *gpu);

// On Hopper this is a programmatic dependent launch: the kernel starts while the stream's previous one drains. Errors
// are left for cudaGetLastError.
template <class... Parameters, class... Arguments>
static inline void launch_early(void (*kernel)(Parameters...), launch_shape shape, const fo_gpu *gpu,
                                const Arguments &...arguments) {
  if (shape.shared_bytes > 40 << 10) allow_all_shared_memory((const void *)kernel, gpu);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  unsigned count = !gpu->hopper ? 0 : shape.cluster > 1 ? 2 : 1;
  cudaLaunchConfig_t config = {shape.blocks, shape.threads, shape.shared_bytes, stream_of(gpu), attributes, count};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}
