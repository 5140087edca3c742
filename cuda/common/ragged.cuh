// For a launch that serves many flat arrays of any length and alignment, each a job with blocks of its own.
#pragma once

#include "common/packet.cuh"

// `starts` has each job's first block, and every job has one.
DEVICE int job_of_block(const uint32_t *starts, int jobs) {
  int low = 0, high = jobs;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (starts[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// A thread's neighbouring values, of which `count` exist. If they are `whole`, all exist and are aligned.
typedef struct {
  int64_t start;
  int count;
  bool whole;
} piece;

DEVICE piece piece_at(int64_t start, int width, int64_t values, bool aligned) {
  int count = (int)fo_max(0, fo_min(width, values - start));
  return {start, count, aligned && count == width};
}

// WIDTH items of T's size, packed into words. Those that do not exist are zeros.
template <fo_dtype T, int WIDTH>
DEVICE packet<T> load_piece(const void *data, piece at) {
  constexpr int BYTES = packet<T>::item_size;
  const char *address = (const char *)data + at.start * BYTES;
  packet<T> loaded = {};
  if (!at.whole) {
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      if (i >= at.count) continue;
      if constexpr (BYTES == 4) {
        loaded.word[i] = ((const uint32_t *)address)[i];
      } else {
        loaded.word[i / 2] |= (uint32_t)((const uint16_t *)address)[i] << (i % 2 * 16);
      }
    }
  } else if (WIDTH == PACKET) {
    loaded = load_packet<T>(data, at.start);
  } else if (BYTES == 4) {
    uint4 words = *(const uint4 *)address;
    memcpy(loaded.word, &words, sizeof words);
  } else {
    uint2 words = *(const uint2 *)address;
    memcpy(loaded.word, &words, sizeof words);
  }
  static_assert(WIDTH == PACKET || WIDTH == PACKET / 2);
  return loaded;
}

// Of a packet of 16-bit items.
DEVICE uint16_t half_word(const uint32_t *words, int i) {
  return (uint16_t)(words[i / 2] >> (i % 2 * 16));
}

template <fo_dtype T, int WIDTH>
DEVICE void store_piece(void *data, piece at, const packet<T> &stored) {
  constexpr int BYTES = packet<T>::item_size;
  char *address = (char *)data + at.start * BYTES;
  if (!at.whole) {
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
      if (i >= at.count) continue;
      if constexpr (BYTES == 4) {
        ((uint32_t *)address)[i] = stored.word[i];
      } else {
        ((uint16_t *)address)[i] = half_word(stored.word, i);
      }
    }
  } else if (WIDTH == PACKET) {
    store_packet(data, at.start, stored);
  } else if (BYTES == 4) {
    __stwb((uint4 *)address, make_uint4(stored.word[0], stored.word[1], stored.word[2], stored.word[3]));
  } else {
    __stwb((uint2 *)address, make_uint2(stored.word[0], stored.word[1]));
  }
}
