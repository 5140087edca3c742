// (I + A)^-1 for a tile A that is zero on and below its diagonal, by forward substitution: in fp32 within the 16 x 16
// blocks of the diagonal, and on the tensor cores between them. When keys repeat, the sums cancel. The faster product
// of powers then loses all accuracy, and so would 16-bit terms, so each number is split into a high and a low part.
#pragma once

#include "gated_delta_rule/chunks.cuh"

typedef struct {
  tile_bytes parts[2];             // A's blocks above the diagonal, and the inverses of those on it
  float diagonal[TILE][BAND + 4];  // padded against bank conflicts
} triangular_system;

// Eight numbers, which are a lane's share of a block, or a packet.
typedef struct {
  uint32_t parts[2][4];
} split_numbers;

template <fo_dtype T>
DEVICE split_numbers split(const float *values) {
  split_numbers x;
  UNROLLED(i, 4) {
    x.parts[0][i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    x.parts[1][i] = pack_low_parts<T>(values[2 * i], values[2 * i + 1]);
  }
  return x;
}

// Each lane solves for one row. Half of the warp writes the high parts, and half the low ones.
template <fo_dtype T>
DEVICE void invert_diagonal_block(triangular_system *system) {
  int first = BAND * band_id(), own = lane_id() % BAND, part = lane_id() / BAND;
  float x[BAND];
  UNROLLED(column, BAND) x[column] = column == own ? 1 : 0;
  UNROLLED(known, BAND - 1) {
    UNROLLED(run, BAND / 4) {
      if (4 * run + 3 <= known) continue;
      float4 four = *(const float4 *)&system->diagonal[first + known][4 * run];
      float factors[] = {four.x, four.y, four.z, four.w};
      UNROLLED(i, 4) {
        if (4 * run + i > known) x[4 * run + i] = fmaf(-factors[i], x[known], x[4 * run + i]);
      }
    }
  }
  UNROLLED(at, BAND / PACKET) {
    split_numbers row = split<T>(x + at * PACKET);
    packet<T> chosen;
    UNROLLED(i, 4) chosen.word[i] = part ? row.parts[1][i] : row.parts[0][i];
    *(packet<T> *)(system->parts[part] + packet_offset<IN_BLOCKS>(first + own, first / PACKET + at)) = chosen;
  }
}

// Takes the lane's share of the block of A that is `pair` across in the warp's band, and not below the diagonal.
template <fo_dtype T>
DEVICE void set_block(triangular_system *system, int pair, const float *values) {
  if (pair == band_id()) {
    UNROLLED(i, 4) {
      *(float2 *)&system->diagonal[row_of_half(i % 2)][column_of(2 * i)] =
          make_float2(values[2 * i], values[2 * i + 1]);
    }
    return;
  }
  split_numbers block = split<T>(values);
  UNROLLED(part, 2) UNROLLED(i, 4) {
    word_in(system->parts[part], 4 * pair + i) = block.parts[part][i];
  }
}

template <fo_dtype T>
DEVICE void multiply_split(const split_numbers &left, const triangular_system *system, int step, int pair,
                           float *sums) {
  split_numbers right;
  UNROLLED(part, 2) load_block<false>(system->parts[part], step, pair, right.parts[part]);
  multiply_block<T>(left.parts[1], right.parts[0], sums);
  multiply_block<T>(left.parts[0], right.parts[1], sums);
  multiply_block<T>(left.parts[0], right.parts[0], sums);
}

// The whole block calls this, once each warp has set its blocks.
template <fo_dtype T>
DEVICE void keep_inverse(triangular_system *system, const head_tiles &kept, bool splits) {
  __syncwarp();
  invert_diagonal_block<T>(system);
  __syncthreads();
  split_numbers row[BANDS] = {};
  UNROLLED(pair, BANDS) {
    if (pair == band_id()) {
      UNROLLED(part, 2) UNROLLED(i, 4) {
        row[pair].parts[part][i] = word_in(system->parts[part], 4 * pair + i);
      }
    } else if (pair > band_id()) {
      float known[8] = {}, solved[8] = {};
      UNROLLED(step, pair) {
        if (step >= band_id()) multiply_split<T>(row[step], system, step, pair, known);
      }
      UNROLLED(e, 8) known[e] = -known[e];
      multiply_split<T>(split<T>(known), system, pair, pair, solved);
      row[pair] = split<T>(solved);
    }
    UNROLLED(i, 4) word_in(kept.t, 4 * pair + i) = row[pair].parts[0][i];
  }
  if (splits) UNROLLED(i, WORDS) word_in(kept.low_t, i) = row[i / 4].parts[1][i % 4];
}
