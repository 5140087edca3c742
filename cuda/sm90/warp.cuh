// Warp specialisation: what lets the warps of a block take different roles.
//
// This folder wraps Hopper's instructions for any kernel, and knows nothing of any. Call its device functions only
// under `#ifdef __CUDA_ARCH_FEAT_SM90_ALL`. They address shared memory by the 32-bit values of `shared_address`.
#pragma once

#include <stdint.h>

#include "common/warp.cuh"

// True in one lane of a converged warp.
DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Returns its argument, through a shuffle that moves nothing. The compiler must then keep the address in registers,
// where it would otherwise add up its terms again at every use. All lanes of the warp must call this.
DEVICE char *precomputed(const char *address) {
  return (char *)__cvta_global_to_generic(__shfl_sync(ALL_LANES, (uint64_t)address, threadIdx.x));
}

// Counts among the threads of `sync_named_barrier`, but does not wait.
template <int THREADS>
DEVICE void arrive_at_named_barrier(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// These set the registers of each thread of a warpgroup, all of which must call. Growing waits for others to shrink.
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
