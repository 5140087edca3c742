// Tiles of 64 x 64 16-bit elements, in registers, shared memory and scratch.
//
// Four warps share a tile, and each takes a band of 16 rows. A band in registers is either SUMS floats to a lane or,
// rounded, an operand of WORDS pairs. Element e is in the same place in both, so a product can feed the next.
#pragma once

#include "common/mma.cuh"
#include "common/packet.cuh"
#include "sm90/tma.cuh"

constexpr int TILE = 64, TILE_BYTES = 2 * TILE * TILE, BAND = 16, BANDS = TILE / BAND, TILE_THREADS = BANDS * WARP;
constexpr int SUMS = BAND * TILE / WARP, WORDS = SUMS / 2;

typedef char tile_bytes[TILE_BYTES];

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

DEVICE char *block_memory() {
  extern __shared__ __align__(1024) char dynamic_memory[];  // the swizzle's period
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

// Bits of a FORM, which says how a tile is laid out and how it is read.
//
// Each 8 x 8 block of a tile is 128 adjacent bytes, in shared memory as in scratch, so a warp stores a word of its
// operand as one cache line. A copy is slow unless it keeps lines whole, so the caller's arrays go through tiles that
// are IN_ROWS instead, with the swizzle that wgmma expects. A band has the same 2 KiB in both.
enum { IN_BLOCKS = 0, IN_ROWS = 1, TRANSPOSED = 2 };

template <int FORM>
DEVICE int packet_offset(int row, int packet) {
  return FORM & IN_ROWS ? row * 128 + (row % 8 ^ packet) * 16 : (row / 8 * 8 + packet) * 128 + row % 8 * 16;
}

// packet_offset(row + 8 down, packet + across), given packet_offset(row, packet), if the bits of `across` are clear in
// `packet`. In this form the compiler sees that most of an address is a constant, and saves the registers.
template <int FORM>
DEVICE int moved_offset(int offset, int down, int across) {
  return (FORM & IN_ROWS ? offset ^ across * 16 : offset + across * 128) + down * 1024;
}

// The warp's band.
template <int FORM>
DEVICE void load_operand(const char *tile, uint32_t *operand) {
  int down = lane_id() / 8 % 2, across = lane_id() / 16, row = lane_id() % 8, band = band_id();
  int first = FORM & TRANSPOSED ? packet_offset<FORM>(8 * across + row, 2 * band + down)
                                : packet_offset<FORM>(BAND * band + 8 * down + row, across);
  UNROLLED(step, 4) {
    int offset = FORM & TRANSPOSED ? moved_offset<FORM>(first, 2 * step, 0) : moved_offset<FORM>(first, 0, 2 * step);
    load_matrices<(FORM & TRANSPOSED) != 0>(tile + offset, operand + 4 * step);
  }
}

// Where word i of the lane's operand goes. If TRANSPOSED, that is after the warp has transposed the word.
template <int FORM = IN_BLOCKS>
DEVICE uint32_t &word_in(char *tile, int i) {
  int first =
      FORM & TRANSPOSED ? packet_offset<FORM>(lane_id() / 4, 2 * band_id()) : packet_offset<FORM>(row_of_half(0), 0);
  int down = FORM & TRANSPOSED ? i / 2 : i % 2, across = FORM & TRANSPOSED ? i % 2 : i / 2;
  return *(uint32_t *)(tile + moved_offset<FORM>(first + lane_id() % 4 * 4, down, across));
}

template <int FORM = IN_BLOCKS>
DEVICE void store_operand(char *tile, const uint32_t *operand) {
  UNROLLED(i, WORDS) word_in<FORM>(tile, i) = FORM & TRANSPOSED ? transpose_matrix(operand[i]) : operand[i];
}

template <fo_dtype T>
DEVICE float element_of(const uint32_t *operand, int element) {
  return element % 2 ? high_half<T>(operand[element / 2]) : low_half<T>(operand[element / 2]);
}

template <fo_dtype T>
DEVICE void round_sums(const float *sums, uint32_t *operand) {
  UNROLLED(i, WORDS) operand[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

// What rounding two numbers loses.
template <fo_dtype T>
DEVICE uint32_t pack_low_parts(float first, float second) {
  uint32_t rounded = pack_pair<T>(first, second);
  return pack_pair<T>(first - low_half<T>(rounded), second - high_half<T>(rounded));
}

template <fo_dtype T>
DEVICE void round_low_parts(const float *sums, uint32_t *operand) {
  UNROLLED(i, WORDS) operand[i] = pack_low_parts<T>(sums[2 * i], sums[2 * i + 1]);
}

template <fo_dtype T>
DEVICE void store_low_parts(char *tile, const float *sums) {
  UNROLLED(i, WORDS) word_in(tile, i) = pack_low_parts<T>(sums[2 * i], sums[2 * i + 1]);
}

template <fo_dtype T, int FORM = IN_BLOCKS>
DEVICE void store_sums(char *tile, const float *sums) {
  uint32_t operand[WORDS];
  round_sums<T>(sums, operand);
  store_operand<FORM>(tile, operand);
}

// Adds the lane's part of each half's dot product.
template <fo_dtype T, int LEFT, int RIGHT = LEFT>
DEVICE void add_row_dots(const char *left, const char *right, float *dots) {
  uint32_t a[WORDS], b[WORDS];
  load_operand<LEFT>(left, a);
  load_operand<RIGHT>(right, b);
  UNROLLED(e, SUMS) dots[half_of(e)] += element_of<T>(a, e) * element_of<T>(b, e);
}

// The sum of the lanes' parts of a row.
DEVICE float row_total(float part) {
  return sum_of_lanes<4>(part);
}

// Starts a copy from scratch, of a packet for each thread of four warps.
constexpr int ROUND_BYTES = TILE_THREADS * 16;

DEVICE void load_round(void *to, const void *from) {
  uint32_t own = threadIdx.x % TILE_THREADS * 16;
  copy_async(shared_address(to) + own, (const char *)from + own);
}

DEVICE void load_tiles(char *to, const char *from, int count = 1) {
#pragma unroll 1
  for (int tile = 0; tile < count; tile++, to += TILE_BYTES, from += TILE_BYTES) {
    UNROLLED(i, TILE_BYTES / ROUND_BYTES) load_round(to + i * ROUND_BYTES, from + i * ROUND_BYTES);
  }
}

// Comes between a thread's writes to shared memory and the barrier after which wgmma may read them.
DEVICE void show_to_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_proxy_async();
#endif
}

DEVICE void await_tiles() {
  wait_for_copies();
  show_to_wgmma();
  __syncthreads();
}
