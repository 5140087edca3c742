// The gated delta rule in chunks of 64 tokens. Rows are tokens, S is the state before the chunk, and G is the running
// sum of g within it. from = exp(G), to = exp(G[63] - G) and beta scale rows. D[i, j] is exp(G[i] - G[j]) on and below
// the diagonal.
//
//   prepare   T = (I + beta (D o K K^T, below the diagonal))^-1          P = D o Q K^T
//   scan      U = T beta (V - from K S)          S' = from[63] S + K^T to U          Y = from Q S + P U
//
// Backward prepares and scans again, and keeps U and S instead of Y. Beside that scan, and from the last chunk to the
// first, runs another:
//
//   scan      Z = T^T (P^T dY + to K dS')        dS = from[63] dS' + Q^T from dY - K^T from beta Z
//   pairs     dV = beta Z      F = D o dY U^T      M = -beta (D o Z U^T, below the diagonal)
//   keys      dQ = from dY S^T + F K             dK = to U dS'^T - from beta Z S^T + F^T Q + (M + M^T) K
//   finish    the norms' gradients, and the sums that give dg and dbeta
//
// Only the scans are sequential. Every result is linear in the caller's scale. Its power of two goes into Q and F,
// which keeps fp16's operands as far from overflow as eager's, and the rest is applied as a result is written.
//
// Where a chunk's keys are alike (see `needs_split`) its sums cancel, and rounding their terms to 16 bits would lose
// much of the result. Such a chunk is split: each rounded operand, but for q, k and the states, also has a low part,
// which holds what the rounding lost, and whose products are added.
#pragma once

#include "common/approximate.cuh"
#include "gated_delta_rule/products.cuh"
#include "ops/gated_delta_rule.h"

static_assert(TILE == FO_DELTA_CHUNK);

struct chunked_pass : delta_pass {
  struct {
    bool q, k, v, y, dq, dk, dv;
  } packed;        // whether its rows are whole, aligned packets
  float q_scale;   // the power of two, which `scale` here lacks
  int stages;      // of the scan's loads
  bool is_paired;  // whether two scans, of neighbouring boxes of v, are a cluster and share their loads
};

typedef struct {
  int slot, first, count;
  int live;  // Rows past these are read as zeros. After the last document that is all of them, and so are the results.
} chunk;

DEVICE int first_slot(const delta_pass &pass, int document) {
  return delta_start(&pass, document) / TILE + document;
}

// A document's tokens, as if they were one chunk.
DEVICE chunk whole_document(const delta_pass &pass, int document) {
  int first = delta_start(&pass, document), count = delta_start(&pass, document + 1) - first;
  return {first_slot(pass, document), first, count, delta_is_left_over(&pass, document) ? 0 : count};
}

DEVICE chunk chunk_of(const chunk &document, int index) {
  int skipped = index * TILE;
  return {document.slot + index, document.first + skipped, min(TILE, document.count - skipped),
          min(TILE, document.live - skipped)};
}

// Its count is not positive if the slot is empty.
DEVICE chunk chunk_in_slot(const delta_pass &pass, int slot) {
  int low = 0, high = pass.documents;
  while (high - low > 1) {
    int middle = low + (high - low) / 2;
    if (first_slot(pass, middle) <= slot) {
      low = middle;
    } else {
      high = middle;
    }
  }
  chunk document = whole_document(pass, low);
  return chunk_of(document, slot - document.slot);
}

DEVICE chunk zeroed_if(bool condition, const chunk &at) {
  return {at.slot, at.first, at.count, condition ? 0 : at.live};
}

// Backward's parallel kernels take the boxes of v of a group's heads in turn, and a split chunk's in several terms.
typedef struct {
  int head, v_box, term;
} v_step;

DEVICE v_step step_after(const delta_pass &pass, const v_step &step, int terms) {
  if (step.term + 1 < terms) return {step.head, step.v_box, step.term + 1};
  if (step.v_box + 1 < pass.v_boxes) return {step.head, step.v_box + 1, 0};
  return {step.head + 1, 0, 0};
}

// Scratch. A box is a run of 64 channels.

typedef struct {
  char *q, *k;  // after their norms, a tile for each box. `keys` replaces them by their gradients.
  char *pairs;  // F and M, summed over the group, and then their low parts. They replace the first head's T and P.
} key_head_tiles;

// A head's floats for each token. dg[t] is the sum of EARLY from t on, of LATE before t, and of all STATE.
enum {
  HIGH,  // G / log(2), in two parts, since after a strong decay one float would lose the small steps
  LOW,
  BETA,
  FROM,
  TO,
  ERASED,    // -from beta
  IS_SPLIT,  // only its first float
  GATES,
  PAIRS_EARLY = GATES,
  PAIRS_DBETA,
  BAND_EARLY,                     // one for each band
  BOX_NOTES = BAND_EARLY + BANDS  // the four below, for each box
};
enum { BOX_EARLY, BOX_LATE, BOX_STATE, BOX_DBETA, NOTES_TO_A_BOX };
static_assert((BOX_NOTES + NOTES_TO_A_BOX * (FO_DELTA_WIDEST / TILE)) * TILE * sizeof(float) <= TILE_BYTES);

typedef float note[TILE];

// The first GATES notes, with room for the rest of a round.
typedef note gate_notes[ROUND_BYTES / sizeof(note)];
static_assert(GATES * sizeof(note) <= sizeof(gate_notes));

// All are kept transposed, which is how the scans hold them. Only backward has U and Z, with a tile for each box of v,
// and the states, with a row of tiles. Only split chunks write the low parts.
typedef struct {
  note *notes;
  char *t, *p, *low_t, *low_p, *u, *state, *low_u, *z, *dstate, *low_z;
} head_tiles;

DEVICE char *scratch_tile(const delta_pass &pass, int slot, int tile) {
  return (char *)pass.scratch + ((int64_t)slot * delta_slot_tiles(&pass) + tile) * TILE_BYTES;
}

// U, Z and the states are those of `v_box`.
DEVICE head_tiles tiles_of_head(const delta_pass &pass, int slot, int head, int v_box = 0) {
  int first = pass.key_heads * delta_key_head_tiles(&pass) + head * delta_head_tiles(&pass);
  tile_bytes *own = (tile_bytes *)scratch_tile(pass, slot, first);
  tile_bytes *u = own + 5 + v_box * (pass.boxes + 2), *z = u + pass.v_boxes * (pass.boxes + 2);
  int low = pass.boxes + 1;
  return {(note *)own[0], own[1], own[2], own[3], own[4], u[0], u[1], u[low], z[0], z[1], z[low]};
}

DEVICE key_head_tiles tiles_of_key_head(const delta_pass &pass, int slot, int key_head) {
  char *q = scratch_tile(pass, slot, key_head * delta_key_head_tiles(&pass));
  return {q, q + pass.boxes * TILE_BYTES, tiles_of_head(pass, slot, key_head * pass.group).t};
}

// The heads of a group agree.
DEVICE bool is_split(const note *notes) {
  return uniform(notes[IS_SPLIT][0] != 0);
}

DEVICE float note_of_column(const float *values, int element) {
  float2 pair = *(const float2 *)(values + column_of(element / 2 * 2));
  return element % 2 ? pair.y : pair.x;
}

// Notes the sum of the lanes' parts of a row.
DEVICE void note_row(float *values, int half, float part) {
  float total = row_total(part);
  if (lane_id() % 4 == 0) values[row_of_half(half)] = total;
}

// G[row] - G[column] at an element, over log(2). Only differences are exponentiated, so no decay can overflow.
DEVICE float log_decay(const note *notes, int element) {
  int row = row_of_half(half_of(element));
  return (notes[HIGH][row] - note_of_column(notes[HIGH], element)) +
         (notes[LOW][row] - note_of_column(notes[LOW], element));
}

// How far an element is below the diagonal.
DEVICE int lag_of(int element) {
  return row_of_half(half_of(element)) - column_of(element);
}

// What the norm multiplies each half's row by.
template <fo_dtype T>
DEVICE void find_norm_factors(const char *rows, int boxes, float *factors) {
  float squares[2] = {};
  for (int box = 0; box < boxes; box++)
    add_row_dots<T, IN_ROWS>(rows + box * TILE_BYTES, rows + box * TILE_BYTES, squares);
  UNROLLED(half, 2) factors[half] = rsqrtf(row_total(squares[half]) + (float)DELTA_NORM_EPS);
}
