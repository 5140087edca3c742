// What the multiplying warps do with their sums. Lane l of warp w holds rows 16 w + l / 4 and the one 8 below;
// sums[4 j] to sums[4 j + 3] are columns 8 j + 2 (l % 4) and the next, in the first row and then the second.
#pragma once

#include "gemm/hopper/problem.cuh"
#include "gemm/hopper/ptx.cuh"

DEVICE int multiplier_thread() {
  return threadIdx.x - WARP * SERVING_WARPS;
}

// Adds the group's bias. A tile that is not `biased` comes here only for its bad offsets, and gets NaN.
template <fo_dtype T, int TILE>
DEVICE void add_bias(const gemm_problem &problem, const gemm_tile &tile, bool biased, float *sums) {
  int column = tile.first_column + 2 * (threadIdx.x % 4), room = problem.width - column;
  constexpr int item = packet<T>::item_size;
  const char *bias = problem.bias.data + item * column;
  if (biased) bias += number_of(problem.bias_numbers, tile.group) * problem.bias.pitch;
#pragma unroll
  for (int j = 0; j < TILE / 8; j++) {
    if (j == TILE / 16 && problem.paired) bias += item * (problem.width - TILE / 2), room += TILE / 2;
    if (j % 8 == 0) __syncwarp();  // or all the loads come first, and spill
    packet<T> pair = {{biased ? 0 : ~0u, biased ? 0 : ~0u}};
    if (biased && 8 * j + 1 < room) {
#pragma unroll
      for (int word = 0; word < item / 2; word++) pair.word[word] = ((const uint32_t *)(bias + 8 * item * j))[word];
    }
    if (item == 2 && biased && 8 * j + 1 == room) pair.word[0] = *(const uint16_t *)(bias + 8 * item * j);
    sums[4 * j] += element(pair, 0), sums[4 * j + 1] += element(pair, 1);
    sums[4 * j + 2] += element(pair, 0), sums[4 * j + 3] += element(pair, 1);
  }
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

// The tensor cores cut off a sum's low bits at every addition, which shows in an fp32 result once the sum is long.
// So every SEGMENT of K, a sum's leading 16 bits move to the unused `result`, and it goes on from the small remainder.
enum { SEGMENT = 1024 };

template <int TILE>
DEVICE void set_aside(char *result, float *sums, bool first, bool last) {
  uint4 *own = (uint4 *)result + multiplier_thread();
#pragma unroll
  for (int j = 0; j < TILE / 2; j += PACKET, own += WARP * MULTIPLYING_WARPS) {
    packet<FO_BF16> aside = first ? packet<FO_BF16>{} : load_packet<FO_BF16>(own, 0);
    float leading[PACKET];
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float total = sums[j + i] + element(aside, i);
      leading[i] = !last && fabsf(total) < INFINITY ? fo_from_bits(fo_to_bits(total) & 0xffff0000u) : 0.0f;
      sums[j + i] = total - leading[i];
    }
    aside = pack<FO_BF16>(leading);
    *own = {aside.word[0], aside.word[1], aside.word[2], aside.word[3]};
  }
}

// An fp32 result is too large to hand over, so it goes straight from the registers. Each element is added to once,
// which keeps the atomic addition deterministic.
template <int TILE, bool OVER_ROWS>
DEVICE void write_in_fp32(const gemm_problem &problem, const gemm_tile &tile, const float *sums) {
  int row = multiplier_thread() / WARP * 16 + threadIdx.x % WARP / 4,
      column = tile.first_column + 2 * (threadIdx.x % 4);
  int64_t down = problem.out_transposed ? 4 : problem.out.pitch,
          across = problem.out_transposed ? problem.out.pitch : 4;
  char *to = problem.out.data + (tile.first_row + row) * down + column * across;
  if (OVER_ROWS && problem.splits > 1) to += tile.first_k / problem.depth * problem.out_group_pitch;
  if (!OVER_ROWS) to += number_of(problem.weight_numbers, tile.group) * problem.out_group_pitch;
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
      } else if (problem.out_transposed) {
        *first = pair.x, *second = pair.y;
      } else {
        *(float2 *)first = pair;
      }
    }
  }
}
