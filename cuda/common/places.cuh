// How elementwise kernels share out a matrix of whole packets. A thread takes PACKETS of them, a block apart, and the
// GPU schedules the blocks in address order.
#pragma once

#include "common/divider.cuh"
#include "common/packet.cuh"

typedef struct {
  uint32_t row, column;
  bool inside;
} packet_place;

// Of this thread's packet number `p`.
template <int THREADS, int PACKETS>
static __device__ __forceinline__ packet_place place_of(int p, const fo_tensor &matrix, const divider &row_packets) {
  uint32_t row = (blockIdx.x * PACKETS + p) * THREADS + threadIdx.x, column = take_digit(&row, row_packets) * PACKET;
  return {row, column, row < (uint32_t)matrix.shape[0]};
}
