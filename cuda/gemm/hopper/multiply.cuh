// The two multiplying warpgroups, with 64 of a tile's rows each.
//
// Each waits for its product before it frees the stage, while the other has the tensor cores. Running half a step
// apart, they also hide each other's hand-over of a finished tile.
#pragma once

#include "gemm/hopper/sums.cuh"

// The rows of K past a group's end are the next group's. Both operands need zeros there, since 0 x NaN is NaN.
template <int TILE>
DEVICE void clear_past_end(char (*boxes)[BOX_BYTES], int depth) {
  int thread = multiplier_thread(), row = depth / 16 * 16 + thread / 8 % 16;
  for (int box = thread / 128; depth % 16 && row >= depth && box < gemm_shared<TILE>::boxes; box += 2) {
    *(uint4 *)(boxes[box] + row * 128 + thread % 8 * 16) = {};
  }
  fence_for_tensor_cores();
  asm volatile("bar.sync 1, %0;" ::"n"(WARP * MULTIPLYING_WARPS) : "memory");
}

template <int TILE>
DEVICE void await_stage(gemm_shared<TILE> &shared, ring_place at) {
  barrier_wait(shared_address(&shared.stage_full[at.stage]), at.parity);
}

template <int TILE>
DEVICE void free_stage(const gemm_problem &problem, gemm_shared<TILE> &shared, ring_place *at) {
  __syncwarp();
  barrier_arrive_in_block(shared_address(&shared.stage_free[at->stage]), threadIdx.x % WARP,
                          threadIdx.x % WARP < problem.cluster);
  advance<TILE>(at);
}

template <fo_dtype T, int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR>
DEVICE void multiply_tile(const gemm_problem &problem, gemm_shared<TILE> &shared, int warpgroup, int depth,
                          ring_place *at, float *sums) {
  auto box = [&](int index) { return operand_descriptor(shared_address(shared.stage[at->stage][index])); };
  bool empty = depth == 0;
#pragma unroll 1
  for (; OVER_ROWS ? depth > 0 : depth >= BOX; depth -= BOX) {
    await_stage(shared, *at);
    if (problem.gather) fence_for_tensor_cores();
    multiply_slices<T, TILE, OVER_ROWS, RIGHT_K_MAJOR, BOX / 16>(sums, box(warpgroup), box(2));
    free_stage(problem, shared, at);
  }
  if (!OVER_ROWS && depth > 0) {
    await_stage(shared, *at);
    clear_past_end<TILE>(shared.stage[at->stage], depth);
#pragma unroll 1
    for (int k = 0; k < depth; k += 16) {
      multiply_slices<T, TILE, false, false, 1>(sums, box(warpgroup) + k * 128 / 16, box(2) + k * 128 / 16);
    }
  }
  if (empty || (!OVER_ROWS && depth > 0)) free_stage(problem, shared, at);
}

// For a warpgroup whose rows are all outside the result.
template <int TILE, bool OVER_ROWS>
DEVICE void sit_out_tile(const gemm_problem &problem, gemm_shared<TILE> &shared, int depth, ring_place *at) {
#pragma unroll 1
  do {
    await_stage(shared, *at);
    if (!OVER_ROWS && depth > 0 && depth < BOX) clear_past_end<TILE>(shared.stage[at->stage], depth);
    free_stage(problem, shared, at);
    depth -= BOX;
  } while (depth > 0);
}

// `write` puts this warp's rows into the result, once the finishers are done with the last.
template <int TILE, class Write>
DEVICE void hand_over(gemm_shared<TILE> &shared, uint32_t *parity, Write write) {
  barrier_wait(shared_address(&shared.result_free), *parity);
  *parity ^= 1;
  write();
  barrier_arrive_as_warp(shared_address(&shared.result_full));
}

template <fo_dtype T, int TILE, bool OVER_ROWS>
DEVICE void deliver(const gemm_problem &problem, gemm_shared<TILE> &shared, const gemm_tile &tile, bool in_fp32,
                    uint32_t *parity, float *sums) {
  bool biased = OVER_ROWS && problem.bias.data && tile.depth > 0;
  if (biased || tile.unsound) add_bias<T, TILE>(problem, tile, biased, sums);
  if (T == FO_F32 || in_fp32) {
    write_in_fp32<TILE, OVER_ROWS>(problem, tile, sums);
  } else if (!OVER_ROWS && problem.out_transposed) {
    hand_over(shared, parity, [&] { round_into<T, TILE, true>(shared.result, sums); });
  } else {
    hand_over(shared, parity, [&] { round_into<T, TILE, false>(shared.result, sums); });
  }
}

// `make(tile, warpgroup, at, parity, sums)` takes a tile's stages, adds them to the zeroed sums and delivers those.
template <int TILE, bool OVER_ROWS, class Make>
DEVICE void for_each_tile(const gemm_problem &problem, gemm_shared<TILE> &shared, bool in_fp32, Make make) {
  int warpgroup = uniform(multiplier_thread() / 128);
  ring_place at = {0, 0};
  uint32_t result_parity = 1;
  for (uint32_t count = 0;; count++) {
    await_stage(shared, at);
    gemm_tile tile = shared.tiles[count % shared.tiles_ahead];
    tile.rows = uniform(tile.rows), tile.depth = uniform(tile.depth), tile.unsound = uniform(tile.unsound);
    if (tile.rows <= warpgroup * BOX) {
      if (tile.rows >= 0) sit_out_tile<TILE, OVER_ROWS>(problem, shared, tile.depth, &at);
      if (!in_fp32) hand_over(shared, &result_parity, [] {});
      if (tile.rows < 0) return;
      continue;
    }
    float sums[TILE / 2];
#pragma unroll
    for (float &sum : sums) sum = 0.0f;
    make(tile, warpgroup, &at, &result_parity, sums);
  }
}

template <fo_dtype T, int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR, bool SPLIT>
DEVICE void multiply_tiles(const gemm_problem &problem, gemm_shared<TILE> &shared) {
  bool in_fp32 = SPLIT || (!OVER_ROWS && problem.out_dtype == FO_F32);
  bool in_segments = !OVER_ROWS && in_fp32 && !problem.rounded_later;
  auto make = [&](const gemm_tile &tile, int warpgroup, ring_place *at, uint32_t *parity, float *sums) {
    int segment = in_segments ? SEGMENT : tile.depth, left = tile.depth;
#pragma unroll 1
    do {
      multiply_tile<T, TILE, OVER_ROWS, RIGHT_K_MAJOR>(problem, shared, warpgroup, min(left, segment), at, sums);
      if (in_segments && tile.depth > SEGMENT)
        set_aside<TILE>(shared.result, sums, left == tile.depth, left <= SEGMENT);
      left -= segment;
    } while (!OVER_ROWS && left > 0);
    deliver<T, TILE, OVER_ROWS>(problem, shared, tile, in_fp32, parity, sums);
  };
  for_each_tile<TILE, OVER_ROWS>(problem, shared, in_fp32, make);
}
