// What the scans need of a chunk: q and k after their norms, the gates, T and P. A block takes a key head.
#pragma once

#include "common/launch.cuh"
#include "gated_delta_rule/inverse.cuh"
#include "gated_delta_rule/rows.cuh"

// Its exponential is zero in fp32 already. Without a floor, a g of -inf would make G's differences NaN.
constexpr float LEAST_G = -128;

// Each warp works out a head's.
typedef note gates_of_heads[BANDS][IS_SPLIT];
static_assert(sizeof(gates_of_heads) % 1024 == 0, "tiles follow");

// The gates; then k and q, whose place the system takes.
static inline size_t prepare_bytes(const delta_pass &pass) {
  return sizeof(gates_of_heads) + fo_max(2 * pass.boxes * TILE_BYTES, sizeof(triangular_system));
}

// In place, from rows into blocks, with a copy to scratch. `inverses` gets one over each half's new length.
template <fo_dtype T>
DEVICE void normalize(const delta_pass &pass, char *rows, char *kept, float scale, float *inverses) {
  float factors[2];
  find_norm_factors<T>(rows, pass.boxes, inverses);
  UNROLLED(half, 2) {
    factors[half] = pass.normalize_qk ? inverses[half] * scale : scale;
    inverses[half] = __fdividef(inverses[half], factors[half]);
  }
  for (int box = 0; box < pass.boxes; box++) {
    uint32_t operand[WORDS];
    float values[SUMS];
    load_operand<IN_ROWS>(rows + box * TILE_BYTES, operand);
    UNROLLED(e, SUMS) values[e] = element_of<T>(operand, e) * factors[half_of(e)];
    round_sums<T>(values, operand);
    __syncwarp();
    store_operand(rows + box * TILE_BYTES, operand);
    store_operand(kept + box * TILE_BYTES, operand);
  }
}

// Converting an element waits for it, so a thread first asks for the bits of all that it needs.
DEVICE uint32_t load_gate_bits(const fo_tensor &x, const chunk &at, int row, int head) {
  int64_t offset = delta_offset(&x, at.first + min(row, at.count - 1), head);
  return x.dtype == FO_F32 ? ((const uint32_t *)x.data)[offset] : ((const uint16_t *)x.data)[offset];
}

DEVICE float gate_of_bits(fo_dtype dtype, uint32_t bits) {
  return dtype == FO_F32 ? fo_from_bits(bits) : dtype == FO_BF16 ? low_half<FO_BF16>(bits) : low_half<FO_F16>(bits);
}

// One warp, with two tokens to a lane. Rows past the chunk's end neither decay the state nor write to it.
DEVICE void write_gates(const delta_pass &pass, const chunk &at, int head, note *notes) {
  double steps[2];
  float betas[2];
  uint32_t g_bits[2], beta_bits[2];
  UNROLLED(i, 2) {
    g_bits[i] = load_gate_bits(pass.g, at, 2 * lane_id() + i, head);
    beta_bits[i] = load_gate_bits(pass.beta, at, 2 * lane_id() + i, head);
  }
  UNROLLED(i, 2) {
    bool is_live = 2 * lane_id() + i < at.live;
    float g = is_live ? gate_of_bits(pass.g.dtype, g_bits[i]) : 0;
    betas[i] = is_live ? gate_of_bits(pass.beta.dtype, beta_bits[i]) : 0;
    steps[i] = (g < LEAST_G ? LEAST_G : g) * M_LOG2E;
  }
  double through = sum_through_lane(steps[0] + steps[1], lane_id());
  double total = __shfl_sync(ALL_LANES, through, WARP - 1);
  note *kept = tiles_of_head(pass, at.slot, head).notes;
  UNROLLED(i, 2) {
    double sum = i ? through : through - steps[1];
    float values[IS_SPLIT];
    values[HIGH] = (float)sum, values[LOW] = (float)(sum - values[HIGH]), values[BETA] = betas[i];
    values[FROM] = approximate_exp2((float)sum), values[TO] = approximate_exp2((float)(total - sum));
    values[ERASED] = -values[FROM] * betas[i];
    UNROLLED(kind, IS_SPLIT) notes[kind][2 * lane_id() + i] = kept[kind][2 * lane_id() + i] = values[kind];
  }
}

// How many copies each half's key may have in a chunk that is not split. A beta above 1 overshoots, which amplifies
// errors. The lanes of a row share out the group's heads.
DEVICE void find_most_copies(const delta_pass &pass, const chunk &at, int key_head, float *most_copies) {
  UNROLLED(half, 2) most_copies[half] = 2.5f;
  for (int turn = lane_id() % 4; turn < pass.group; turn += 4) {
    uint32_t bits[2];
    UNROLLED(half, 2) bits[half] = load_gate_bits(pass.beta, at, row_of_half(half), key_head * pass.group + turn);
    UNROLLED(half, 2) {
      if (gate_of_bits(pass.beta.dtype, bits[half]) > 1) most_copies[half] = 1.05f;
    }
  }
}

// Whether the lane sees a reason to split the chunk. A key's copies are counted by the eighth powers of the keys'
// projections on it: 1 for itself, and next to nothing at a cosine of 0.3. A query that lies along its key makes dg
// cancel, and narrow keys cannot all differ.
DEVICE bool needs_split(const delta_pass &pass, const float *kk, const float *kq, const float *k_inverses,
                        const float *q_inverses, const float *most_copies) {
  constexpr float MOST_COSINE = 0.85f;
  constexpr int LEAST_CHANNELS = 16;
  float copies[2] = {}, own[2] = {};
  UNROLLED(e, SUMS) {
    float power = kk[e] * (k_inverses[half_of(e)] * k_inverses[half_of(e)]);
    UNROLLED(i, 2) power *= power;
    copies[half_of(e)] += power * power;
    if (lag_of(e) == 0) own[half_of(e)] = kq[e];
  }
  bool is_needed = pass.channels < LEAST_CHANNELS;
  UNROLLED(half, 2) {
    is_needed |= row_total(copies[half]) > most_copies[half];
    is_needed |= fabsf(own[half]) * k_inverses[half] * q_inverses[half] > MOST_COSINE;
  }
  return is_needed;
}

// Both transposed, from K K^T and K Q^T.
template <fo_dtype T>
DEVICE void keep_t_and_p(const note *notes, const float *kk, const float *kq, triangular_system *system,
                         const head_tiles &kept, bool splits) {
  if (threadIdx.x == 0) kept.notes[IS_SPLIT][0] = splits;
  UNROLLED(pair, BANDS) {
    float a[8], p[8] = {};
    if (pair >= band_id()) {
      UNROLLED(i, 8) {
        int e = 8 * pair + i;
        float decay = approximate_exp2(-log_decay(notes, e));
        a[i] = kk[e] * note_of_column(notes[BETA], e) * decay;  // Only the part above the diagonal is read.
        p[i] = lag_of(e) <= 0 ? kq[e] * decay : 0;
      }
      set_block<T>(system, pair, a);
    }
    UNROLLED(i, 4) word_in(kept.p, 4 * pair + i) = pack_pair<T>(p[2 * i], p[2 * i + 1]);
    if (splits) UNROLLED(i, 4) word_in(kept.low_p, 4 * pair + i) = pack_low_parts<T>(p[2 * i], p[2 * i + 1]);
  }
  keep_inverse<T>(system, kept, splits);
}

template <fo_dtype T, bool WGMMA>
DEVICE void prepare_chunk(const chunked_pass &pass, const chunk &at, int key_head) {
  gates_of_heads &gates = *(gates_of_heads *)block_memory();
  char *k = block_memory() + sizeof(gates), *q = k + pass.boxes * TILE_BYTES;
  for (int box = 0; box < pass.boxes; box++) {
    load_rows(q + box * TILE_BYTES, pass.q, pass.packed.q, at, key_head, box);
    load_rows(k + box * TILE_BYTES, pass.k, pass.packed.k, at, key_head, box);
  }
  int first = key_head * pass.group, warp = band_id();
  if (warp < pass.group) write_gates(pass, at, first + warp, gates[warp]);
  float most_copies[2];
  find_most_copies(pass, at, key_head, most_copies);
  await_tiles();
  key_head_tiles kept = tiles_of_key_head(pass, at.slot, key_head);
  float q_inverses[2], k_inverses[2];
  normalize<T>(pass, q, kept.q, pass.q_scale, q_inverses);
  normalize<T>(pass, k, kept.k, 1, k_inverses);
  await_tiles();
  float kk[SUMS], kq[SUMS];
  multiply_rows<T, WGMMA>(k, k, pass.boxes, kk);
  multiply_rows<T, WGMMA>(k, q, pass.boxes, kq);
  bool sees_need = needs_split(pass, kk, kq, k_inverses, q_inverses, most_copies);

  for (int turn = 0; turn < pass.group; turn++) {
    if (turn > 0 && turn % BANDS == 0 && turn + warp < pass.group)
      write_gates(pass, at, first + turn + warp, gates[warp]);
    bool splits = __syncthreads_or(sees_need);
    keep_t_and_p<T>(gates[turn % BANDS], kk, kq, (triangular_system *)k, tiles_of_head(pass, at.slot, first + turn),
                    splits);
  }
}

template <fo_dtype T, bool WGMMA>
static __global__ void __launch_bounds__(TILE_THREADS, 3) prepare_chunks(const __grid_constant__ chunked_pass pass) {
  await_previous_kernel();
  chunk at = chunk_in_slot(pass, (int)blockIdx.x / pass.key_heads);
  if constexpr (can_compile(WGMMA)) {
    if (at.count > 0) prepare_chunk<T, WGMMA>(pass, at, (int)blockIdx.x % pass.key_heads);
  }
}
