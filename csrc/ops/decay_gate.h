// The log of a recurrent layer's decay, as models make it from a projection x:
//
//   g = -exp(log_rate) softplus(x + bias)
#pragma once

#include <math.h>

#include "ops/gated_activation.h"

#define DECAY_GATE_INPUTS(ARG)    \
  ARG(IN, x, "T", "... heads")    \
  ARG(IN, log_rate, "R", "heads") \
  ARG(IN, bias, "B", "heads")

#define DECAY_GATE_FORWARD(ARG) \
  DECAY_GATE_INPUTS(ARG)        \
  ARG(OUT, g, "f", "... heads")
FO_DECLARE(decay_gate_forward, DECAY_GATE_FORWARD)

#define DECAY_GATE_BACKWARD(ARG)             \
  DECAY_GATE_INPUTS(ARG)                     \
  ARG(IN, dg, "f", "... heads")              \
  ARG(OPTIONAL_OUT, dx, "T", "... heads")    \
  ARG(OPTIONAL_OUT, dlog_rate, "R", "heads") \
  ARG(OPTIONAL_OUT, dbias, "B", "heads")
FO_DECLARE(decay_gate_backward, DECAY_GATE_BACKWARD)

typedef struct {
  float g, slope;  // and its derivative by x
} decay_gate;

FO_INLINE decay_gate decay_gate_at(const fo_tensor *x, const fo_tensor *log_rate, const fo_tensor *bias, int64_t row,
                                   int64_t head) {
  float z = fo_load(x, fo_offset(x, row, head)) + fo_load(bias, head * bias->strides[0]);
  float factor = -expf(fo_load(log_rate, head * log_rate->strides[0]));
  // Past 20, softplus is its argument in fp32, and the exponential would soon overflow.
  decay_gate gate = {factor * (z > 20 ? z : log1pf(expf(z))), factor * fo_sigmoid(z)};
  return gate;
}

FO_INLINE void decay_gate_write(const decay_gate_forward_args *args, int64_t row, int64_t head) {
  fo_store(&args->g, fo_offset(&args->g, row, head),
           decay_gate_at(&args->x, &args->log_rate, &args->bias, row, head).g);
}

// Writes one element of dx, and adds to the sums for log_rate and the bias.
FO_INLINE void decay_gate_go_back(const decay_gate_backward_args *args, int64_t row, int64_t head, double *sums) {
  decay_gate gate = decay_gate_at(&args->x, &args->log_rate, &args->bias, row, head);
  float dg = fo_load(&args->dg, fo_offset(&args->dg, row, head));
  if (fo_given(&args->dx)) fo_store(&args->dx, fo_offset(&args->dx, row, head), dg * gate.slope);
  sums[0] += dg * gate.g, sums[1] += dg * gate.slope;
}

FO_INLINE void decay_gate_write_sums(const decay_gate_backward_args *args, int64_t head, const double *sums) {
  if (fo_given(&args->dlog_rate)) fo_store(&args->dlog_rate, head * args->dlog_rate.strides[0], (float)sums[0]);
  if (fo_given(&args->dbias)) fo_store(&args->dbias, head * args->dbias.strides[0], (float)sums[1]);
}
