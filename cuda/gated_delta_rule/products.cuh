// Products of tiles. With WGMMA, which needs Hopper, one runs beside the code between `start_product` and
// `finish_products`, which must leave its sums alone. Otherwise it is done when `start_product` returns.
#pragma once

#include "gated_delta_rule/tiles.cuh"
#include "sm90/wgmma.cuh"

// A product's FORM is that of its left tile, and these bits for the right one, which is IN_BLOCKS. An UPPER tile is
// zero below its diagonal, where whole blocks may be skipped.
enum { RIGHT_TRANSPOSED = 4, UPPER = 8 };

// The 16 x 16 block that is `step` deep and `pair` across, in the form of `multiply_block`.
template <bool ALONG_ROWS>
DEVICE void load_block(const char *tile, int step, int pair, uint32_t *words) {
  int deeper = lane_id() / 8 % 2, further = lane_id() / 16, row = lane_id() % 8;
  int offset = ALONG_ROWS
                   ? moved_offset<IN_BLOCKS>(packet_offset<IN_BLOCKS>(8 * further + row, deeper), 2 * pair, 2 * step)
                   : moved_offset<IN_BLOCKS>(packet_offset<IN_BLOCKS>(8 * deeper + row, further), 2 * step, 2 * pair);
  load_matrices<!ALONG_ROWS>(tile + offset, words);
}

template <fo_dtype T>
DEVICE void multiply_block(const uint32_t *left, const uint32_t *right, float *sums) {
  UNROLLED(i, 2) multiply_fragments<T>(left, right + 2 * i, sums + 4 * i);
}

// Of 16 of a tile's depth, which runs along its rows or down its columns.
DEVICE uint64_t step_descriptor(const char *tile, bool in_rows, bool along_rows, int step) {
  uint32_t address = shared_address(tile);
  if (in_rows) return wgmma_descriptor(address) + step * (along_rows ? 32 : 2048) / 16;
  uint32_t deeper = along_rows ? 128 : 1024, further = along_rows ? 1024 : 128;
  return wgmma_descriptor_of_blocks(address, deeper, further) + 2 * step * deeper / 16;
}

// sums += operand right, or with `is_first` sums = operand right.
template <fo_dtype T, bool WGMMA, int FORM>
DEVICE void start_product(uint32_t *operand, const char *right, float *sums, bool is_first = false) {
  constexpr bool ALONG_ROWS = FORM & RIGHT_TRANSPOSED;
  if constexpr (WGMMA) {
    fence_operand<TILE>(operand);
    wgmma_begin<TILE>(sums);
    UNROLLED(step, 4) {
      uint64_t descriptor = step_descriptor(right, false, ALONG_ROWS, step);
      if (is_first && step == 0) {
        wgmma_from_registers<T, TILE, ALONG_ROWS, false>(sums, operand, descriptor);
      } else {
        wgmma_from_registers<T, TILE, ALONG_ROWS>(sums, operand + 4 * step, descriptor);
      }
    }
    wgmma_commit();
  } else {
    if (is_first) UNROLLED(e, SUMS) sums[e] = 0;
    UNROLLED(step, 4) {
      UNROLLED(pair, 4) {
        if (FORM & UPPER && (ALONG_ROWS ? step < pair : pair < step)) continue;
        uint32_t words[4];
        load_block<ALONG_ROWS>(right, step, pair, words);
        multiply_block<T>(operand + 4 * step, words, sums + 8 * pair);
      }
    }
  }
}

// sums += left right.
template <fo_dtype T, bool WGMMA, int FORM>
DEVICE void start_product(const char *left, const char *right, float *sums) {
  constexpr bool LEFT_ALONG = !(FORM & TRANSPOSED), RIGHT_ALONG = FORM & RIGHT_TRANSPOSED;
  if constexpr (WGMMA) {
    wgmma_begin<TILE>(sums);
    UNROLLED(step, 4) {
      wgmma_16bit<T, TILE, LEFT_ALONG, RIGHT_ALONG>(sums, step_descriptor(left, FORM & IN_ROWS, LEFT_ALONG, step),
                                                    step_descriptor(right, false, RIGHT_ALONG, step));
    }
    wgmma_commit();
  } else {
    uint32_t operand[WORDS];
    load_operand<FORM>(left, operand);
    start_product<T, false, FORM>(operand, right, sums);
  }
}

// Waits for all but the LATER products that were started last. Name the sums that are to be used.
template <bool WGMMA, int LATER = 0, class... Sums>
DEVICE void finish_products(Sums *...sums) {
  if constexpr (WGMMA) {
    wgmma_wait<LATER>();
    (fence_accumulators<TILE>(sums), ...);
  }
}

// sums = left right^T, for matrices that are `boxes` tiles wide.
template <fo_dtype T, bool WGMMA>
DEVICE void multiply_rows(const char *left, const char *right, int boxes, float *sums) {
  UNROLLED(e, SUMS) sums[e] = 0;
#pragma unroll 1
  for (int box = 0; box < boxes; box++) {
    start_product<T, WGMMA, RIGHT_TRANSPOSED>(left + box * TILE_BYTES, right + box * TILE_BYTES, sums);
    finish_products<WGMMA>(sums);
  }
}

// Whether this pass of the compiler can make a kernel's body.
constexpr DEVICE bool can_compile([[maybe_unused]] bool wgmma) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return true;
#else
  return !wgmma;
#endif
}
