// The gated delta rule token by token, in float64: the CPU's kernel, and the GPU's for fp32. A team of threads takes a
// key head. On the CPU the team is one thread.
//
// Backward keeps no states. It walks forward for the residuals v - S^T k, back with the state's gradient, and forward
// again for the terms that need the state.
#pragma once

#include "ops/gated_delta_rule.h"

#ifdef __CUDA_ARCH__
#define DELTA_SHARE(i, count) for (int i = (int)threadIdx.x; i < (count); i += (int)blockDim.x)
#define DELTA_MEET() __syncthreads()
#else
#define DELTA_SHARE(i, count) for (int i = 0; i < (count); i++)  // NOLINT(bugprone-macro-parentheses)
#define DELTA_MEET() (void)0
#endif

typedef struct {
  int key_head, head, document, first, end;
  double *state;                     // [v_channels, channels], or its gradient
  double *q, *k, *dy, *terms;        // of one token; `terms` has channels + v_channels
  double *residuals, *dv, *dq, *dk;  // of every token, in backward
} delta_walk;

FO_INLINE double delta_element(const fo_tensor *x, int64_t row, int channel) {
  return fo_load(x, row + channel * x->strides[3]);
}

FO_INLINE void delta_write(const fo_tensor *x, int token, int head, int channel, double value) {
  if (fo_given(x)) fo_store(x, delta_offset(x, token, head) + channel * x->strides[3], (float)value);
}

FO_INLINE double delta_gate(const fo_tensor *x, int token, int head) {
  return fo_load(x, delta_offset(x, token, head));
}

FO_INLINE double delta_dot(int count, const double *a, const double *b) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

FO_INLINE double delta_sum(int count, const double *terms) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += terms[i];
  return sum;
}

FO_INLINE double delta_norm_factor(const delta_pass *pass, const fo_tensor *x, int64_t row) {
  if (!pass->normalize_qk) return 1;
  double squares = DELTA_NORM_EPS;
  for (int i = 0; i < pass->channels; i++) squares += delta_element(x, row, i) * delta_element(x, row, i);
  return 1 / sqrt(squares);
}

// q and k after their norms, and in backward scale dy.
FO_INLINE void delta_read_token(const delta_pass *pass, const delta_walk *walk, int token) {
  int64_t in_q = delta_offset(&pass->q, token, walk->key_head), in_k = delta_offset(&pass->k, token, walk->key_head);
  int64_t in_y = delta_offset(&pass->y, token, walk->head);
  double of_q = delta_norm_factor(pass, &pass->q, in_q), of_k = delta_norm_factor(pass, &pass->k, in_k);
  DELTA_MEET();
  DELTA_SHARE(i, pass->channels) {
    walk->q[i] = of_q * delta_element(&pass->q, in_q, i), walk->k[i] = of_k * delta_element(&pass->k, in_k, i);
  }
  DELTA_SHARE(c, pass->backward ? pass->v_channels : 0) walk->dy[c] = pass->scale * delta_element(&pass->y, in_y, c);
  DELTA_MEET();
}

FO_INLINE void delta_clear_state(const delta_pass *pass, const delta_walk *walk) {
  DELTA_MEET();
  DELTA_SHARE(i, pass->channels * pass->v_channels) walk->state[i] = 0;
}

// Forward writes the last state, and backward starts from its gradient.
FO_INLINE void delta_exchange_state(const delta_pass *pass, const delta_walk *walk) {
  if (!fo_given(&pass->state)) return;
  DELTA_MEET();
  DELTA_SHARE(i, pass->channels * pass->v_channels) {
    float *given = delta_state(pass, walk->document, walk->head, i % pass->channels, i / pass->channels);
    if (pass->backward) {
      walk->state[i] = *given;
    } else {
      *given = (float)walk->state[i];
    }
  }
}

FO_INLINE void delta_walk_forward(const delta_pass *pass, const delta_walk *walk) {
  int width = pass->channels;
  delta_clear_state(pass, walk);
  for (int token = walk->first; token < walk->end; token++) {
    delta_read_token(pass, walk, token);
    double decay = exp(delta_gate(&pass->g, token, walk->head)), beta = delta_gate(&pass->beta, token, walk->head);
    int64_t in_v = delta_offset(&pass->v, token, walk->head);
    DELTA_SHARE(c, pass->v_channels) {
      double *state = walk->state + (int64_t)c * width;
      double residual = delta_element(&pass->v, in_v, c) - decay * delta_dot(width, state, walk->k);
      for (int i = 0; i < width; i++) state[i] = decay * state[i] + beta * residual * walk->k[i];
      if (pass->backward) {
        walk->residuals[(int64_t)token * pass->v_channels + c] = residual;
      } else {
        delta_write(&pass->y, token, walk->head, c, pass->scale * delta_dot(width, state, walk->q));
      }
    }
  }
}

// dv, dbeta, and what dk gets from writing to the state.
FO_INLINE void delta_walk_back(const delta_pass *pass, const delta_walk *walk) {
  int width = pass->channels, v_width = pass->v_channels;
  delta_clear_state(pass, walk);
  delta_exchange_state(pass, walk);
  for (int token = walk->end - 1; token >= walk->first; token--) {
    delta_read_token(pass, walk, token);
    double decay = exp(delta_gate(&pass->g, token, walk->head)), beta = delta_gate(&pass->beta, token, walk->head);
    double *residuals = walk->residuals + (int64_t)token * v_width, *dv = walk->dv + (int64_t)token * v_width;
    DELTA_SHARE(c, v_width) {
      double *dstate = walk->state + (int64_t)c * width;
      for (int i = 0; i < width; i++) dstate[i] += walk->dy[c] * walk->q[i];
      double du = delta_dot(width, dstate, walk->k);
      walk->terms[c] = du * residuals[c], dv[c] = beta * du;
      delta_write(&pass->dv, token, walk->head, c, dv[c]);
    }
    DELTA_MEET();
    DELTA_SHARE(only, 1) delta_write(&pass->dbeta, token, walk->head, 0, delta_sum(v_width, walk->terms));
    DELTA_SHARE(i, width) {
      double dk = 0, *dstate = walk->state + i;
      for (int c = 0; c < v_width; c++, dstate += width) {
        dk += *dstate * residuals[c];
        *dstate = decay * (*dstate - walk->k[i] * dv[c]);
      }
      walk->dk[(int64_t)token * width + i] += beta * dk;
    }
  }
}

// dq, dg, and what dk gets from reading the state. With G the running sum of g, y is exp(G) times a function of
// v exp(-G). So G's gradient is y.dy - v.dv, and g's is minus the sum of those before it.
FO_INLINE void delta_walk_again(const delta_pass *pass, const delta_walk *walk) {
  int width = pass->channels, v_width = pass->v_channels;
  double dg = 0;
  delta_clear_state(pass, walk);
  for (int token = walk->first; token < walk->end; token++) {
    delta_read_token(pass, walk, token);
    double decay = exp(delta_gate(&pass->g, token, walk->head)), beta = delta_gate(&pass->beta, token, walk->head);
    const double *residuals = walk->residuals + (int64_t)token * v_width, *dv = walk->dv + (int64_t)token * v_width;
    DELTA_SHARE(i, width) {
      double dq = 0, dk = 0, *state = walk->state + i;
      for (int c = 0; c < v_width; c++, state += width) {
        dk -= decay * *state * dv[c];
        *state = decay * *state + beta * residuals[c] * walk->k[i];
        dq += *state * walk->dy[c];
      }
      walk->dq[(int64_t)token * width + i] += dq, walk->dk[(int64_t)token * width + i] += dk;
      walk->terms[i] = -dq * walk->q[i];
    }
    int64_t in_v = delta_offset(&pass->v, token, walk->head);
    DELTA_SHARE(c, v_width) walk->terms[width + c] = delta_element(&pass->v, in_v, c) * dv[c];
    DELTA_MEET();
    DELTA_SHARE(only, 1) {
      delta_write(&pass->dg, token, walk->head, 0, decay == 0 ? 0 : dg);
      dg += delta_sum(width + v_width, walk->terms);
    }
  }
}

// Takes one token's gradient back through the norm of x.
FO_INLINE void delta_write_key_gradient(const delta_pass *pass, const fo_tensor *x, const fo_tensor *dx, int token,
                                        int key_head, const double *gradient) {
  int64_t row = delta_offset(x, token, key_head);
  double factor = delta_norm_factor(pass, x, row), along = 0;
  for (int i = 0; pass->normalize_qk && i < pass->channels; i++) along += gradient[i] * delta_element(x, row, i);
  for (int i = 0; i < pass->channels; i++) {
    double radial = pass->normalize_qk ? along * factor * factor * delta_element(x, row, i) : 0;
    delta_write(dx, token, key_head, i, factor * (gradient[i] - radial));
  }
}

FO_INLINE void delta_write_zeros(const delta_pass *pass, int token, int key_head) {
  for (int i = 0; i < pass->channels; i++) {
    delta_write(&pass->dq, token, key_head, i, 0), delta_write(&pass->dk, token, key_head, i, 0);
  }
  for (int head = key_head * pass->group; head < (key_head + 1) * pass->group; head++) {
    for (int c = 0; c < pass->v_channels; c++) delta_write(pass->backward ? &pass->dv : &pass->y, token, head, c, 0);
    delta_write(&pass->dg, token, head, 0, 0), delta_write(&pass->dbeta, token, head, 0, 0);
  }
}

FO_INLINE delta_walk delta_place_walk(const delta_pass *pass, int key_head) {
  int64_t width = pass->channels, v_width = pass->v_channels, rows = pass->backward ? pass->tokens : 0;
  delta_walk walk;
  walk.key_head = key_head, walk.head = walk.document = walk.first = walk.end = 0;
  walk.state = (double *)pass->scratch + key_head * delta_recurrence_doubles(pass);
  walk.q = walk.state + width * v_width, walk.k = walk.q + width, walk.dy = walk.k + width;
  walk.terms = walk.dy + v_width, walk.residuals = walk.terms + width + v_width;
  walk.dv = walk.residuals + rows * v_width, walk.dq = walk.dv + rows * v_width, walk.dk = walk.dq + rows * width;
  return walk;
}

FO_INLINE void delta_run_key_head(const delta_pass *pass, int key_head) {
  delta_walk walk = delta_place_walk(pass, key_head);
  for (int document = 0; document < pass->documents; document++) {
    walk.document = document, walk.first = delta_start(pass, document), walk.end = delta_start(pass, document + 1);
    int length = walk.end - walk.first, rows = pass->backward ? length : 0;
    if (length <= 0) continue;
    if (delta_is_left_over(pass, document)) {
      DELTA_SHARE(at, length) delta_write_zeros(pass, walk.first + at, key_head);
      continue;
    }
    DELTA_SHARE(at, rows) {
      int64_t row = (int64_t)(walk.first + at) * pass->channels;
      for (int i = 0; i < pass->channels; i++) walk.dq[row + i] = walk.dk[row + i] = 0;
    }
    for (walk.head = key_head * pass->group; walk.head < (key_head + 1) * pass->group; walk.head++) {
      delta_walk_forward(pass, &walk);
      if (pass->backward) {
        delta_walk_back(pass, &walk), delta_walk_again(pass, &walk);
      } else {
        delta_exchange_state(pass, &walk);
      }
    }
    DELTA_SHARE(at, rows) {
      int64_t row = (int64_t)(walk.first + at) * pass->channels;
      delta_write_key_gradient(pass, &pass->q, &pass->dq, walk.first + at, key_head, walk.dq + row);
      delta_write_key_gradient(pass, &pass->k, &pass->dk, walk.first + at, key_head, walk.dk + row);
    }
  }
}
