// Brings the operands of the portable GEMM into shared memory.
//
// A stage holds 64 bytes of depth, the summed dimension, for each of a tile's 128 rows or columns. It keeps the order
// of the operand's memory, as lines of neighbouring elements: along the depth if "depth-major", and else across it.
#pragma once

#include "common/mma.cuh"
#include "ops/grouped_linear.h"

enum { TILE = 128, TILE_THREADS = 128, DEPTH_BYTES = 64, CHUNK_BYTES = 16 };
enum { OPERAND_BYTES = TILE * (DEPTH_BYTES + CHUNK_BYTES) };

typedef struct {
  fo_tensor lines;  // [lines, elements]
  fo_tensor index;  // picks lines
  bool depth_major;
  bool aligned;  // every line is dense and starts on 16 bytes
} gemm_operand;

template <fo_dtype T, bool DEPTH_MAJOR>
struct stage_layout {
  static constexpr int item = T == FO_F32 ? 4 : T == FO_BYTE ? 1 : 2, depth = DEPTH_BYTES / item;
  static constexpr int lines = DEPTH_MAJOR ? TILE : depth, line_bytes = DEPTH_MAJOR ? DEPTH_BYTES : TILE * item;
  // The padding puts the lines that a warp reads together in different banks.
  static constexpr int pitch = line_bytes + (DEPTH_MAJOR ? CHUNK_BYTES : 8 * item);
  static_assert(lines * pitch <= OPERAND_BYTES);

  static __device__ __forceinline__ int offset(int across, int k) {
    return DEPTH_MAJOR ? across * pitch + k * item : k * pitch + across * item;
  }
};

typedef struct {
  int64_t first, end;
} index_range;

// A thread's share of the loads: a 16-byte chunk at the same place in each of four lines.
template <fo_dtype T, bool DEPTH_MAJOR>
struct stage_loader {
  typedef stage_layout<T, DEPTH_MAJOR> layout;
  static constexpr int item = layout::item, chunk = CHUNK_BYTES / item, line_chunks = layout::line_bytes / CHUNK_BYTES;
  static constexpr int line_step = TILE_THREADS / line_chunks, chunks = layout::lines / line_step;

  const char *data;  // the thread's place in line 0
  int64_t line, lines_left, elements_left;
  int64_t line_offset[chunks];  // in bytes
  bool present[chunks], aligned;

  __device__ __forceinline__ stage_loader(const gemm_operand &operand, int64_t start, index_range across,
                                          index_range depth) {
    index_range lines = DEPTH_MAJOR ? across : depth, elements = DEPTH_MAJOR ? depth : across;
    int64_t element = elements.first + threadIdx.x % line_chunks * chunk;
    data = (const char *)operand.lines.data + (start + element * operand.lines.strides[1]) * item;
    line = lines.first + threadIdx.x / line_chunks;
    lines_left = lines.end - line;
    elements_left = elements.end - element;
    aligned = operand.aligned && elements.first % chunk == 0;  // a group of a transposed operand starts anywhere
    if (DEPTH_MAJOR) find_lines(operand);
  }

  __device__ __forceinline__ void find_lines(const gemm_operand &operand) {
    int64_t found[chunks];
#pragma unroll
    for (int i = 0; i < chunks; i++) found[i] = i * line_step < lines_left ? line + i * line_step : -1;
    if (fo_given(&operand.index)) {
#pragma unroll
      for (int i = 0; i < chunks; i++) {
        if (found[i] >= 0) found[i] = fo_indexed_row(&operand.lines, &operand.index, found[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < chunks; i++) {
      present[i] = found[i] >= 0;
      line_offset[i] = found[i] * (operand.lines.strides[0] * item);
    }
  }

  static __device__ __forceinline__ uint4 read_elements(const char *from, int64_t stride, int count) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < chunk; i++) {
      if (i >= count) continue;
      uint32_t bits = item == 4   ? ((const uint32_t *)from)[i * stride]
                      : item == 2 ? ((const uint16_t *)from)[i * stride]
                                  : ((const uint8_t *)from)[i * stride];
      words[i * item / 4] |= bits << (i * item % 4 * 8);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
  }

  // Whatever lies outside the ranges becomes zero, so that no NaN of a neighbouring group is multiplied.
  __device__ __forceinline__ void load_next(const gemm_operand &operand, char *stage) {
    if (!DEPTH_MAJOR) find_lines(operand);
    char *to = stage + threadIdx.x / line_chunks * layout::pitch + threadIdx.x % line_chunks * CHUNK_BYTES;
    int count = (int)fo_max(0, fo_min(chunk, elements_left));
    if (aligned && count % chunk == 0) {  // A copy of part of a chunk counts as a read of all of it.
#pragma unroll
      for (int i = 0; i < chunks; i++) {
        copy_async(shared_address(to + i * line_step * layout::pitch), data + line_offset[i],
                   present[i] ? count * item : 0);
      }
    } else {
      uint4 values[chunks];
#pragma unroll
      for (int i = 0; i < chunks; i++) {
        values[i] = read_elements(data + line_offset[i], operand.lines.strides[1], present[i] ? count : 0);
      }
#pragma unroll
      for (int i = 0; i < chunks; i++) *(uint4 *)(to + i * line_step * layout::pitch) = values[i];
    }
    if (DEPTH_MAJOR) {
      data += operand.lines.strides[1] * DEPTH_BYTES, elements_left -= layout::depth;
    } else {
      line += layout::depth, lines_left -= layout::depth;
    }
  }
};
