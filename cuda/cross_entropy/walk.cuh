// How the blockDim.x threads of a row divide it. Its aligned middle goes in packets. What lies before and after, and
// the packet that holds the label, go as loose elements, so the packets' code tests for neither an end nor a label.
#pragma once

#include "common/packet.cuh"

static constexpr uint32_t NO_COLUMN = UINT32_MAX;

template <fo_dtype T>
struct row_memory {
  char *start;
  int64_t stride;

  __device__ row_memory(const fo_tensor &matrix, int64_t row)
      : start((char *)matrix.data + fo_row_offset(&matrix, row) * packet<T>::item_size), stride(matrix.strides[1]) {}

  // The element is kept as raw bits, since converting it here would stall the thread until the load returns.
  __device__ uint32_t load_bits(uint32_t column) const {
    return T == FO_F32 ? ((const uint32_t *)start)[column * stride] : ((const uint16_t *)start)[column * stride];
  }

  static __device__ float widen(uint32_t bits) {
    return T == FO_F32 ? fo_from_bits(bits) : low_half<T>(bits);
  }

  __device__ void store(uint32_t column, float value) const {
    fo_tensor typed = {start, T};
    fo_store(&typed, column * stride, value);
  }
};

struct row_split {
  uint32_t classes, head, packets;
  uint32_t label_packet;  // NO_COLUMN where no packet holds the label

  __device__ uint32_t loose_count() const {
    return classes - packets * PACKET + (label_packet == NO_COLUMN ? 0 : PACKET);
  }

  __device__ uint32_t loose_column(uint32_t i) const {
    if (i < head) return i;
    uint32_t column = i + packets * PACKET;
    return column < classes ? column : head + label_packet * PACKET + (column - classes);
  }

  __device__ bool has_packet(uint32_t index) const {
    return index < packets && index != label_packet;
  }
};

// Packets are aligned in `row`. A `label` of NO_COLUMN is none.
template <fo_dtype T>
static __device__ __forceinline__ row_split split_row(row_memory<T> row, uint32_t classes, uint32_t label,
                                                      bool use_packets) {
  uint32_t to_boundary = (uint32_t)(-(uintptr_t)row.start % 16) / packet<T>::item_size;
  uint32_t head = use_packets ? min(classes, to_boundary) : classes, packets = (classes - head) / PACKET;
  bool in_packet = label >= head && label - head < packets * PACKET;
  return {classes, head, packets, in_packet ? (label - head) / PACKET : NO_COLUMN};
}

// 64 bytes in flight for each thread, which is 64 KiB for a multiprocessor.
template <fo_dtype T, bool REVERSED, class OnPacket>
static __device__ __forceinline__ void walk_aligned(row_memory<T> row, row_split split, OnPacket on_packet) {
  constexpr int LOADS = 64 / sizeof(packet<T>);
  uint32_t step = LOADS * blockDim.x, rounds = (split.packets + step - 1) >> (__ffs(step) - 1);
#pragma unroll 1
  for (uint32_t round = 0; round < rounds; round++) {
    uint32_t first = (REVERSED ? rounds - 1 - round : round) * step + threadIdx.x;
    packet<T> loaded[LOADS] = {};
#pragma unroll
    for (int p = 0; p < LOADS; p++) {
      uint32_t index = first + p * blockDim.x;
      if (split.has_packet(index)) loaded[p] = load_packet<T>(row.start, split.head + index * PACKET);
    }
#pragma unroll
    for (int p = 0; p < LOADS; p++) {
      uint32_t index = first + p * blockDim.x;
      float values[PACKET];
      unpack(loaded[p], values);
      if (split.has_packet(index)) on_packet(split.head + index * PACKET, values);
    }
  }
}

// For a row whose packets were chosen by another array's alignment. L1 coalesces the narrow loads.
template <fo_dtype T, class OnPacket>
static __device__ __forceinline__ void walk_unaligned(row_memory<T> row, row_split split, OnPacket on_packet) {
  row.stride = 1;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < split.packets; index += blockDim.x) {
    if (!split.has_packet(index)) continue;
    uint32_t column = split.head + index * PACKET;
    float values[PACKET];
#pragma unroll
    for (int i = 0; i < PACKET; i++) values[i] = row.widen(row.load_bits(column + i));
    on_packet(column, values);
  }
}

// Calls `walk_packets()`, then `on_element(column, value)`. The first element is on its way during the former.
// An element belongs to one thread, which may overwrite it once it has been handed over.
template <fo_dtype T, class WalkPackets, class OnElement>
static __device__ __forceinline__ void walk_row(row_memory<T> row, row_split split, WalkPackets walk_packets,
                                                OnElement on_element) {
  auto load = [&](uint32_t i) { return i < split.loose_count() ? row.load_bits(split.loose_column(i)) : 0; };
  uint32_t next = load(threadIdx.x);
  walk_packets();
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < split.loose_count(); i += blockDim.x) {
    uint32_t bits = next;
    next = load(i + blockDim.x);
    on_element(split.loose_column(i), row.widen(bits));
  }
}
