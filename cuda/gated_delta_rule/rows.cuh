// Moves a chunk's rows between the caller's arrays and tiles that are IN_ROWS. Each warp takes its own band of one box.
#pragma once

#include "gated_delta_rule/chunks.cuh"

// A lane takes the same packet of every fourth row.
constexpr int ROWS_AT_ONCE = WARP * PACKET / TILE;

typedef struct {
  int row, packet, channels;  // the lane's first row, and the channels that x has from its packet on
  bool is_plain;              // The rows are whole packets, and lie in one sequence, so that one stride parts them.
  uint16_t *start;            // the packet in the first token and head
  int64_t offset;             // from there to the lane's first row, if it is plain
} lane_rows;

DEVICE lane_rows rows_of_lane(const fo_tensor &x, bool packed, const chunk &at, int head, int box) {
  int row = BAND * band_id() + lane_id() / 8, packet = lane_id() % 8, channel = box * TILE + packet * PACKET;
  uint32_t position = (uint32_t)at.first % (uint32_t)x.shape[1];
  return {row,
          packet,
          (int)x.shape[3] - channel,
          packed && position + at.count <= (uint32_t)x.shape[1],
          (uint16_t *)x.data + channel * x.strides[3],
          delta_offset(&x, at.first, head) + row * x.strides[1]};
}

// What x lacks becomes zeros. The tile is ready after `await_tiles`.
DEVICE void load_rows(char *tile, const fo_tensor &x, bool packed, const chunk &at, int head, int box) {
  lane_rows own = rows_of_lane(x, packed, at, head, box);
  int end = own.channels > 0 ? at.live : 0;
  if (own.is_plain) {
    UNROLLED(i, BAND / ROWS_AT_ONCE) {
      int row = own.row + i * ROWS_AT_ONCE;
      const void *from = row < end ? own.start + own.offset + i * ROWS_AT_ONCE * x.strides[1] : x.data;
      copy_async(shared_address(tile + packet_offset<IN_ROWS>(row, own.packet)), from, row < end ? 16 : 0);
    }
    return;
  }
#pragma unroll 1
  for (int row = own.row; row < own.row + BAND; row += ROWS_AT_ONCE) {
    uint16_t *to = (uint16_t *)(tile + packet_offset<IN_ROWS>(row, own.packet));
    const uint16_t *from = own.start + delta_offset(&x, at.first + row, head);
    UNROLLED(i, PACKET) {
      to[i] = row < end && i < own.channels ? from[i * x.strides[3]] : 0;
    }
  }
}

DEVICE void write_rows(const char *tile, const fo_tensor &x, bool packed, const chunk &at, int head, int box) {
  lane_rows own = rows_of_lane(x, packed, at, head, box);
  int end = own.channels > 0 ? at.count : 0;
  if (own.is_plain) {
    UNROLLED(i, BAND / ROWS_AT_ONCE) {
      int row = own.row + i * ROWS_AT_ONCE;
      packet<FO_BF16> values = load_packet<FO_BF16>(tile + packet_offset<IN_ROWS>(row, own.packet), 0);
      if (row < end) store_packet(own.start, own.offset + i * ROWS_AT_ONCE * x.strides[1], values);
    }
    return;
  }
#pragma unroll 1
  for (int row = own.row; row < min(end, own.row + BAND); row += ROWS_AT_ONCE) {
    const uint16_t *from = (const uint16_t *)(tile + packet_offset<IN_ROWS>(row, own.packet));
    uint16_t *to = own.start + delta_offset(&x, at.first + row, head);
#pragma unroll 1
    for (int i = 0; i < min(PACKET, own.channels); i++) to[i * x.strides[3]] = from[i];
  }
}

// By way of the warp's band of `tile`, which no other warp may be using.
template <fo_dtype T>
DEVICE void write_sums(const float *sums, char *tile, const fo_tensor &x, bool packed, const chunk &at, int head,
                       int box) {
  __syncwarp();
  store_sums<T, IN_ROWS>(tile, sums);
  __syncwarp();
  write_rows(tile, x, packed, at, head, box);
}
