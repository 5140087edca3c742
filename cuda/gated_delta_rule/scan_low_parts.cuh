// What a scan adds in a split chunk. Shared memory has no room for the low parts of T and P, so each warp reads them
// from scratch. No product is running when a function here returns.
#pragma once

#include "gated_delta_rule/scan_block.cuh"

// The low parts of this step's chunk, and T's in the next step's.
typedef struct {
  head_tiles own;
  const char *next_low_t;
} low_parts;

// Keys that are alike tend to stay so. P's tile follows T's, and each thread takes a cache line.
DEVICE void prefetch_next(const low_parts &low) {
  prefetch_to_l1(low.next_low_t + threadIdx.x * (2 * TILE_BYTES / TILE_THREADS));
}

// An UPPER tile, in the form of `multiply_block`.
typedef uint32_t upper_blocks[BANDS][BANDS][4];

template <int FORM>
DEVICE void load_upper_blocks(const char *tile, upper_blocks blocks) {
  UNROLLED(band, BANDS) UNROLLED(across, BANDS) UNROLLED(i, 4) {
    int down = FORM & RIGHT_TRANSPOSED ? i / 2 : i % 2, further = FORM & RIGHT_TRANSPOSED ? i % 2 : i / 2;
    const char *matrix = tile + packet_offset<IN_BLOCKS>(BAND * band + 8 * down, 2 * across + further);
    if (across >= band) blocks[band][across][i] = ((const uint32_t *)matrix)[lane_id()];
  }
}

// sums += operand blocks.
template <fo_dtype T, int FORM>
DEVICE void multiply_upper_blocks(const uint32_t *operand, upper_blocks blocks, float *sums) {
  UNROLLED(band, BANDS) UNROLLED(across, BANDS) {
    if (across < band) continue;
    uint32_t *words = blocks[band][across];
    if (!(FORM & RIGHT_TRANSPOSED)) UNROLLED(i, 4) words[i] = transpose_matrix(words[i]);
    int step = FORM & RIGHT_TRANSPOSED ? across : band, pair = FORM & RIGHT_TRANSPOSED ? band : across;
    multiply_block<T>(operand + 4 * step, words, sums + 8 * pair);
  }
}

// sums += what left right lost when both were rounded.
template <fo_dtype T, bool WGMMA>
DEVICE void add_low_products(const float *left, const char *right, const char *low_right, float *sums) {
  upper_blocks blocks;
  uint32_t operand[WORDS];
  load_upper_blocks<IN_BLOCKS>(low_right, blocks);
  round_low_parts<T>(left, operand);
  start_product<T, WGMMA, UPPER>(operand, right, sums);
  finish_products<WGMMA>(sums);
  round_sums<T>(left, operand);
  multiply_upper_blocks<T, IN_BLOCKS>(operand, blocks, sums);
}

// Likewise, for weights that are `values` times a note.
template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void add_low_parts_to_state(float (*state)[SUMS], const float *values, const note factors,
                                   const tile_bytes *rows) {
  float weights[SUMS];
  uint32_t operand[WORDS];
  UNROLLED(e, SUMS) weights[e] = values[e] * note_of_column(factors, e);
  round_low_parts<T>(weights, operand);
  UNROLLED(box, BOXES) start_product<T, WGMMA, IN_BLOCKS>(operand, rows[box], state[box]);
  UNROLLED(box, BOXES) finish_products<WGMMA>(state[box]);
}

// U came from X and T rounded, and Y and the state will come from U rounded. `y` is null in backward.
template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void add_low_parts_forward(float (*state)[SUMS], const scan_stage<BOXES> &stage, const low_parts &low,
                                  const float *x, float *u, float *y) {
  add_low_products<T, WGMMA>(x, stage.t, low.own.low_t, u);
  if (y) {
    add_low_products<T, WGMMA>(u, stage.p, low.own.low_p, y);
  } else {
    store_low_parts<T>(low.own.low_u, u);
  }
  prefetch_next(low);
  add_low_parts_to_state<T, WGMMA, BOXES>(state, u, stage.notes[TO], stage.k);
}

// Z came from X and T rounded, and X from P rounded.
template <fo_dtype T, bool WGMMA, int BOXES>
DEVICE void add_low_parts_back(float (*dstate)[SUMS], const scan_stage<BOXES> &stage, const low_parts &low,
                               const float *x, float *z) {
  upper_blocks blocks;
  uint32_t operand[WORDS], dy[WORDS], low_x[WORDS];
  float values[SUMS];
  load_upper_blocks<RIGHT_TRANSPOSED>(low.own.low_p, blocks);
  load_operand<IN_ROWS | TRANSPOSED>(stage.given, dy);
  UNROLLED(box, BOXES) finish_products<WGMMA>(dstate[box]);
  UNROLLED(e, SUMS) values[e] = element_of<T>(dy, e);
  add_low_parts_to_state<T, WGMMA, BOXES>(dstate, values, stage.notes[FROM], stage.q);
  round_sums<T>(x, operand);
  UNROLLED(e, SUMS) values[e] = x[e] - element_of<T>(operand, e);
  multiply_upper_blocks<T, RIGHT_TRANSPOSED>(dy, blocks, values);
  load_upper_blocks<RIGHT_TRANSPOSED>(low.own.low_t, blocks);
  round_sums<T>(values, low_x);
  start_product<T, WGMMA, RIGHT_TRANSPOSED | UPPER>(low_x, stage.t, z);
  finish_products<WGMMA>(z);
  multiply_upper_blocks<T, RIGHT_TRANSPOSED>(operand, blocks, z);
  store_low_parts<T>(low.own.low_z, z);
  prefetch_next(low);
  add_low_parts_to_state<T, WGMMA, BOXES>(dstate, z, stage.notes[ERASED], stage.k);
}
