// Distributed shared memory, in clusters of up to two blocks. A block must not exit while the other may still access
// its shared memory.
#pragma once

#include "sm90/warp.cuh"

// The same address in the shared memory of the cluster's block `rank`.
DEVICE uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives on block `rank`'s barrier, in the lanes where it is `wanted`. The others may pass any rank.
DEVICE void mbarrier_arrive_in_block(uint32_t barrier, uint32_t rank, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                   in_block(barrier, rank % 2)),
               "r"((uint32_t)wanted)
               : "memory");
}

// Stores a word in block `rank`, which counts as four of the bytes that its `barrier` expects.
DEVICE void send_to_block(uint32_t to, uint32_t value, uint32_t barrier, uint32_t rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(in_block(to, rank)),
               "r"(value), "r"(in_block(barrier, rank))
               : "memory");
}

DEVICE void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}
