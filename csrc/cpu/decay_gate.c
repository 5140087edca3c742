#include "ops/decay_gate.h"

#include "ops/gated_delta_rule.h"

static bool check_heads(const fo_tensor *x, fo_error *error) {
  long long heads = x->shape[1];
  return (heads > 0 && heads <= FO_DELTA_MOST_HEADS) ||
         fo_refuse(error, "x has %lld heads but must have 1 to %d", heads, FO_DELTA_MOST_HEADS);
}

static bool decay_gate_forward_check(const decay_gate_forward_args *args, fo_error *error) {
  return check_heads(&args->x, error);
}

static void decay_gate_forward_cpu(const decay_gate_forward_args *args) {
  for (int64_t row = 0; row < args->x.shape[0]; row++) {
    for (int64_t head = 0; head < args->x.shape[1]; head++) decay_gate_write(args, row, head);
  }
}

static bool decay_gate_backward_check(const decay_gate_backward_args *args, fo_error *error) {
  return check_heads(&args->x, error);
}

static void decay_gate_backward_cpu(const decay_gate_backward_args *args) {
  for (int64_t head = 0; head < args->x.shape[1]; head++) {
    double sums[2] = {0};
    for (int64_t row = 0; row < args->x.shape[0]; row++) decay_gate_go_back(args, row, head, sums);
    decay_gate_write_sums(args, head, sums);
  }
}

FO_REGISTER(decay_gate, decay_gate_forward, DECAY_GATE_FORWARD)
FO_REGISTER(decay_gate, decay_gate_backward, DECAY_GATE_BACKWARD)
