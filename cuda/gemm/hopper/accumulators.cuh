// What the consumer warps do with their accumulators, whose layout is in sm90/wgmma.cuh.
#pragma once

#include "gemm/hopper/epilogue_params.h"
#include "sm90/memory.cuh"

DEVICE int consumer_thread() {
  return threadIdx.x - WARP * SUPPORT_WARPS;
}

// Adds the group's bias. Without `biased` it adds NaN, which is how invalid offsets poison a tile.
template <fo_dtype T, int TILE>
DEVICE void add_bias(const gemm_problem &problem, const gemm_tile &tile, bool biased, float *acc) {
  int column = tile.first_column + 2 * (threadIdx.x % 4), room = problem.width - column;
  constexpr int item = packet<T>::item_size;
  const char *bias = problem.bias + item * column;
  if (biased) bias += item * problem.starts[tile.group];
#pragma unroll
  for (int j = 0; j < TILE / 8; j++) {
    if (j == TILE / 16 && problem.paired) bias += item * (problem.width - TILE / 2), room += TILE / 2;
    if (j % 8 == 0) __syncwarp();  // keeps the compiler from hoisting all the loads, which would spill
    packet<T> pair = {{biased ? 0 : ~0u, biased ? 0 : ~0u}};
    if (biased && 8 * j + 1 < room) {
#pragma unroll
      for (int word = 0; word < item / 2; word++) pair.word[word] = ((const uint32_t *)(bias + 8 * item * j))[word];
    }
    if (item == 2 && biased && 8 * j + 1 == room) pair.word[0] = *(const uint16_t *)(bias + 8 * item * j);
    acc[4 * j] += element(pair, 0), acc[4 * j + 1] += element(pair, 1);
    acc[4 * j + 2] += element(pair, 0), acc[4 * j + 3] += element(pair, 1);
  }
}

template <fo_dtype T, int TILE, bool TRANSPOSED>
DEVICE void round_into(char *result, const float *acc) {
  constexpr int pitch = 2 * (TRANSPOSED ? TILE_ROWS : TILE) + 16;
  int lane = threadIdx.x % WARP, row = consumer_thread() / WARP * 16 + lane / 8 % 2 * 8, column = lane / 16 * 8;
  uint32_t to =
      shared_address(result) + lane % 8 * pitch + (TRANSPOSED ? column * pitch + 2 * row : row * pitch + 2 * column);
#pragma unroll
  for (int j = 0; j < TILE / 16; j++) {
    const float *own = acc + 8 * j;
    stmatrix<TRANSPOSED>(to + 16 * j * (TRANSPOSED ? pitch : 2), pack_pair<T>(own[0], own[1]),
                         pack_pair<T>(own[2], own[3]), pack_pair<T>(own[4], own[5]), pack_pair<T>(own[6], own[7]));
  }
}

// The tensor cores truncate at every addition, by an amount that grows with the accumulator and shows in an fp32
// result. So after every SEGMENT of K, each accumulator's high 16 bits move to shared memory (`result`, which an fp32
// tile does not use) and it continues from the small remainder. The last call adds them back.
enum { SEGMENT = 1024 };

template <int TILE>
DEVICE void carry_high_bits(char *result, float *acc, bool first, bool last) {
  uint4 *own = (uint4 *)result + consumer_thread();
#pragma unroll
  for (int j = 0; j < TILE / 2; j += PACKET, own += WARP * CONSUMER_WARPS) {
    packet<FO_BF16> aside = first ? packet<FO_BF16>{} : load_packet<FO_BF16>(own, 0);
    float leading[PACKET];
#pragma unroll
    for (int i = 0; i < PACKET; i++) {
      float total = acc[j + i] + element(aside, i);
      leading[i] = !last && fabsf(total) < INFINITY ? fo_from_bits(fo_to_bits(total) & 0xffff0000u) : 0.0f;
      acc[j + i] = total - leading[i];
    }
    aside = pack<FO_BF16>(leading);
    *own = {aside.word[0], aside.word[1], aside.word[2], aside.word[3]};
  }
}

// An fp32 tile does not fit in `result`, so the consumers store it from their registers. Only one thread adds to each
// element, and only once, so the atomics are deterministic.
template <int TILE, class Epilogue>
DEVICE void write_in_fp32(const gemm_problem &problem, const Epilogue &epilogue, const gemm_tile &tile,
                          const float *acc) {
  int row = consumer_thread() / WARP * 16 + threadIdx.x % WARP / 4, column = tile.first_column + 2 * (threadIdx.x % 4);
  int64_t down = stores_transposed(epilogue) ? 4 : problem.out.pitch,
          across = stores_transposed(epilogue) ? problem.out.pitch : 4;
  char *to = problem.out.data + (tile.first_row + row) * down + column * across;
  if constexpr (Epilogue::kind == STORE_SPLITS) {
    if (problem.splits > 1) to += tile.first_k / problem.depth * epilogue.split_pitch;
  } else if constexpr (Epilogue::kind == STORE_WEIGHT_GRADIENT) {
    to += 4 * problem.starts[tile.group];
  }
#pragma unroll
  for (int j = 0; j < TILE / 8; j++, to += 8 * across) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      if (row + 8 * lower >= tile.rows || column + 8 * j >= problem.width) continue;
      float *first = (float *)(to + 8 * lower * down), *second = (float *)((char *)first + across);
      float2 pair = {acc[4 * j + 2 * lower], acc[4 * j + 2 * lower + 1]};
      if (accumulates(epilogue) && stores_transposed(epilogue)) {
        atomicAdd(first, pair.x), atomicAdd(second, pair.y);
      } else if (accumulates(epilogue)) {
        atomicAdd((float2 *)first, pair);
      } else if (stores_transposed(epilogue)) {
        *first = pair.x, *second = pair.y;
      } else {
        *(float2 *)first = pair;
      }
    }
  }
}
