// What the binding needs from the CUDA runtime. Implemented in cuda/device.cu.
#pragma once

#include "kernel.h"

#define FO_NO_CUDA_BUILD "this build has no CUDA kernels; reinstall fusedops with FUSEDOPS_CUDA=1 set"

typedef struct {
  char name[256];
  int capability, multiprocessors, shared_bytes;
  int64_t memory;  // bytes
} fo_device_info;

// Runs a kernel's launcher in the thread's context if that is on `device`, and otherwise in the device's primary one.
// It leaves the thread's context as it was.
// `gpu` brings the stream and the portable switch; the rest is filled in here.
FO_EXTERN bool fo_cuda_run(const fo_kernel *kernel, const void *calls, int64_t count, int device, fo_gpu *gpu,
                           fo_error *error);

// These create no context.
FO_EXTERN bool fo_cuda_count(int *count, fo_error *error);
FO_EXTERN bool fo_cuda_device_info(int device, fo_device_info *info, fo_error *error);
FO_EXTERN bool fo_cuda_can_run(const fo_device_info *info, fo_error *error);
FO_EXTERN int fo_cuda_runtime_version(void);  // 1000 * major + 10 * minor
