// The two multiplying warpgroups, with 64 of a tile's rows each. Lane l of warp w holds rows 16 w + l / 4 and the one
// 8 below; sums[4 j] to sums[4 j + 3] are columns 8 j + 2 (l % 4) and the next, in the first row and then the second.
//
// Each waits for its product before it frees the stage, while the other has the tensor cores. Running half a step
// apart, they also hide each other's hand-over of a finished tile.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"

DEVICE int multiplier_thread() {
  return threadIdx.x - WARP * (1 + FINISHING_WARPS);
}

// Or, where it is not `biased`, adds NaN.
template <fo_dtype T, int TILE>
DEVICE void add_bias(const gemm_problem &problem, const gemm_tile &tile, bool biased, float *sums) {
  int column = tile.first_column + 2 * (threadIdx.x % 4), room = problem.width - column;
  uint32_t otherwise = biased ? 0 : 0x7fff7fffu;
  const char *bias = problem.bias.data + (int64_t)tile.group * problem.bias.pitch + 2 * column;
#pragma unroll
  for (int j = 0; j < TILE / 8; j++) {
    if (j == TILE / 16 && problem.paired) bias += 2 * (problem.width - TILE / 2), room += TILE / 2;
    if (j % 8 == 0) __syncwarp();  // or all the loads come first, and spill
    uint32_t pair = biased && 8 * j < room ? *(const uint32_t *)(bias + 16 * j) : otherwise;
    sums[4 * j] += low_half<T>(pair), sums[4 * j + 1] += high_half<T>(pair);
    sums[4 * j + 2] += low_half<T>(pair), sums[4 * j + 3] += high_half<T>(pair);
  }
}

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

template <fo_dtype T, int TILE, bool TRANSPOSED>
DEVICE void round_into(char *result, const float *sums) {
  constexpr int pitch = 2 * (TRANSPOSED ? TILE_ROWS : TILE) + 16;
  int lane = threadIdx.x % WARP, row = multiplier_thread() / WARP * 16 + lane / 8 % 2 * 8, column = lane / 16 * 8;
  uint32_t to =
      shared_address(result) + lane % 8 * pitch + (TRANSPOSED ? column * pitch + 2 * row : row * pitch + 2 * column);
#pragma unroll
  for (int j = 0; j < TILE / 16; j++) {
    const float *own = sums + 8 * j;
    store_matrices<TRANSPOSED>(to + 16 * j * (TRANSPOSED ? pitch : 2), pack_pair<T>(own[0], own[1]),
                               pack_pair<T>(own[2], own[3]), pack_pair<T>(own[4], own[5]),
                               pack_pair<T>(own[6], own[7]));
  }
}

// An fp32 gradient is too large to hand over, so it goes straight from the registers. Each element is added to once,
// which keeps the atomic addition deterministic.
template <int TILE>
DEVICE void write_in_fp32(const gemm_problem &problem, const gemm_tile &tile, const float *sums) {
  int row = multiplier_thread() / WARP * 16 + threadIdx.x % WARP / 4,
      column = tile.first_column + 2 * (threadIdx.x % 4);
  int64_t down = problem.out_transposed ? 4 : problem.out.pitch,
          across = problem.out_transposed ? problem.out.pitch : 4;
  char *to = problem.out.data + tile.group * problem.out_group_pitch + (tile.first_row + row) * down + column * across;
#pragma unroll
  for (int j = 0; j < TILE / 8; j++, to += 8 * across) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      if (row + 8 * lower >= tile.rows || column + 8 * j >= problem.width) continue;
      float *first = (float *)(to + 8 * lower * down), *second = (float *)((char *)first + across);
      float2 pair = {sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1]};
      if (problem.accumulate && problem.out_transposed) {
        atomicAdd(first, pair.x), atomicAdd(second, pair.y);
      } else if (problem.accumulate) {
        atomicAdd((float2 *)first, pair);
      } else {
        *first = pair.x, *second = pair.y;
      }
    }
  }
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
    if (problem.gather && !(problem.knobs & 1)) fence_for_tensor_cores();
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

template <fo_dtype T, int TILE, bool OVER_ROWS, bool RIGHT_K_MAJOR>
DEVICE void multiply_tiles(const gemm_problem &problem, gemm_shared<TILE> &shared) {
  int warpgroup = uniform(multiplier_thread() / 128);
  bool in_fp32 = !OVER_ROWS && problem.out_in_fp32;
  ring_place at = {0, 0};
  uint32_t result_parity = 1;
  for (uint32_t count = 0;; count++) {
    await_stage(shared, at);
    gemm_tile tile = shared.tiles[count % shared.tiles_ahead];
    int rows = uniform(tile.rows), depth = uniform(tile.depth);
    if (rows <= warpgroup * BOX) {
      if (rows >= 0) sit_out_tile<TILE, OVER_ROWS>(problem, shared, depth, &at);
      if (!in_fp32) hand_over(shared, &result_parity, [] {});
      if (rows < 0) return;
      continue;
    }

    float sums[TILE / 2];
#pragma unroll
    for (float &sum : sums) sum = 0.0f;
    multiply_tile<T, TILE, OVER_ROWS, RIGHT_K_MAJOR>(problem, shared, warpgroup, depth, &at, sums);
    bool biased = OVER_ROWS && problem.bias.data && depth > 0;
    if (biased || uniform(tile.unsound)) add_bias<T, TILE>(problem, tile, biased, sums);
    if (in_fp32) {
      write_in_fp32<TILE>(problem, tile, sums);
    } else if (!OVER_ROWS && problem.out_transposed) {
      hand_over(shared, &result_parity, [&] { round_into<T, TILE, true>(shared.result, sums); });
    } else {
      hand_over(shared, &result_parity, [&] { round_into<T, TILE, false>(shared.result, sums); });
    }
  }
}
