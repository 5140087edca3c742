// The multiplying warpgroups, for FP8. The tensor cores keep only about 14 bits of an FP8 sum, so each stage's product
// starts from zero and is added to the sums in fp32. There are registers for 128 columns of it at a time.
#pragma once

#include "gemm/hopper/multiply.cuh"

#define WGMMA_FP8(type)                                                                                  \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32." type \
               ".e4m3 {" NAMES_60 "%60,%61,%62,%63}, %64, %65, p, 1, 1;}"                                \
               : SUMS_64(0)                                                                              \
               : "l"(left + slice * 32 / 16), "l"(right + slice * 32 / 16), "r"(slice))

// Overwrites 64 x 128 sums with a stage's product.
template <fo_fp8_format LEFT>
DEVICE void multiply_codes(float *sums, uint64_t left, uint64_t right) {
  pin<128>(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int slice = 0; slice < FO_FP8_RUN / 32; slice++) {
    if constexpr (LEFT == FO_E4M3) WGMMA_FP8("e4m3");
    if constexpr (LEFT == FO_E5M2) WGMMA_FP8("e5m2");
  }
  await_products<128>(sums);
}

template <fo_fp8_format LEFT, int TILE, bool OVER_ROWS>
DEVICE void multiply_fp8_tiles(const gemm_problem &problem, gemm_shared<TILE> &shared) {
  auto make = [&](const gemm_tile &tile, int warpgroup, ring_place *at, uint32_t *parity, float *sums) {
    float scales[2] = {}, part[64];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (tile.depth > 0) scales[i] = problem.inverse_scales[i].data[tile.group * problem.inverse_scales[i].stride];
    }
#pragma unroll
    for (float &sum : part) asm volatile("" : "=f"(sum));
#pragma unroll 1
    for (int depth = tile.depth; depth > 0; depth -= BOX) {
      await_stage(shared, *at);
      uint64_t left = operand_descriptor(shared_address(shared.stage[at->stage][warpgroup]));
      uint64_t right = operand_descriptor(shared_address(shared.stage[at->stage][2]));
#pragma unroll
      for (int half = 0; half < TILE / 128; half++) {
        multiply_codes<LEFT>(part, left, right + half * 2 * BOX_BYTES / 16);
        if (half == TILE / 128 - 1) free_stage(problem, shared, at);
#pragma unroll
        for (int i = 0; i < 64; i++) sums[64 * half + i] += part[i];
        pin<128>(sums + 64 * half);
      }
    }
    if (tile.depth == 0) free_stage(problem, shared, at);
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) sums[i] = sums[i] * scales[0] * scales[1];  // their product could underflow
    if (problem.out_dtype == FO_BF16) {
      deliver<FO_BF16, TILE, OVER_ROWS>(problem, shared, tile, false, parity, sums);
    } else if (problem.out_dtype == FO_F16) {
      deliver<FO_F16, TILE, OVER_ROWS>(problem, shared, tile, false, parity, sums);
    } else {
      deliver<FO_F32, TILE, OVER_ROWS>(problem, shared, tile, true, parity, sums);
    }
  };
  for_each_tile<TILE, OVER_ROWS>(problem, shared, problem.out_dtype == FO_F32, make);
}
