// The two consumer warpgroups, with 64 of a tile's rows each.
//
// Each waits for its own wgmma before it releases the stage, and meanwhile the other has the tensor cores. Running half
// a step apart, they also hide each other's writing of a completed tile.
#pragma once

#include "gemm/hopper/accumulators.cuh"
#include "sm90/barrier.cuh"
#include "sm90/cluster.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

// In a weight gradient, the last stage also holds rows of K from the next group. They are zeroed in both operands,
// since 0 x NaN is NaN. Both warpgroups share the work, so both must call this, even one that has no rows.
template <int TILE>
DEVICE void clear_past_end(char (*boxes)[BOX_BYTES], int depth) {
  int thread = consumer_thread(), row = depth / 16 * 16 + thread / 8 % 16;
  for (int box = thread / 128; depth % 16 && row >= depth && box < gemm_shared<TILE>::boxes; box += 2) {
    *(uint4 *)(boxes[box] + row * 128 + thread % 8 * 16) = {};
  }
  fence_proxy_async();
  sync_named_barrier<WARP * CONSUMER_WARPS>(1);
}

template <int TILE>
DEVICE void await_stage(gemm_shared<TILE> &shared, pipeline_state at) {
  mbarrier_wait(shared_address(&shared.stage_full[at.stage]), at.parity);
}

template <int TILE>
DEVICE void release_stage(const gemm_problem &problem, gemm_shared<TILE> &shared, pipeline_state *at) {
  __syncwarp();
  mbarrier_arrive_in_block(shared_address(&shared.stage_empty[at->stage]), threadIdx.x % WARP,
                           threadIdx.x % WARP < problem.cluster);
  advance<gemm_shared<TILE>::stages>(at);
}

// Adds SLICES times 16 of K to a warpgroup's 64 x TILE accumulators, and waits for them.
template <fo_dtype T, int TILE, bool LEFT_K_MAJOR, bool RIGHT_K_MAJOR, int SLICES>
DEVICE void multiply_slices(float *acc, uint64_t left, uint64_t right) {
  wgmma_begin<TILE>(acc);
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    wgmma_16bit<T, TILE, LEFT_K_MAJOR, RIGHT_K_MAJOR>(acc, left, right);
    left += (LEFT_K_MAJOR ? 32 : 2048) / 16, right += (RIGHT_K_MAJOR ? 32 : 2048) / 16;
  }
  wgmma_commit_and_wait<TILE>(acc);
}

template <fo_dtype T, int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR>
DEVICE void mainloop(const gemm_problem &problem, gemm_shared<TILE> &shared, int warpgroup, int depth,
                     pipeline_state *at, float *acc) {
  auto box = [&](int index) { return wgmma_descriptor(shared_address(shared.stage[at->stage][index])); };
  bool empty = depth == 0;
#pragma unroll 1
  for (; OVER_ROWS ? depth > 0 : depth >= BOX; depth -= BOX) {
    await_stage(shared, *at);
    if (problem.gather) fence_proxy_async();
    multiply_slices<T, TILE, OVER_ROWS, RIGHT_K_MAJOR, BOX / 16>(acc, box(warpgroup), box(2));
    release_stage(problem, shared, at);
  }
  if (!OVER_ROWS && depth > 0) {
    await_stage(shared, *at);
    clear_past_end<TILE>(shared.stage[at->stage], depth);
#pragma unroll 1
    for (int k = 0; k < depth; k += 16) {
      multiply_slices<T, TILE, false, false, 1>(acc, box(warpgroup) + k * 128 / 16, box(2) + k * 128 / 16);
    }
  }
  if (empty || (!OVER_ROWS && depth > 0)) release_stage(problem, shared, at);
}

// A warpgroup whose rows are all outside the result must still release the tile's stages.
template <int TILE, bool OVER_ROWS>
DEVICE void skip_tile(const gemm_problem &problem, gemm_shared<TILE> &shared, int depth, pipeline_state *at) {
#pragma unroll 1
  do {
    await_stage(shared, *at);
    if (!OVER_ROWS && depth > 0 && depth < BOX) clear_past_end<TILE>(shared.stage[at->stage], depth);
    release_stage(problem, shared, at);
    depth -= BOX;
  } while (depth > 0);
}

// Waits until the epilogue warps have read the previous tile, lets `write` fill in this warp's rows, and signals them.
template <int TILE, class Write>
DEVICE void hand_to_epilogue(gemm_shared<TILE> &shared, uint32_t *parity, Write write) {
  mbarrier_wait(shared_address(&shared.result_empty), *parity);
  *parity ^= 1;
  write();
  mbarrier_arrive_as_warp(shared_address(&shared.result_full));
}

template <fo_dtype T, int TILE, class Epilogue>
DEVICE void write_tile(const gemm_problem &problem, const Epilogue &epilogue, gemm_shared<TILE> &shared,
                       const gemm_tile &tile, bool in_fp32, uint32_t *parity, float *acc) {
  bool biased = is_over_rows<Epilogue> && problem.bias && tile.depth > 0;
  if (biased || tile.bad_offsets) add_bias<T, TILE>(problem, tile, biased, acc);
  if (T == FO_F32 || in_fp32) {
    write_in_fp32<TILE>(problem, epilogue, tile, acc);
  } else if (stores_transposed(epilogue)) {
    hand_to_epilogue(shared, parity, [&] { round_into<T, TILE, true>(shared.result, acc); });
  } else {
    hand_to_epilogue(shared, parity, [&] { round_into<T, TILE, false>(shared.result, acc); });
  }
}

// `compute(tile, warpgroup, at, parity, acc)` consumes a tile's stages into the zeroed accumulators, and writes those.
template <int TILE, bool OVER_ROWS, class Compute>
DEVICE void for_each_tile(const gemm_problem &problem, gemm_shared<TILE> &shared, bool in_fp32, Compute compute) {
  int warpgroup = uniform(consumer_thread() / 128);
  pipeline_state at = {0, 0};
  uint32_t result_parity = 1;
  for (uint32_t count = 0;; count++) {
    await_stage(shared, at);
    gemm_tile tile = shared.tiles[count % shared.tiles_ahead];
    tile.rows = uniform(tile.rows), tile.depth = uniform(tile.depth), tile.bad_offsets = uniform(tile.bad_offsets);
    if (tile.rows <= warpgroup * BOX) {
      if (tile.rows >= 0) skip_tile<TILE, OVER_ROWS>(problem, shared, tile.depth, &at);
      if (!in_fp32) hand_to_epilogue(shared, &result_parity, [] {});
      if (tile.rows < 0) return;
      continue;
    }
    float acc[TILE / 2];
#pragma unroll
    for (float &value : acc) value = 0.0f;
    compute(tile, warpgroup, &at, &result_parity, acc);
  }
}

template <fo_dtype T, int TILE, bool RIGHT_K_MAJOR, class Epilogue>
DEVICE void run_consumer(const gemm_problem &problem, const Epilogue &epilogue, gemm_shared<TILE> &shared) {
  constexpr bool over_rows = is_over_rows<Epilogue>;
  bool in_fp32 = Epilogue::kind == STORE_SPLITS || (!over_rows && problem.out_dtype == FO_F32), in_segments = false;
  if constexpr (!over_rows) in_segments = in_fp32 && !epilogue.rounded_later;
  auto compute = [&](const gemm_tile &tile, int warpgroup, pipeline_state *at, uint32_t *parity, float *acc) {
    int segment = in_segments ? SEGMENT : tile.depth, left = tile.depth;
#pragma unroll 1
    do {
      mainloop<T, TILE, over_rows, RIGHT_K_MAJOR>(problem, shared, warpgroup, min(left, segment), at, acc);
      if (in_segments && tile.depth > SEGMENT)
        carry_high_bits<TILE>(shared.result, acc, left == tile.depth, left <= SEGMENT);
      left -= segment;
    } while (!over_rows && left > 0);
    write_tile<T, TILE>(problem, epilogue, shared, tile, in_fp32, parity, acc);
  };
  for_each_tile<TILE, over_rows>(problem, shared, in_fp32, compute);
}
