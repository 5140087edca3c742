// mbarriers. A phase completes once the barrier has had its count of arrivals and all the bytes that it was told to
// expect. The next phase then begins, and waiters tell the two apart by their parity.
#pragma once

#include "sm90/warp.cuh"

DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for the warp, after all its lanes' accesses. It is predicated, since a divergent `if` would keep the
// caller's loop from using uniform registers.
DEVICE void mbarrier_arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier)
               : "memory");
}

// Arrives, and makes the phase also wait for so many bytes of TMA loads or st.async.
DEVICE void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same without arriving, which the thread must do later.
DEVICE void mbarrier_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives, and makes the phase also wait for this thread's cp.asyncs so far.
DEVICE void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  mbarrier_arrive(barrier);
}

// Waits until the phase of this parity has completed. A new barrier counts as having completed one of parity 1.
DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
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

// A position in a ring of stages, each with a `full` and an `empty` barrier. A consumer starts at {0, 0}. A producer
// starts at {0, 1}, so that its first wait for each `empty` barrier passes at once.
typedef struct {
  uint32_t stage, parity;
} pipeline_state;

template <int STAGES>
DEVICE void advance(pipeline_state *at) {
  if (++at->stage == STAGES) *at = {0, at->parity ^ 1};
}
