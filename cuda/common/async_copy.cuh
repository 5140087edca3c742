// Copies from global to shared memory that pass through no register, and so can run ahead of the thread.
#pragma once

#include <stdint.h>

static __device__ __forceinline__ uint32_t shared_address(const void *pointer) {
  return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Copies the first `bytes` of sixteen, and makes the others zeros without reading them.
static __device__ __forceinline__ void copy_async(uint32_t to, const void *from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Copies sixteen bytes, or makes `zeros` without reading. It also brings the 256 bytes around them into L2.
static __device__ __forceinline__ void copy_async_prefetching(uint32_t to, const void *from, bool zeros) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"((uint32_t)zeros)
               : "memory");
}

// Copies one word or makes `zeros`, from an address that need only be a multiple of 4.
static __device__ __forceinline__ void copy_word_async(uint32_t to, const void *from, bool zeros) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(zeros ? 0 : 4) : "memory");
}

static __device__ __forceinline__ void prefetch_to_l1(const void *line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

static __device__ __forceinline__ void load_shared(uint32_t from, uint32_t *word) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
               : "r"(from)
               : "memory");
}

static __device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
static __device__ __forceinline__ void wait_for_older_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Waits for this thread's copies alone.
static __device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}
