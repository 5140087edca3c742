// Every op needs a portable kernel like this one, which takes any shape and strides. If you add a faster one, the
// launcher must still choose the portable kernel when gpu->portable is set.
#include "ops/softcap.h"

#include "common/launch.cuh"

enum { THREADS = 256 };

template <class Args, void (*element)(const Args *, int64_t)>
static __global__ void each_element(const __grid_constant__ Args args, int64_t count) {
  int64_t stride = (int64_t)gridDim.x * THREADS;
  for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < count; i += stride) element(&args, i);
}

template <class Args, void (*element)(const Args *, int64_t)>
static void launch(const Args *args, const fo_gpu *gpu) {
  int64_t count = args->x.shape[0] * args->x.shape[1];
  if (count) each_element<Args, element><<<looping_blocks(count, THREADS), THREADS, 0, stream_of(gpu)>>>(*args, count);
}

void softcap_forward_cuda(const softcap_forward_args *args, const fo_gpu *gpu) {
  launch<softcap_forward_args, fo_softcap_forward>(args, gpu);
}

void softcap_backward_cuda(const softcap_backward_args *args, const fo_gpu *gpu) {
  launch<softcap_backward_args, fo_softcap_backward>(args, gpu);
}
