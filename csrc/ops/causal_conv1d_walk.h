// The convolution's work on both back ends. One walk takes a few neighbouring channels through one run of tokens, with
// the last `taps` inputs in registers. It starts afresh in each document, so its inner loop knows of no boundaries.
#pragma once

#include "ops/causal_conv1d.h"
#include "ops/gated_activation.h"

#ifdef __CUDA_ARCH__
#define CONV_UNROLLED _Pragma("unroll") for
#else
#define CONV_UNROLLED for
#endif

enum { CONV_LANES = 4, CONV_MOST_AHEAD = 8 };

// Loops over `lane` and over `k`.
#define EACH_LANE CONV_UNROLLED(int lane = 0; lane < CONV_LANES; lane++)
// Indices stay constant when `taps` is not, which keeps the arrays in registers.
#define EACH_TAP(taps) CONV_UNROLLED(int k = 0; k < FO_CONV_MOST_TAPS; k++) if (k < (taps))

// A GPU kernel passes constants, for which the compiler specialises the walk.
typedef struct {
  fo_dtype dense;  // The dtype, if tokens are evenly spaced and their channels dense and aligned. Otherwise FO_ABSENT.
  int taps;
  int ahead;  // tokens that are loaded together, while as many before them are worked on
} conv_form;

// One token's lanes as they were loaded: unpacking them at once would wait for the load.
typedef struct {
  uint32_t word[CONV_LANES];
} conv_piece;

FO_INLINE bool conv_is_paired(conv_form form) {
  return form.dense == FO_BF16 || form.dense == FO_F16;
}

// A dense tensor's tokens are less than 2^32 bytes apart, so that this takes one multiplication.
FO_INLINE char *conv_address(conv_form form, const fo_tensor *x, int token, int64_t channel) {
  uint32_t size = (uint32_t)fo_item_size(form.dense), step = (uint32_t)x->strides[1] * size;
  return (char *)x->data + channel * size + (uint64_t)(uint32_t)token * step;
}

FO_INLINE int64_t conv_offset(const fo_tensor *x, int token, int64_t channel) {
  int positions = (int)x->shape[1];
  return token / positions * x->strides[0] + token % positions * x->strides[1] + channel * x->strides[2];
}

// From token `end` on it repeats the one before, which costs less than a test. The walk uses none of those.
FO_INLINE conv_piece conv_load(conv_form form, const fo_tensor *x, int token, int end, int64_t channel) {
  conv_piece piece = {{0, 0, 0, 0}};
  token = token < end ? token : end - 1;
#ifdef __CUDA_ARCH__
  if (conv_is_paired(form)) {
    uint2 words = *(const uint2 *)conv_address(form, x, token, channel);
    return {{words.x, words.y, 0, 0}};
  }
  if (form.dense == FO_F32) {
    uint4 words = *(const uint4 *)conv_address(form, x, token, channel);
    return {{words.x, words.y, words.z, words.w}};
  }
#endif
  (void)form;
  int64_t offset = conv_offset(x, token, channel);
  EACH_LANE {
    if (channel + lane < x->shape[2]) piece.word[lane] = fo_to_bits(fo_load(x, offset + lane * x->strides[2]));
  }
  return piece;
}

FO_INLINE float conv_value(conv_form form, const conv_piece *piece, int lane) {
  if (!conv_is_paired(form)) return fo_from_bits(piece->word[lane]);
  uint32_t pair = piece->word[lane / 2];
  if (form.dense == FO_BF16) return fo_from_bits(lane % 2 ? pair & 0xffff0000u : pair << 16);
  return fo_from_f16((uint16_t)(lane % 2 ? pair >> 16 : pair));
}

FO_INLINE void conv_store(conv_form form, const fo_tensor *y, int token, int64_t channel, const float *values) {
#ifdef __CUDA_ARCH__
  if (conv_is_paired(form)) {
    uint32_t pairs[2];
    CONV_UNROLLED(int i = 0; i < 2; i++) {
      if (form.dense == FO_BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      }
    }
    __stwb((uint2 *)conv_address(form, y, token, channel), make_uint2(pairs[0], pairs[1]));
    return;
  }
  if (form.dense == FO_F32) {
    __stwb((float4 *)conv_address(form, y, token, channel), make_float4(values[0], values[1], values[2], values[3]));
    return;
  }
#endif
  (void)form;
  int64_t offset = conv_offset(y, token, channel);
  EACH_LANE {
    if (channel + lane < y->shape[2]) fo_store(y, offset + lane * y->strides[2], values[lane]);
  }
}

FO_INLINE float conv_sigmoid(conv_form form, float z) {
#ifdef __CUDA_ARCH__
  if (conv_is_paired(form)) {  // The exact one would take longer than the memory does, for bits that are rounded away.
    float value = z * -1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(1.0f + value));
    return value;
  }
#endif
  (void)form;
  return fo_sigmoid(z);
}

// Entry k of `window` and of `dx` belongs to the token that tap k reads.
typedef struct {
  float weight[FO_CONV_MOST_TAPS][CONV_LANES], bias[CONV_LANES], window[FO_CONV_MOST_TAPS + 1][CONV_LANES];
  float dweight[FO_CONV_MOST_TAPS][CONV_LANES], dbias[CONV_LANES], dx[FO_CONV_MOST_TAPS + 1][CONV_LANES];
} conv_state;

FO_INLINE void conv_start(conv_form form, const conv_problem *problem, int64_t channel, conv_state *state) {
  const fo_tensor *weight = &problem->weight, *bias = &problem->bias;
  EACH_LANE {
    int64_t at = fo_min(channel + lane, weight->shape[0] - 1);
    state->bias[lane] = fo_given(bias) ? fo_load(bias, at * bias->strides[0]) : 0;
    EACH_TAP(form.taps) state->weight[k][lane] = fo_load(weight, at * weight->strides[0] + k * weight->strides[1]);
  }
}

FO_INLINE void conv_advance(conv_form form, const conv_piece *x, conv_state *state) {
  EACH_TAP(form.taps) {
    EACH_LANE {
      state->window[k][lane] = k == form.taps - 1 ? conv_value(form, x, lane) : state->window[k + 1][lane];
      state->dx[k][lane] = state->dx[k + 1][lane];
    }
  }
}

FO_INLINE void conv_sums(conv_form form, const conv_state *state, float *z) {
  EACH_LANE {
    z[lane] = state->bias[lane];
    EACH_TAP(form.taps) z[lane] = fmaf(state->weight[k][lane], state->window[k][lane], z[lane]);
  }
}

FO_INLINE void conv_forward_token(conv_form form, bool silu, const conv_state *state, float *y) {
  conv_sums(form, state, y);
  if (silu) EACH_LANE y[lane] *= conv_sigmoid(form, y[lane]);
}

// A token of the next run adds to this run's dx, but its part of the parameters' gradients is not this run's `own`.
FO_INLINE void conv_backward_token(conv_form form, bool silu, const conv_piece *dy, bool own, conv_state *state) {
  float dz[CONV_LANES], z[CONV_LANES];
  EACH_LANE dz[lane] = conv_value(form, dy, lane);
  if (silu) {
    conv_sums(form, state, z);
    EACH_LANE {
      float sigmoid = conv_sigmoid(form, z[lane]);
      dz[lane] *= sigmoid * fmaf(z[lane], 1.0f - sigmoid, 1.0f);
    }
  }
  EACH_LANE {
    EACH_TAP(form.taps) state->dx[k][lane] = fmaf(state->weight[k][lane], dz[lane], state->dx[k][lane]);
  }
  if (!own) return;
  EACH_LANE {
    state->dbias[lane] += dz[lane];
    EACH_TAP(form.taps) state->dweight[k][lane] = fmaf(state->window[k][lane], dz[lane], state->dweight[k][lane]);
  }
}

// Tokens `first` to `end` of one document. The walk starts taps - 1 tokens early, to fill the window. In backward it
// also ends as many late, since a token's dx is complete only when it leaves the window.
FO_INLINE void conv_walk_part(conv_form form, bool backward, const conv_problem *problem, conv_document document,
                              int first, int end, int64_t channel, conv_state *state) {
  int lag = backward ? form.taps - 1 : 0, start = (int)fo_max(document.first, first - (form.taps - 1));
  int readable = (int)fo_min(end + lag, document.end);
  EACH_TAP(form.taps) EACH_LANE state->window[k][lane] = state->dx[k][lane] = 0;
  conv_piece next_x[CONV_MOST_AHEAD], next_dy[CONV_MOST_AHEAD], x[CONV_MOST_AHEAD], dy[CONV_MOST_AHEAD];
  CONV_UNROLLED(int i = 0; i < form.ahead; i++) {
    next_x[i] = conv_load(form, &problem->x, start + i, readable, channel);
    if (backward) next_dy[i] = conv_load(form, &problem->dy, start + i, readable, channel);
  }
  for (int batch = start; batch < end + lag; batch += form.ahead) {
    CONV_UNROLLED(int i = 0; i < form.ahead; i++) {
      x[i] = next_x[i], next_x[i] = conv_load(form, &problem->x, batch + form.ahead + i, readable, channel);
      if (!backward) continue;
      dy[i] = next_dy[i], next_dy[i] = conv_load(form, &problem->dy, batch + form.ahead + i, readable, channel);
    }
    CONV_UNROLLED(int i = 0; i < form.ahead; i++) {
      int token = batch + i, done = token - lag;
      bool is_done = done >= first && done < end;
      conv_advance(form, &x[i], state);
      if (backward) {
        if (token >= first && token < readable) conv_backward_token(form, problem->silu, &dy[i], token < end, state);
        if (is_done && fo_given(&problem->out)) conv_store(form, &problem->out, done, channel, state->dx[0]);
      } else {
        float y[CONV_LANES];
        conv_forward_token(form, problem->silu, state, y);
        if (is_done) conv_store(form, &problem->out, done, channel, y);
      }
    }
  }
}

FO_INLINE void conv_walk(conv_form form, bool backward, const conv_problem *problem, int run, int64_t channel) {
  conv_state state = {{{0}}, {0}, {{0}}, {{0}}, {0}, {{0}}};
  conv_start(form, problem, channel, &state);
  int first = (int)fo_min((int64_t)run * problem->run_length, problem->tokens);
  int run_end = (int)fo_min((int64_t)first + problem->run_length, problem->tokens);
  while (first < run_end) {
    conv_document document = conv_document_of(problem, first);
    int end = (int)fo_min(document.end, run_end);
    if (!document.is_left_over) {
      conv_walk_part(form, backward, problem, document, first, end, channel, &state);
    } else if (fo_given(&problem->out)) {
      const float zeros[CONV_LANES] = {0};
      for (int token = first; token < end; token++) conv_store(form, &problem->out, token, channel, zeros);
    }
    first = end;
  }
  if (!backward || !fo_given(&problem->partials)) return;
  EACH_LANE {
    if (channel + lane >= problem->x.shape[2]) continue;
    EACH_TAP(form.taps) * conv_partial(problem, run, k, channel + lane) = state.dweight[k][lane];
    *conv_partial(problem, run, form.taps, channel + lane) = state.dbias[lane];
  }
}
