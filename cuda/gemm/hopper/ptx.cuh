// Hopper's instructions. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda.h>

#include "common/async_copy.cuh"
#include "common/packet.cuh"

#define DEVICE static __device__ __forceinline__

DEVICE int lane_id() {
  return threadIdx.x % WARP;
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// One arrival for the warp, after all its lanes' accesses. An `if` here would cost its loop the uniform registers.
DEVICE void barrier_arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier)
               : "memory");
}

// The phase also waits for so many bytes of asynchronous writes.
DEVICE void barrier_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives when this thread's `copy_async`s so far have landed.
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Until the phase of this parity is over. A new barrier counts as having finished one of parity 1.
DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
#ifdef FO_TRAP_ON_HANG  // for debugging: after about two seconds
  long long began = clock64();
#endif
  uint32_t over;
  do {  // NOLINT(bugprone-infinite-loop): the asm writes `over`
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(over)
                 : "r"(barrier), "r"(parity)
                 : "memory");
#ifdef FO_TRAP_ON_HANG
    if (clock64() - began > 4000000000LL) __trap();
#endif
  } while (!over);
}

// The same place in the shared memory of the cluster's block `rank`.
DEVICE uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void barrier_arrive_in_block(uint32_t barrier, uint32_t rank, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                   in_block(barrier, rank % 2)),
               "r"((uint32_t)wanted)
               : "memory");
}

// Counts as four bytes on that block's barrier.
DEVICE void send_to_block(uint32_t to, uint32_t value, uint32_t barrier, uint32_t rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(in_block(to, rank)),
               "r"(value), "r"(in_block(barrier, rank))
               : "memory");
}

DEVICE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

// Between ordinary writes to shared memory and the tensor cores' reads of it.
DEVICE void fence_for_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a converged warp.
DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Tells the compiler that all lanes hold the same value.
DEVICE int uniform(int value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

// What lies outside the map arrives as zeros. With TO_BOTH, it lands in both blocks of the cluster.
template <bool TO_BOTH>
DEVICE void load_box(uint32_t to, const CUtensorMap *map, int inner, int outer, int group, uint32_t barrier) {
#define LOAD_BOX(suffix, mask)                                                                      \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix \
               " [%0], [%1, {%2, %3, %4}], [%5]" mask ";" ::"r"(to),                                \
               "l"(map), "r"(inner), "r"(outer), "r"(group), "r"(barrier), "h"((uint16_t)3)         \
               : "memory")
  if constexpr (TO_BOTH) {
    LOAD_BOX(".multicast::cluster", ", %6");
  } else {
    LOAD_BOX("", "");
  }
#undef LOAD_BOX
}

// A shuffle that moves nothing. The compiler would otherwise add up the address's terms again at every use.
DEVICE char *kept_whole(const char *address) {
  return (char *)__cvta_global_to_generic(__shfl_sync(ALL_LANES, (uint64_t)address, threadIdx.x));
}

// As `copy_async`, and brings the next 128 bytes of the row into L2.
DEVICE void copy_async_ahead(uint32_t to, const void *from, bool zeros) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"((uint32_t)zeros)
               : "memory");
}

// Sixteen bytes, with no branch. STREAMED ones are the first that L2 gives up.
template <bool STREAMED = false>
DEVICE void store_if(bool wanted, void *to, const uint32_t *word) {
#define STORE_IF(hint)                                                         \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" hint        \
               ".v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"((uint32_t)wanted),     \
               "l"(to), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]) \
               : "memory")
  if constexpr (STREAMED) {
    STORE_IF(".cs");
  } else {
    STORE_IF("");
  }
#undef STORE_IF
}

DEVICE void prefetch_sector(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Four 8 x 8 matrices; lanes 8 i to 8 i + 7 give the addresses of matrix i's rows.
template <bool TRANSPOSED>
DEVICE void store_matrices(uint32_t row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
#define STORE_MATRICES(suffix)                                                                                   \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(m0), \
               "r"(m1), "r"(m2), "r"(m3)                                                                         \
               : "memory")
  if constexpr (TRANSPOSED) {
    STORE_MATRICES(".trans");
  } else {
    STORE_MATRICES("");
  }
#undef STORE_MATRICES
}

// An operand in boxes of 64 rows of 128 bytes, swizzled by 128: eight rows are 1024 bytes apart, and boxes 8192.
DEVICE uint64_t operand_descriptor(uint32_t address) {
  return (UINT64_C(1) << 62) | (UINT64_C(1024 / 16) << 32) | ((8192 / 16) << 16) | (address & 0x3ffff) / 16;
}

#define NAMES_10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_60 NAMES_10() NAMES_10(1) NAMES_10(2) NAMES_10(3) NAMES_10(4) NAMES_10(5)
#define NAMES_120 NAMES_60 NAMES_10(6) NAMES_10(7) NAMES_10(8) NAMES_10(9) NAMES_10(10) NAMES_10(11)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16((i) + 16), SUMS_16((i) + 32), SUMS_16((i) + 48)
#define WGMMA_INPUTS "l"(left), "l"(right), "n"(LEFT_K_MAJOR ? 0 : 1), "n"(RIGHT_K_MAJOR ? 0 : 1)
#define WGMMA_128(type)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" NAMES_60 \
               "%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;"                           \
               : SUMS_64(0)                                                               \
               : WGMMA_INPUTS)
#define WGMMA_256(type)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" NAMES_120  \
               "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;" \
               : SUMS_64(0), SUMS_64(64)                                                    \
               : WGMMA_INPUTS)

// Keeps the compiler from moving any use of the sums across this point, into the time when wgmma owns them.
template <int TILE>
DEVICE void pin(float *sums) {
#pragma unroll
  for (int i = 0; i < TILE / 2; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int TILE>
DEVICE void await_products(float *sums) {
  asm volatile("wgmma.commit_group.sync.aligned;\n wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin<TILE>(sums);
}

// Adds SLICES times 16 of K to a warpgroup's 64 x TILE sums.
template <fo_dtype T, int TILE, bool LEFT_K_MAJOR, bool RIGHT_K_MAJOR, int SLICES>
DEVICE void multiply_slices(float *sums, uint64_t left, uint64_t right) {
  pin<TILE>(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    if constexpr (TILE == 256 && T == FO_BF16) WGMMA_256("bf16");
    if constexpr (TILE == 256 && T == FO_F16) WGMMA_256("f16");
    if constexpr (TILE == 128 && T == FO_BF16) WGMMA_128("bf16");
    if constexpr (TILE == 128 && T == FO_F16) WGMMA_128("f16");
    left += (LEFT_K_MAJOR ? 32 : 2048) / 16, right += (RIGHT_K_MAJOR ? 32 : 2048) / 16;
  }
  await_products<TILE>(sums);
}
