// Writes the transposed copy of a tile of codes, through shared memory.
#pragma once

#include "fp8/patches.cuh"

// Of four words, each a row of four bytes.
static __device__ __forceinline__ void transpose_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t *out) {
  uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  out[0] = __byte_perm(ab_low, cd_low, 0x5410), out[1] = __byte_perm(ab_low, cd_low, 0x7632);
  out[2] = __byte_perm(ab_high, cd_high, 0x5410), out[3] = __byte_perm(ab_high, cd_high, 0x7632);
}

// The transposed tile, a line of 128 bytes for each column. A patch's eight bytes of a line are at slot down ^ across,
// so that the sixteen patches of a row of patches, which are written together, fall in different banks.
typedef struct alignas(16) {
  uint2 slots[CAST_TILE][PATCHES];
} transposed_tile;

static __device__ __forceinline__ void share_transposed(const uint2 *rows, int down, int across,
                                                        transposed_tile &shared) {
  uint32_t upper[PATCH], lower[PATCH];
  transpose_bytes(rows[0].x, rows[1].x, rows[2].x, rows[3].x, upper);
  transpose_bytes(rows[0].y, rows[1].y, rows[2].y, rows[3].y, upper + 4);
  transpose_bytes(rows[4].x, rows[5].x, rows[6].x, rows[7].x, lower);
  transpose_bytes(rows[4].y, rows[5].y, rows[6].y, rows[7].y, lower + 4);
#pragma unroll
  for (int j = 0; j < PATCH; j++) shared.slots[across * PATCH + j][down ^ across] = make_uint2(upper[j], lower[j]);
}

// The same for four rows: the upper or the lower `half` of a patch.
static __device__ __forceinline__ void share_transposed_half(const uint2 *rows, int down, int across, int half,
                                                             transposed_tile &shared) {
  uint32_t columns[PATCH];
  transpose_bytes(rows[0].x, rows[1].x, rows[2].x, rows[3].x, columns);
  transpose_bytes(rows[0].y, rows[1].y, rows[2].y, rows[3].y, columns + 4);
#pragma unroll
  for (int j = 0; j < PATCH; j++) ((uint32_t *)&shared.slots[across * PATCH + j][down ^ across])[half] = columns[j];
}

// Eight neighbouring threads write a whole line.
template <bool WHOLE>
static __device__ __forceinline__ void store_transposed(const fo_tensor &out, const cast_tile &tile,
                                                        const transposed_tile &shared) {
  constexpr int CHUNKS = CAST_TILE / 16, STEP = CAST_THREADS / CHUNKS;
  int chunk = threadIdx.x % CHUNKS, top = threadIdx.x / CHUNKS;
  int count = (int)fo_min(out.shape[2] - tile.place, CAST_TILE) - chunk * 16;
  int lines = count > 0 ? (int)fo_min(out.shape[1] - tile.column, CAST_TILE) : 0;
  uint8_t *to = (uint8_t *)out.data + fo_offset_in_group(&out, tile.group, tile.column + top, tile.place + chunk * 16);
#pragma unroll
  for (int i = 0; i < CAST_TILE / STEP; i++, to += STEP * out.strides[1]) {
    int line = top + i * STEP, across = line / PATCH;
    uint4 bytes = ((const uint4 *)shared.slots[line])[chunk ^ (across / 2)];
    if (across % 2) bytes = make_uint4(bytes.z, bytes.w, bytes.x, bytes.y);
    if (line >= lines) continue;
    if (WHOLE) {
      __stwb((uint4 *)to, bytes);
    } else {
      store_bytes(to, out.strides[2], count, make_uint2(bytes.x, bytes.y));
      store_bytes(to + PATCH * out.strides[2], out.strides[2], count - PATCH, make_uint2(bytes.z, bytes.w));
    }
  }
}
