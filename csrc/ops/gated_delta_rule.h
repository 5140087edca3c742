// The gated delta rule. Each head has a state S[channels, v_channels], which is zero where a document starts. For each
// token, with the q and k of head / group:
//
//   S = exp(g) S     u = beta (v - S^T k)     S = S + k u^T     y = scale S^T q
//
// `normalize_qk` first divides q and k by sqrt(sum of squares + 1e-6). A document is a sequence, or with `cu_seqlens` a
// run of the flattened tokens. Tokens after the last document get zeros. Nothing of one document enters the arithmetic
// of another, so a NaN stays where it is. Backward needs nothing from forward.
//
// `state` is S after each sequence's last token, and `dstate` its gradient. Neither goes with `cu_seqlens`.
#pragma once

#include "ops/attention_mask.h"

enum { FO_DELTA_WIDEST = 256, FO_DELTA_CHUNK = 64, FO_DELTA_MOST_HEADS = 1024, FO_DELTA_MOST_TOKENS = 1 << 30 };

#define DELTA_NORM_EPS 1e-6

#define DELTA_INPUTS(ARG)                                   \
  ARG(IN, q, "T", "sequences positions key_heads channels") \
  ARG(IN, k, "T", "sequences positions key_heads channels") \
  ARG(IN, v, "T", "sequences positions heads v_channels")   \
  ARG(IN, g, "G", "sequences positions heads")              \
  ARG(IN, beta, "B", "sequences positions heads")           \
  ARG(OPTIONAL_IN, cu_seqlens, "i", "boundaries")           \
  ARG(REAL, scale, "", "")                                  \
  ARG(FLAG, normalize_qk, "", "")

#define GATED_DELTA_RULE_FORWARD(ARG)                                  \
  DELTA_INPUTS(ARG)                                                    \
  ARG(OUT, y, "T", "sequences positions heads v_channels")             \
  ARG(OPTIONAL_OUT, state, "f", "sequences heads channels v_channels") \
  ARG(OUT, scratch, "f", "floats")
FO_DECLARE(gated_delta_rule_forward, GATED_DELTA_RULE_FORWARD)

#define GATED_DELTA_RULE_GRADIENTS(ARG)                                \
  DELTA_INPUTS(ARG)                                                    \
  ARG(IN, dy, "T", "sequences positions heads v_channels")             \
  ARG(OPTIONAL_IN, dstate, "f", "sequences heads channels v_channels") \
  ARG(OPTIONAL_OUT, dq, "T", "sequences positions key_heads channels") \
  ARG(OPTIONAL_OUT, dk, "T", "sequences positions key_heads channels") \
  ARG(OPTIONAL_OUT, dv, "T", "sequences positions heads v_channels")   \
  ARG(OPTIONAL_OUT, dg, "G", "sequences positions heads")              \
  ARG(OPTIONAL_OUT, dbeta, "B", "sequences positions heads")           \
  ARG(OUT, scratch, "f", "floats")
FO_DECLARE(gated_delta_rule_gradients, GATED_DELTA_RULE_GRADIENTS)

// Either pass, with its sizes. In backward, `y` is dy and `state` is dstate.
typedef struct {
  fo_tensor q, k, v, g, beta, cu_seqlens, y, state, dq, dk, dv, dg, dbeta;
  void *scratch;
  float scale;
  bool normalize_qk, backward;
  int positions, tokens, key_heads, heads, group, channels, v_channels;
  int documents;       // With cu_seqlens, the tokens that are left over count as one more.
  int boxes, v_boxes;  // the widths, in runs of FO_DELTA_CHUNK channels
} delta_pass;

// For any arguments that start with DELTA_INPUTS, and have passed their check.
#define DELTA_START_PASS(pass, args)                                                                         \
  memset(&(pass), 0, sizeof(pass));                                                                          \
  (pass).q = (args)->q, (pass).k = (args)->k, (pass).v = (args)->v, (pass).g = (args)->g;                    \
  (pass).beta = (args)->beta, (pass).cu_seqlens = (args)->cu_seqlens, (pass).scratch = (args)->scratch.data; \
  (pass).scale = (args)->scale, (pass).normalize_qk = (args)->normalize_qk;                                  \
  delta_find_sizes(&(pass))

static inline void delta_find_sizes(delta_pass *pass) {
  pass->positions = (int)pass->q.shape[1], pass->tokens = (int)(pass->q.shape[0] * pass->q.shape[1]);
  pass->key_heads = (int)pass->q.shape[2], pass->heads = (int)pass->v.shape[2];
  pass->group = pass->heads / pass->key_heads;
  pass->channels = (int)pass->q.shape[3], pass->v_channels = (int)pass->v.shape[3];
  pass->documents = (int)(fo_given(&pass->cu_seqlens) ? pass->cu_seqlens.shape[0] : pass->q.shape[0]);
  pass->boxes = (int)fo_ceil_div(pass->channels, FO_DELTA_CHUNK);
  pass->v_boxes = (int)fo_ceil_div(pass->v_channels, FO_DELTA_CHUNK);
}

static inline delta_pass delta_forward_pass(const gated_delta_rule_forward_args *args) {
  delta_pass pass;
  DELTA_START_PASS(pass, args);
  pass.y = args->y, pass.state = args->state;
  return pass;
}

static inline delta_pass delta_backward_pass(const gated_delta_rule_gradients_args *args) {
  delta_pass pass;
  DELTA_START_PASS(pass, args);
  pass.y = args->dy, pass.dq = args->dq, pass.dk = args->dk, pass.dv = args->dv, pass.dg = args->dg;
  pass.dbeta = args->dbeta, pass.state = args->dstate, pass.backward = true;
  return pass;
}

// Where a head of one of the flattened tokens starts.
FO_INLINE int64_t delta_offset(const fo_tensor *x, int token, int head) {
  uint32_t positions = (uint32_t)x->shape[1], sequence = (uint32_t)token / positions;
  return sequence * x->strides[0] + ((uint32_t)token - sequence * positions) * x->strides[1] + head * x->strides[2];
}

// A document's first token. It is clamped, so that no boundary can lead a kernel out of bounds.
FO_INLINE int delta_start(const delta_pass *pass, int document) {
  if (document >= pass->documents) return pass->tokens;
  if (!fo_given(&pass->cu_seqlens)) return document * pass->positions;
  return (int)fo_min(fo_max(fo_load_index(&pass->cu_seqlens, document), 0), pass->tokens);
}

FO_INLINE bool delta_is_left_over(const delta_pass *pass, int document) {
  return fo_given(&pass->cu_seqlens) && document == pass->documents - 1;
}

FO_INLINE float *delta_state(const delta_pass *pass, int document, int head, int channel, int v_channel) {
  const int64_t *strides = pass->state.strides;
  return (float *)pass->state.data + document * strides[0] + head * strides[1] + channel * strides[2] +
         v_channel * strides[3];
}

// The sizes of scratch, which fusedops/ops/gated_delta_rule.py must match.

// The recurrence's doubles for each key head. See gated_delta_rule_math.h.
FO_INLINE int64_t delta_recurrence_doubles(const delta_pass *pass) {
  int64_t rows = pass->backward ? pass->tokens : 0;
  return (int64_t)pass->channels * pass->v_channels + (rows + 2) * 2 * (pass->channels + pass->v_channels);
}

// The chunked kernels keep tiles for each slot, and a slot holds one chunk or none. Document d starts at slot
// first token / FO_DELTA_CHUNK + d, which leaves room for every ragged end without a sum over the documents.
FO_INLINE int64_t delta_slots(const delta_pass *pass) {
  return (int64_t)pass->tokens / FO_DELTA_CHUNK + pass->documents;
}

FO_INLINE int delta_key_head_tiles(const delta_pass *pass) {
  return 2 * pass->boxes;
}

FO_INLINE int delta_head_tiles(const delta_pass *pass) {
  return 5 + (pass->backward ? 2 * (pass->boxes + 2) * pass->v_boxes : 0);
}

FO_INLINE int delta_slot_tiles(const delta_pass *pass) {
  return pass->key_heads * delta_key_head_tiles(pass) + pass->heads * delta_head_tiles(pass);
}

static inline int64_t delta_scratch_floats(const delta_pass *pass) {
  if (pass->tokens == 0) return 0;
  int64_t tiles = pass->q.dtype == FO_F32 ? 0 : delta_slots(pass) * delta_slot_tiles(pass);
  return fo_max(delta_recurrence_doubles(pass) * pass->key_heads * 2, tiles * FO_DELTA_CHUNK * FO_DELTA_CHUNK / 2);
}
