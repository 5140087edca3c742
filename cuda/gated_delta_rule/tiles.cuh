// Arithmetic on tiles of 64 x 64 16-bit elements, which have one layout in shared memory and in scratch.
//
// Four warps share a tile, and each takes a band of 16 rows. A band in registers is either SUMS floats to a lane or,
// rounded, an operand of WORDS pairs. Element e is in the same place in both, so a product can feed the next.
#pragma once

#include "common/mma.cuh"
#include "common/packet.cuh"

constexpr int TILE = 64, TILE_BYTES = 2 * TILE * TILE, BAND = 16, BANDS = TILE / BAND, TILE_THREADS = BANDS * WARP;
constexpr int SUMS = BAND * TILE / WARP, WORDS = SUMS / 2;

typedef char tile_bytes[TILE_BYTES];

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

DEVICE char *block_memory() {
  extern __shared__ __align__(128) char dynamic_memory[];
  return dynamic_memory;
}

DEVICE int band_id() {
  return (int)(threadIdx.x / WARP % BANDS);
}

// A lane has elements of two rows, its halves.
DEVICE int half_of(int element) {
  return element / 2 % 2;
}

DEVICE int row_of_half(int half) {
  return BAND * band_id() + 8 * half + lane_id() / 4;
}

DEVICE int column_of(int element) {
  return element / 4 * 8 + lane_id() % 4 * 2 + element % 2;
}

// Each 8 x 8 block is 128 adjacent bytes, so a warp stores a word of its operand as one cache line. The blocks of a row
// order their rows differently, which spreads that row over the banks.
DEVICE int packet_offset(int row, int packet) {
  return (row / 8 * 8 + packet) * 128 + (row % 8 ^ packet) * 16;
}

// packet_offset(row + 8 down, packet + across), given packet_offset(row, packet), if the bits of `across` are clear in
// `packet`. In this form the compiler sees that most of an address is a constant, and saves the registers.
DEVICE int moved_offset(int offset, int down, int across) {
  return (offset ^ across * 16) + (8 * down + across) * 128;
}

// The warp's band of the tile, or of its transpose.
template <bool TRANSPOSED>
DEVICE void load_operand(const char *tile, uint32_t *operand) {
  int down = lane_id() / 8 % 2, across = lane_id() / 16, row = lane_id() % 8, band = band_id();
  int first = TRANSPOSED ? packet_offset(8 * across + row, 2 * band + down)
                         : packet_offset(BAND * band + 8 * down + row, across);
  UNROLLED(step, 4) {
    int offset = TRANSPOSED ? moved_offset(first, 2 * step, 0) : moved_offset(first, 0, 2 * step);
    load_matrices<TRANSPOSED>(tile + offset, operand + 4 * step);
  }
}

DEVICE void store_operand(char *tile, const uint32_t *operand) {
  int first = packet_offset(row_of_half(0), 0) + lane_id() % 4 * 4;
  UNROLLED(i, WORDS) {
    *(uint32_t *)(tile + moved_offset(first, i % 2, i / 2)) = operand[i];
  }
}

template <fo_dtype T>
DEVICE float element_of(const uint32_t *operand, int element) {
  return element % 2 ? high_half<T>(operand[element / 2]) : low_half<T>(operand[element / 2]);
}

template <fo_dtype T>
DEVICE void round_sums(const float *sums, uint32_t *operand) {
  UNROLLED(i, WORDS) operand[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

template <fo_dtype T>
DEVICE void store_sums(char *tile, const float *sums) {
  uint32_t operand[WORDS];
  round_sums<T>(sums, operand);
  store_operand(tile, operand);
}

// sums += operand tile, or operand tile^T. An UPPER tile is zero below its diagonal, where whole blocks are skipped.
template <fo_dtype T, bool TRANSPOSED, bool UPPER = false>
DEVICE void multiply(const uint32_t *operand, const char *tile, float *sums) {
  int deeper = lane_id() / 8 % 2, further = lane_id() / 16, row = lane_id() % 8;
  int first = TRANSPOSED ? packet_offset(8 * further + row, deeper) : packet_offset(8 * deeper + row, further);
  UNROLLED(step, 4) {
    UNROLLED(pair, 4) {
      if (UPPER && (TRANSPOSED ? step < pair : pair < step)) continue;
      uint32_t words[4];
      int offset = TRANSPOSED ? moved_offset(first, 2 * pair, 2 * step) : moved_offset(first, 2 * step, 2 * pair);
      load_matrices<!TRANSPOSED>(tile + offset, words);
      UNROLLED(i, 2) multiply_fragments<T>(operand + 4 * step, words + 2 * i, sums + 8 * pair + 4 * i);
    }
  }
}

// The same for the band of another tile.
template <fo_dtype T, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED>
DEVICE void multiply_tiles(const char *left, const char *right, float *sums) {
  uint32_t operand[WORDS];
  load_operand<LEFT_TRANSPOSED>(left, operand);
  multiply<T, RIGHT_TRANSPOSED>(operand, right, sums);
}

// sums += left right^T, for matrices that are `boxes` tiles wide.
template <fo_dtype T>
DEVICE void multiply_rows(const char *left, const char *right, int boxes, float *sums) {
#pragma unroll 1
  for (int box = 0; box < boxes; box++) {
    multiply_tiles<T, false, true>(left + box * TILE_BYTES, right + box * TILE_BYTES, sums);
  }
}

// Adds the lane's part of each half's dot product.
template <fo_dtype T>
DEVICE void add_row_dots(const char *left, const char *right, float *dots) {
  uint32_t a[WORDS], b[WORDS];
  load_operand<false>(left, a);
  load_operand<false>(right, b);
  UNROLLED(e, SUMS) dots[half_of(e)] += element_of<T>(a, e) * element_of<T>(b, e);
}

// The sum of the lanes' parts of a row.
DEVICE float row_total(float part) {
  return sum_of_lanes<4>(part);
}

// Starts a copy from scratch, of a packet for each thread of four warps.
constexpr int ROUND_BYTES = TILE_THREADS * 16;

DEVICE void load_round(char *to, const char *from) {
  uint32_t own = threadIdx.x % TILE_THREADS * 16;
  copy_async(shared_address(to + own), from + own);
}

DEVICE void load_tiles(char *to, const char *from, int count = 1) {
#pragma unroll 1
  for (int tile = 0; tile < count; tile++, to += TILE_BYTES, from += TILE_BYTES) {
    UNROLLED(i, TILE_BYTES / ROUND_BYTES) load_round(to + i * ROUND_BYTES, from + i * ROUND_BYTES);
  }
}

DEVICE void await_tiles() {
  wait_for_copies();
  __syncthreads();
}
