// The consumer warpgroups for FP8. The tensor cores accumulate FP8 in only about 14 bits, so each stage's wgmma starts
// from zero and its result is promoted: added to the accumulators in fp32. There are registers for 128 such columns.
#pragma once

#include "gemm/hopper/consumer.cuh"
#include "ops/fp8_gemm.h"

// Overwrites 64 x 128 accumulators with one stage's result.
template <fo_fp8_format LEFT>
DEVICE void multiply_fp8_stage(float *acc, uint64_t left, uint64_t right) {
  wgmma_begin<128>(acc);
#pragma unroll
  for (int slice = 0; slice < FO_FP8_RUN / 32; slice++) {
    wgmma_fp8<LEFT == FO_E4M3>(acc, left + slice * 32 / 16, right + slice * 32 / 16, slice > 0);
  }
  wgmma_commit_and_wait<128>(acc);
}

template <fo_fp8_format LEFT, int TILE, class Epilogue>
DEVICE void run_fp8_consumer(const gemm_problem &problem, const Epilogue &epilogue, const fp8_scales &inverse,
                             gemm_shared<TILE> &shared) {
  auto compute = [&](const gemm_tile &tile, int warpgroup, pipeline_state *at, uint32_t *parity, float *acc) {
    float scales[2] = {}, part[64];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (tile.depth > 0) scales[i] = inverse.data[i][tile.group * inverse.strides[i]];
    }
#pragma unroll
    for (float &value : part) asm volatile("" : "=f"(value));
#pragma unroll 1
    for (int depth = tile.depth; depth > 0; depth -= BOX) {
      await_stage(shared, *at);
      uint64_t left = wgmma_descriptor(shared_address(shared.stage[at->stage][warpgroup]));
      uint64_t right = wgmma_descriptor(shared_address(shared.stage[at->stage][2]));
#pragma unroll
      for (int half = 0; half < TILE / 128; half++) {
        multiply_fp8_stage<LEFT>(part, left, right + half * 2 * BOX_BYTES / 16);
        if (half == TILE / 128 - 1) release_stage(problem, shared, at);
#pragma unroll
        for (int i = 0; i < 64; i++) acc[64 * half + i] += part[i];
        fence_accumulators<128>(acc + 64 * half);
      }
    }
    if (tile.depth == 0) release_stage(problem, shared, at);
#pragma unroll
    for (int i = 0; i < TILE / 2; i++) acc[i] = acc[i] * scales[0] * scales[1];  // their product could underflow
    if (problem.out_dtype == FO_BF16) {
      write_tile<FO_BF16, TILE>(problem, epilogue, shared, tile, false, parity, acc);
    } else if (problem.out_dtype == FO_F16) {
      write_tile<FO_F16, TILE>(problem, epilogue, shared, tile, false, parity, acc);
    } else {
      write_tile<FO_F32, TILE>(problem, epilogue, shared, tile, true, parity, acc);
    }
  };
  for_each_tile<TILE, is_over_rows<Epilogue>>(problem, shared, problem.out_dtype == FO_F32, compute);
}
