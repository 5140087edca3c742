// Loads, converts and stores the rows of a thread's patch. Where an array is `whole`, as `in_pieces` decides, a row
// takes one access; elsewhere it goes an element at a time. A row of eight codes is a uint2.
#pragma once

#include "fp8/tiles.cuh"

typedef packet<FO_F32> wide_row;

// What lies outside the group or the array becomes zeros. A whole warp calls this. Each eight neighbouring lanes must
// have the same rows, and find one each.
template <fo_dtype T>
static __device__ __forceinline__ void load_patch(const fo_cast_rows &from, const cast_tiling &tiling,
                                                  const cast_patch &patch, bool whole, packet<T> *rows) {
  constexpr int ITEM = packet<T>::item_size;
  const fo_tensor &values = from.values;
  int lane = threadIdx.x % WARP, own = lane % PATCH, count = columns_within(values, patch);
  int64_t found = own < patch.height ? fo_cast_row(&from, patch.row + own) : -1;
  int64_t own_bytes = (tiling.starts[patch.group] + found * values.strides[1]) * ITEM;
  unsigned present = __ballot_sync(ALL_LANES, found >= 0) >> (lane - own);
  if (count == 0) present = 0;
  const char *start = (const char *)values.data + patch.column * (whole ? 1 : values.strides[2]) * ITEM;
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    const char *row = start + __shfl_sync(ALL_LANES, own_bytes, i, PATCH);
    rows[i] = {};
    if (!(present >> i & 1)) continue;
    if (whole) {
      rows[i] = load_packet<T>(row, 0);
      continue;
    }
#pragma unroll
    for (int j = 0; j < PATCH; j++, row += values.strides[2] * ITEM) {
      if (j >= count) continue;
      uint32_t bits = T == FO_F32 ? *(const uint32_t *)row : *(const uint16_t *)row;
      rows[i].word[j * ITEM / 4] |= bits << j * ITEM % 4 * 8;
    }
  }
}

static __device__ __noinline__ uint2 load_bytes(const uint8_t *from, int64_t stride, int count) {
  uint32_t words[2] = {};
#pragma unroll
  for (int j = 0; j < PATCH; j++) {
    if (j < count) words[j / 4] |= (uint32_t)from[j * stride] << j % 4 * 8;
  }
  return make_uint2(words[0], words[1]);
}

static __device__ __forceinline__ void load_code_patch(const fo_tensor &codes, const cast_tiling &tiling,
                                                       const cast_patch &patch, bool whole, uint2 *rows) {
  int count = columns_within(codes, patch);
  const uint8_t *from =
      (const uint8_t *)codes.data + tiling.starts[patch.group] + fo_offset_in_group(&codes, 0, patch.row, patch.column);
#pragma unroll
  for (int i = 0; i < PATCH; i++, from += codes.strides[1]) {
    rows[i] = make_uint2(0, 0);
    if (i < patch.height && count > 0)
      rows[i] = whole ? *(const uint2 *)from : load_bytes(from, codes.strides[2], count);
  }
}

static __device__ __noinline__ void store_bytes(uint8_t *to, int64_t stride, int count, uint2 row) {
#pragma unroll
  for (int j = 0; j < PATCH; j++) {
    if (j < count) to[j * stride] = (uint8_t)((j < 4 ? row.x : row.y) >> j % 4 * 8);
  }
}

template <int ROWS = PATCH>
static __device__ __forceinline__ void store_code_patch(const fo_tensor &codes, const cast_patch &patch, bool whole,
                                                        const uint2 *rows) {
  int count = columns_within(codes, patch), height = count > 0 ? patch.height : 0;
  uint8_t *to = (uint8_t *)codes.data + fo_offset_in_group(&codes, patch.group, patch.row, patch.column);
#pragma unroll
  for (int i = 0; i < ROWS; i++, to += codes.strides[1]) {
    if (i >= height) continue;
    if (whole) {
      __stwb((uint2 *)to, rows[i]);
    } else {
      store_bytes(to, codes.strides[2], count, rows[i]);
    }
  }
}

// Row `i` of the patch, if there is one.
static __device__ __forceinline__ void store_values(const fo_tensor &tensor, const cast_patch &patch, int i, bool whole,
                                                    const float *values) {
  int count = columns_within(tensor, patch);
  int64_t offset = fo_offset_in_group(&tensor, patch.group, patch.row + i, patch.column);
  if (i >= patch.height || count == 0) return;
  if (!whole) {
#pragma unroll
    for (int j = 0; j < PATCH; j++) {
      if (j < count) fo_store(&tensor, offset + j * tensor.strides[2], values[j]);
    }
  } else if (tensor.dtype == FO_BF16) {
    store_packet(tensor.data, offset, pack<FO_BF16>(values));
  } else if (tensor.dtype == FO_F16) {
    store_packet(tensor.data, offset, pack<FO_F16>(values));
  } else {
    store_packet(tensor.data, offset, pack<FO_F32>(values));
  }
}

// As fp32's bits. Narrow values are compared in pairs, as they are stored.
template <int ROWS, fo_dtype T>
static __device__ __forceinline__ uint32_t amax_bits(const packet<T> *rows) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < ROWS * packet<T>::words; i++) {
    uint32_t word = rows[i / packet<T>::words].word[i % packet<T>::words];
    bits = T == FO_F32 ? fo_max_bits(bits, word & 0x7fffffffu) : __vmaxu2(bits, word & 0x7fff7fffu);
  }
  return T == FO_F32 ? bits : fo_magnitude_bits(low_half<T>(fo_max_bits(bits & 0xffffu, bits >> 16)));
}

template <fo_dtype T>
static __device__ __forceinline__ wide_row scaled(const packet<T> &row, float scale) {
  wide_row result;
#pragma unroll
  for (int j = 0; j < PATCH; j++) result.word[j] = fo_to_bits(__fmul_rn(element(row, j), scale));
  return result;
}

static __device__ __forceinline__ uint2 encode_row(int format, const wide_row &row) {
  uint32_t pairs[PATCH / 2];
#pragma unroll
  for (int j = 0; j < PATCH / 2; j++) pairs[j] = fo_to_fp8_pair(format, element(row, 2 * j), element(row, 2 * j + 1));
  return make_uint2(__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410));
}
