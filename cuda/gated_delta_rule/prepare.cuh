// What the scans need of a chunk: q and k after their norms, the gates, and T. A block takes a key head.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/rows.cuh"

// Heads that are solved at once, with a thread for each column of T.
constexpr int SYSTEMS = TILE_THREADS / TILE;

// Its exponential is zero in fp32 already. Without a floor, a g of -inf would make G's differences NaN.
constexpr float LEAST_G = -128;

typedef struct {
  note notes[TO + 1];
  float columns[TILE][TILE + 8];  // of the matrix to invert, padded against bank conflicts
} triangular_system;

// k, and then q, whose place the systems take.
static inline size_t prepare_bytes(const delta_pass &pass) {
  return pass.boxes * TILE_BYTES + fo_max(pass.boxes * TILE_BYTES, SYSTEMS * sizeof(triangular_system));
}

// In place, with a copy to scratch.
template <fo_dtype T>
DEVICE void normalize(const delta_pass &pass, char *rows, char *kept) {
  float factors[2] = {1, 1};
  if (pass.normalize_qk) find_norm_factors<T>(rows, pass.boxes, factors);
  for (int box = 0; box < pass.boxes; box++) {
    uint32_t operand[WORDS];
    float values[SUMS];
    load_operand<false>(rows + box * TILE_BYTES, operand);
    UNROLLED(e, SUMS) values[e] = element_of<T>(operand, e) * factors[half_of(e)];
    round_sums<T>(values, operand);
    __syncwarp();
    store_operand(rows + box * TILE_BYTES, operand);
    store_operand(kept + box * TILE_BYTES, operand);
  }
}

// One warp, with two tokens to a lane. Rows past the chunk's end neither decay the state nor write to it.
DEVICE void write_gates(const delta_pass &pass, const chunk &at, int head, note *notes) {
  double steps[2];
  float betas[2];
  UNROLLED(i, 2) {
    int row = 2 * lane_id() + i;
    float g = row < at.live ? fo_load(&pass.g, delta_offset(&pass.g, at.first + row, head)) : 0;
    betas[i] = row < at.live ? fo_load(&pass.beta, delta_offset(&pass.beta, at.first + row, head)) : 0;
    steps[i] = (g < LEAST_G ? LEAST_G : g) * M_LOG2E;
  }
  double through = sum_through_lane(steps[0] + steps[1], lane_id());
  double total = __shfl_sync(ALL_LANES, through, WARP - 1);
  note *kept = tiles_of_head(pass, at.slot, head).notes;
  UNROLLED(i, 2) {
    double sum = i ? through : through - steps[1];
    float values[TO + 1];
    values[HIGH] = (float)sum, values[LOW] = (float)(sum - values[HIGH]), values[BETA] = betas[i];
    values[FROM] = approximate_exp2((float)sum), values[TO] = approximate_exp2((float)(total - sum));
    UNROLLED(kind, TO + 1) notes[kind][2 * lane_id() + i] = kept[kind][2 * lane_id() + i] = values[kind];
  }
}

// K K^T is symmetric, so its part above the diagonal gives the columns as rows.
DEVICE void write_system(const float *products, triangular_system *system) {
  float values[SUMS];
  UNROLLED(e, SUMS) {
    float value = products[e] * note_of_column(system->notes[BETA], e) * approximate_exp2(-log_decay(system->notes, e));
    values[e] = lag_of(e) < 0 ? value : 0;
  }
  UNROLLED(i, WORDS) {
    *(float2 *)&system->columns[row_of_half(i % 2)][column_of(2 * i)] = make_float2(values[2 * i], values[2 * i + 1]);
  }
}

// Forward substitution in fp32. The faster product of powers loses all accuracy when keys repeat.
template <fo_dtype T>
DEVICE void solve_column(const triangular_system *system, int column, char *transposed) {
  float x[TILE];
  UNROLLED(row, TILE) x[row] = row == column ? 1 : 0;
  UNROLLED(known, TILE - 1) {
    UNROLLED(run, TILE / 4) {
      if (4 * run + 3 <= known) continue;
      float4 four = *(const float4 *)&system->columns[known][4 * run];
      float factors[] = {four.x, four.y, four.z, four.w};
      UNROLLED(i, 4) {
        if (4 * run + i > known) x[4 * run + i] = fmaf(-factors[i], x[known], x[4 * run + i]);
      }
    }
  }
  UNROLLED(at, TILE / PACKET) store_packet(transposed + packet_offset(column, at), 0, pack<T>(x + at * PACKET));
}

template <fo_dtype T>
static __global__ void __launch_bounds__(TILE_THREADS, 4) prepare_chunks(const __grid_constant__ chunked_pass pass) {
  char *memory = block_memory();
  await_previous_kernel();
  int key_head = (int)blockIdx.x % pass.key_heads;
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if (at.count <= 0) return;
  char *k = memory, *q = memory + pass.boxes * TILE_BYTES;
  for (int box = 0; box < pass.boxes; box++) {
    load_rows(q + box * TILE_BYTES, pass.q, pass.packed.q, at, key_head, box);
    load_rows(k + box * TILE_BYTES, pass.k, pass.packed.k, at, key_head, box);
  }
  await_tiles();
  key_head_tiles kept = tiles_of_key_head(pass, at.slot, key_head);
  normalize<T>(pass, q, kept.q);
  normalize<T>(pass, k, kept.k);
  __syncthreads();

  triangular_system *systems = (triangular_system *)q;
  int warp = band_id(), own = (int)threadIdx.x / TILE;
  for (int head = key_head * pass.group, end = head + pass.group; head < end; head += SYSTEMS) {
    int count = min(SYSTEMS, end - head);
    if (warp < count) write_gates(pass, at, head + warp, systems[warp].notes);
    float products[SUMS] = {};  // Cheaper to make again than to keep through the solve.
    multiply_rows<T>(k, k, pass.boxes, products);
    __syncthreads();
    for (int i = 0; i < count; i++) write_system(products, systems + i);
    __syncthreads();
    if (own >= count) continue;
    solve_column<T>(systems + own, (int)threadIdx.x % TILE, tiles_of_head(pass, at.slot, head + own).t);
  }
}
