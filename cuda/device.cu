// Devices and contexts. Our runtime is linked statically, so it shares nothing with the caller's but the driver.
#include <cuda.h>
#include <cuda_runtime.h>
#include <pthread.h>
#include <stdio.h>

#include "common/driver.cuh"
#include "common/launch.cuh"
#include "system/device.h"
#include "system/driver.h"

enum { MAX_DEVICES = 64, OLDEST_CAPABILITY = 80 };

typedef struct {
  CUcontext context;  // the primary one, which torch and CuPy use too; written last
  CUdevice handle;
  int multiprocessors, shared_bytes;  // the whole GPU's even in a green context, so that sums keep their order
  bool hopper;
} device_state;

static device_state devices[MAX_DEVICES];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static decltype(&cuCtxPushCurrent) push_context;
static decltype(&cuCtxPopCurrent) pop_context;
static decltype(&cuCtxGetCurrent) current_context;
static decltype(&cuCtxGetDevice) current_device;
static decltype(&cuCtxGetId) id_of_context;

// Never overwrites a function that it has already found, since other threads may be calling it.
static bool find_context_functions() {
  return (push_context || (push_context = DRIVER_FUNCTION(cuCtxPushCurrent))) &&
         (pop_context || (pop_context = DRIVER_FUNCTION(cuCtxPopCurrent))) &&
         (current_context || (current_context = DRIVER_FUNCTION(cuCtxGetCurrent))) &&
         (current_device || (current_device = DRIVER_FUNCTION(cuCtxGetDevice))) &&
         (id_of_context || (id_of_context = DRIVER_FUNCTION(cuCtxGetId)));
}

int fo_cuda_runtime_version(void) {
  return CUDART_VERSION;
}

static bool refuse_old_driver(fo_error *error) {
  int driver = fo_driver_version();
  if (driver == 0) return fo_refuse(error, "no NVIDIA driver is installed");
  return fo_refuse(error,
                   "the NVIDIA driver is too old: it supports CUDA %d.%d but fusedops was built with CUDA %d.%d; "
                   "update the driver, or rebuild with an nvcc that is no newer than it",
                   driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

// Machine code runs on any driver of its major version.
static bool driver_runs_build(fo_error *error) {
  return fo_driver_version() / 1000 >= CUDART_VERSION / 1000 || refuse_old_driver(error);
}

static bool succeeded(cudaError_t status, fo_error *error) {
  if (status == cudaSuccess) return true;
  (void)cudaGetLastError();  // or the next launch would be blamed for it
  if (status == cudaErrorCallRequiresNewerDriver || status == cudaErrorUnsupportedPtxVersion) {
    return refuse_old_driver(error);
  }
  return fo_refuse(error, "CUDA error: %s", cudaGetErrorString(status));
}

bool fo_cuda_count(int *count, fo_error *error) {
  return driver_runs_build(error) && succeeded(cudaGetDeviceCount(count), error);
}

bool fo_cuda_device_info(int device, fo_device_info *info, fo_error *error) {
  cudaDeviceProp properties;
  if (!driver_runs_build(error) || !succeeded(cudaGetDeviceProperties(&properties, device), error)) return false;
  (void)snprintf(info->name, sizeof info->name, "%s", properties.name);
  info->capability = 10 * properties.major + properties.minor;
  info->multiprocessors = properties.multiProcessorCount;
  info->shared_bytes = (int)properties.sharedMemPerBlockOptin;
  info->memory = (int64_t)properties.totalGlobalMem;
  return true;
}

// Whether the build has machine code for an architecture from `oldest` to `newest`.
static bool built_for(int oldest, int newest) {
  static const int architectures[] = {__CUDA_ARCH_LIST__};  // 900 for sm_90a
  bool found = false;
  for (int each : architectures) found |= 10 * oldest <= each && each <= 10 * newest;
  return found;
}

bool fo_cuda_can_run(const fo_device_info *info, fo_error *error) {
  if (info->capability < OLDEST_CAPABILITY) {
    return fo_refuse(error, "%s is sm_%d but the kernels need sm_%d or later", info->name, info->capability,
                     OLDEST_CAPABILITY);
  }
  if (built_for(info->capability / 10 * 10, info->capability)) return true;
  if (!built_for(OLDEST_CAPABILITY, OLDEST_CAPABILITY)) {
    return fo_refuse(error, "%s is sm_%d, which this build left out: rebuild without FUSEDOPS_ARCHITECTURES",
                     info->name, info->capability);
  }
  // Other GPUs run sm_80's PTX, which only a driver as new as nvcc can compile.
  return fo_driver_version() >= CUDART_VERSION || refuse_old_driver(error);
}

static __global__ void nothing() {}

// The driver can be told to compile the PTX instead, which is sm_80's and lacks Hopper's instructions.
static bool runs_own_code(CUcontext context) {
  cudaFuncAttributes attributes = {};
  push_context(context);
  cudaFuncGetAttributes(&attributes, nothing);
  pop_context(&context);
  return attributes.ptxVersion == 90;
}

static bool open_device(int device, fo_error *error) {
  device_state *state = &devices[device];
  if (state->context) return true;
  fo_device_info info;
  if (!fo_cuda_device_info(device, &info, error) || !fo_cuda_can_run(&info, error)) return false;
  auto get_device = DRIVER_FUNCTION(cuDeviceGet);
  auto retain_context = DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  CUcontext context;
  if (!find_context_functions() || !get_device || !retain_context ||
      get_device(&state->handle, device) != CUDA_SUCCESS || retain_context(&context, state->handle) != CUDA_SUCCESS) {
    return fo_refuse(error, "the driver gave no context for cuda:%d", device);
  }
  state->hopper = info.capability == 90 && runs_own_code(context);
  state->multiprocessors = info.multiprocessors;
  state->shared_bytes = info.shared_bytes;
  __atomic_store_n(&state->context, context, __ATOMIC_RELEASE);
  return true;
}

// The thread's context if it is on this device, or else NULL. The NULL stream is the current context's own, so a launch
// in any other context would not wait for the caller's work.
static CUcontext callers_context(const device_state *state) {
  CUcontext context = NULL;
  CUdevice handle;
  if (current_context(&context) != CUDA_SUCCESS || !context) return NULL;
  return context == state->context || (current_device(&handle) == CUDA_SUCCESS && handle == state->handle) ? context
                                                                                                           : NULL;
}

// cudaSetDevice would not do: on a thread with no context yet, putting "device 0" back creates one there.
bool fo_cuda_run(const fo_kernel *kernel, const void *calls, int64_t count, int device, fo_gpu *gpu, fo_error *error) {
  if (device < 0 || device >= MAX_DEVICES) return fo_refuse(error, "there is no device cuda:%d", device);
  const device_state *state = &devices[device];
  if (!__atomic_load_n(&state->context, __ATOMIC_ACQUIRE)) {
    pthread_mutex_lock(&opening);
    bool opened = open_device(device, error);
    pthread_mutex_unlock(&opening);
    if (!opened) return false;
  }
  gpu->hopper = state->hopper;
  gpu->multiprocessors = state->multiprocessors;
  gpu->shared_bytes = state->shared_bytes;
  CUcontext callers = callers_context(state), context = callers ? callers : state->context;
  if (!callers && push_context(context) != CUDA_SUCCESS) return fo_refuse(error, "cannot make cuda:%d current", device);
  gpu->primary = context == state->context;
  // It fails only in a context that is broken, and then the launch says why.
  if (id_of_context(context, &gpu->context) != CUDA_SUCCESS) gpu->context = (uintptr_t)context;
  kernel->cuda(calls, count, gpu);
  cudaError_t status = cudaGetLastError();
  if (!callers) pop_context(&context);
  return succeeded(status, error);
}

// Each thread remembers, by hash, which limits it has raised in primary contexts. One that is displaced is raised
// again.
void allow_all_shared_memory(const void *kernel, const fo_gpu *gpu) {
  enum { SLOT_BITS = 6 };
  static thread_local struct {
    const void *kernel;
    unsigned long long context;
  } raised[1 << SLOT_BITS];
  auto *slot = &raised[((uintptr_t)kernel + gpu->context) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SLOT_BITS)];
  if (gpu->primary && slot->kernel == kernel && slot->context == gpu->context) return;
  cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu->shared_bytes);
  if (status == cudaSuccess && gpu->primary) *slot = {kernel, gpu->context};
}
