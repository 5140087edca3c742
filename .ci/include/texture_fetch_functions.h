// Lets clang-tidy 14 parse the kernels against CUDA 13. Clang's CUDA wrapper still includes this header, which the
// toolkit has dropped, so it is also the place for what nvcc builds in and that clang does not.
#pragma once

#ifndef __noinline__
#define __noinline__
#endif

template <class T>
__device__ void __stwb(T *address, T value);
__device__ unsigned __reduce_add_sync(unsigned mask, unsigned value);
__device__ unsigned __reduce_max_sync(unsigned mask, unsigned value);
__device__ float2 atomicAdd(float2 *address, float2 value);
