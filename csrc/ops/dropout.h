// y = x where a mask keeps it and else 0, or with `accumulate`, y += that. What is kept is not scaled up.
//
// The mask is never stored. It is a function of `seed` and of an element's row and column, the same on every back
// end: each eight columns take 16 bits apiece of one Philox4x32-10 block (Salmon et al., 2011).
#pragma once

#include "kernel.h"

#define DROPOUT(ARG)               \
  ARG(IN, x, "T", "rows columns")  \
  ARG(IN, seed, "i", "1")          \
  ARG(OUT, y, "T", "rows columns") \
  ARG(REAL, probability, "", "")   \
  ARG(FLAG, accumulate, "", "")
FO_DECLARE(dropout, DROPOUT)

enum { FO_DROPOUT_RUN = 8 };

// An element is dropped if its 16 bits are below this.
static inline uint32_t fo_dropout_threshold(float probability) {
  return (uint32_t)lround(probability * 65536.0);
}

// The draws for the run of columns that `run` counts, two to a word.
FO_INLINE void fo_dropout_draws(const dropout_args *args, int64_t row, int64_t run, uint32_t *words) {
  uint64_t seed = *(const uint64_t *)args->seed.data;
  uint32_t keys[] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
  words[0] = (uint32_t)run, words[1] = (uint32_t)row, words[2] = (uint32_t)(row >> 32), words[3] = 0;
  for (int round = 0; round < 10; round++) {
    uint64_t first = UINT64_C(0xD2511F53) * words[0], second = UINT64_C(0xCD9E8D57) * words[2];
    words[0] = (uint32_t)(second >> 32) ^ words[1] ^ keys[0], words[1] = (uint32_t)second;
    words[2] = (uint32_t)(first >> 32) ^ words[3] ^ keys[1], words[3] = (uint32_t)first;
    keys[0] += 0x9E3779B9u, keys[1] += 0xBB67AE85u;
  }
}

FO_INLINE bool fo_is_kept(const uint32_t *words, int i, uint32_t threshold) {
  return (words[i / 2] >> (i % 2 * 16) & 0xffffu) >= threshold;
}
