// A grouped GEMM with a gated activation as its epilogue, and the backward GEMM with that activation's derivative.
// Groups and indices are as in grouped_linear.h. Rows past the last group are left as they are.
//
//   hidden = act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or act(gate) where it is ungated
#pragma once

#include "ops/gated_activation.h"
#include "ops/grouped_linear.h"

// Where gate and up lie among the columns of `pre`, the pre-activations. Gate comes first.
typedef enum { FO_HALVES, FO_INTERLEAVED, FO_UNGATED } fo_gate_layout;

#define GATE_SETTINGS(ARG)                              \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)         \
  ARG(CHOICE, layout, "", "halves interleaved ungated") \
  ARG(REAL, limit, "", "") /* infinite for none */      \
  ARG(REAL, up_offset, "", "")

// pre[r] = weight[g] x[gather[r]] + bias[g], and hidden from it.
// With `up_weight`, `weight` is the gate's alone, and the layout is halves.
#define GROUPED_GATE_FORWARD(ARG)                            \
  ARG(IN, x, "T", "x_rows inputs")                           \
  ARG(IN, weight, "T", "groups? outputs inputs")             \
  ARG(OPTIONAL_IN, up_weight, "T", "groups? outputs inputs") \
  ARG(OPTIONAL_IN, offsets, "i", "groups")                   \
  ARG(OPTIONAL_IN, bias, "T", "groups? pre_columns")         \
  ARG(OPTIONAL_IN, gather, "i", "rows")                      \
  GEMM_UPDATE(ARG, "pre_columns")                            \
  ARG(OUT, pre, "T", "rows pre_columns")                     \
  ARG(OUT, hidden, "T", "rows columns")                      \
  GATE_SETTINGS(ARG)                                         \
  GEMM_SETTINGS(ARG)
FO_DECLARE(grouped_gate_forward, GROUPED_GATE_FORWARD)

// The columns that one of `dscales` sums. It is no tile's width, so that the bits do not depend on the tile.
enum { FO_DSCALE_COLUMNS = 128 };

// Backward of y = scales[r] * down[g] hidden[r], where `weight` is down transposed. With dh = weight[g] dy[gather[r]]:
//   dpre = the gate's derivative of scales[r] * dh;
//   scaled_hidden = scales[r] * hidden, made again from `pre` for down's gradient;
//   dscales[r, part] = the sum of dh * hidden over that part's columns.
#define GROUPED_GATE_BACKWARD(ARG)                      \
  ARG(IN, dy, "T", "dy_rows inputs")                    \
  ARG(IN, weight, "T", "groups? columns inputs")        \
  ARG(OPTIONAL_IN, offsets, "i", "groups")              \
  ARG(OPTIONAL_IN, gather, "i", "rows")                 \
  GEMM_UPDATE(ARG, "columns")                           \
  ARG(IN, pre, "T", "rows pre_columns")                 \
  ARG(OPTIONAL_IN, scales, "f", "rows")                 \
  ARG(OUT, dpre, "T", "rows pre_columns")               \
  ARG(OPTIONAL_OUT, scaled_hidden, "T", "rows columns") \
  ARG(OPTIONAL_OUT, dscales, "f", "rows parts")         \
  GATE_SETTINGS(ARG)                                    \
  GEMM_SETTINGS(ARG)
FO_DECLARE(grouped_gate_backward, GROUPED_GATE_BACKWARD)

// The gate alone and its derivative, for GEMMs that have no such epilogue.
#define GATE_PASS_FORWARD(ARG)             \
  ARG(IN, pre, "T", "rows pre_columns")    \
  ARG(OPTIONAL_IN, offsets, "i", "groups") \
  ARG(OUT, hidden, "T", "rows columns")    \
  GATE_SETTINGS(ARG)
FO_DECLARE(gate_pass_forward, GATE_PASS_FORWARD)

#define GATE_PASS_BACKWARD(ARG)            \
  ARG(IN, dh, "T", "rows columns")         \
  ARG(IN, pre, "T", "rows pre_columns")    \
  ARG(OPTIONAL_IN, offsets, "i", "groups") \
  ARG(OUT, dpre, "T", "rows pre_columns")  \
  GATE_SETTINGS(ARG)
FO_DECLARE(gate_pass_backward, GATE_PASS_BACKWARD)

typedef struct {
  fo_activation activation;
  fo_gate_layout layout;
  float limit, up_offset;
} fo_gate;

#define GATE_OF(args) \
  { (fo_activation)(args)->activation, (fo_gate_layout)(args)->layout, (args)->limit, (args)->up_offset }

#define COPY_GATE_SETTINGS(from) \
  .activation = (from)->activation, .layout = (from)->layout, .limit = (from)->limit, .up_offset = (from)->up_offset

static inline gate_pass_forward_args gate_pass_of(const grouped_gate_forward_args *args) {
  return (gate_pass_forward_args){
      .pre = args->pre, .offsets = args->offsets, .hidden = args->hidden, COPY_GATE_SETTINGS(args)};
}

// The comparisons let NaN through.
FO_INLINE float limited_gate(fo_gate gate, fo_dtype dtype, float value) {
  return gate.layout != FO_UNGATED && value > gate.limit ? fo_round(dtype, gate.limit) : value;
}

FO_INLINE float limited_up(fo_gate gate, fo_dtype dtype, float value) {
  if (gate.layout == FO_UNGATED) return 1.0f;
  float limit = fo_round(dtype, gate.limit);
  return fo_round(dtype, (value > limit ? limit : value < -limit ? -limit : value) + gate.up_offset);
}

// `g`, `u` and `dh` have been rounded to `dtype`. An ungated layout ignores `u`.
FO_INLINE float gate_value(fo_gate gate, fo_dtype dtype, float g, float u) {
  return gated_value(gate.activation, dtype, limited_gate(gate, dtype, g), limited_up(gate, dtype, u), false);
}

typedef struct {
  float hidden, dgate, dup;
} fo_gate_gradients;

FO_INLINE fo_gate_gradients gate_gradients(fo_gate gate, fo_dtype dtype, float g, float u, float scaled_dh) {
  float kept_gate = limited_gate(gate, dtype, g), kept_up = limited_up(gate, dtype, u);
  float activated = fo_round(dtype, activate(gate.activation, dtype, kept_gate, false));
  float dgate = activation_gradient(gate.activation, kept_gate, scaled_dh * kept_up, false);
  fo_gate_gradients result = {
      fo_round(dtype, activated * kept_up),
      gate.layout != FO_UNGATED && g > gate.limit ? 0.0f : dgate,
      fabsf(u) > gate.limit ? 0.0f : scaled_dh * activated,
  };
  return result;
}
