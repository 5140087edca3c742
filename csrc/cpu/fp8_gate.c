#include "ops/fp8_gate.h"

#include "cpu/fp8_cast.h"
#include "cpu/gated_activation.h"
#include "cpu/span.h"

// act(gate) * factor, which is both the hidden value and up's gradient.
static void read_product(int activation, const fo_tensor *gate, const fo_tensor *factor, int64_t row, int64_t start,
                         int count, float *values) {
  float gates[FO_SPAN], factors[FO_SPAN];
  fo_read_row(gate, row, start, count, gates);
  fo_read_row(factor, row, start, count, factors);
  fo_gated_span(activation, gate->dtype, count, gates, factors, values);
  fo_round_span(gate->dtype, count, values);
}

static void read_hidden(const void *given, int64_t row, int64_t start, int count, float *values) {
  const fp8_gate_forward_args *args = given;
  read_product(args->activation, &args->gate, &args->up, row, start, count, values);
}

static void read_dup(const void *given, int64_t row, int64_t start, int count, float *values) {
  const fp8_gate_backward_args *args = given;
  read_product(args->activation, &args->gate, &args->dy, row, start, count, values);
}

static void read_dgate(const void *given, int64_t row, int64_t start, int count, float *values) {
  const fp8_gate_backward_args *args = given;
  float gate[FO_SPAN], up[FO_SPAN], dy[FO_SPAN];
  fo_read_row(&args->gate, row, start, count, gate);
  fo_read_row(&args->up, row, start, count, up);
  fo_read_row(&args->dy, row, start, count, dy);
  fo_gate_gradient_span(args->activation, args->gate.dtype, count, gate, up, dy, values);
  fo_round_span(args->gate.dtype, count, values);
}

static bool fp8_gate_forward_check(const fp8_gate_forward_args *args, fo_error *error) {
  fp8_cast_args hidden = fo_hidden_cast(args);
  return fo_check_cast(&hidden, error);
}

static void fp8_gate_forward_cpu(const fp8_gate_forward_args *args) {
  fp8_cast_args hidden = fo_hidden_cast(args);
  fo_cast_from(&hidden, (fo_cast_source){read_hidden, args});
}

static bool fp8_gate_backward_check(const fp8_gate_backward_args *args, fo_error *error) {
  fp8_cast_args dgate = fo_gradient_cast(args, false), dup = fo_gradient_cast(args, true);
  return fo_check_cast(&dgate, error) && fo_check_cast(&dup, error);
}

static void fp8_gate_backward_cpu(const fp8_gate_backward_args *args) {
  fp8_cast_args dgate = fo_gradient_cast(args, false), dup = fo_gradient_cast(args, true);
  fo_cast_from(&dgate, (fo_cast_source){read_dgate, args});
  fo_cast_from(&dup, (fo_cast_source){read_dup, args});
}

FO_REGISTER(fp8, fp8_gate_forward, FP8_GATE_FORWARD)
FO_REGISTER(fp8, fp8_gate_backward, FP8_GATE_BACKWARD)
