#include "ops/gated_activation.h"

#include <inttypes.h>

#include "cpu/gated_activation.h"
#include "cpu/span.h"

FO_INLINE void value_loop(fo_activation activation, fo_dtype dtype, int count, const float *gate, const float *up,
                          float *restrict y) {
  for (int i = 0; i < count; i++) y[i] = gated_value(activation, dtype, gate[i], up[i], false);
}

FO_INLINE void gradient_loop(fo_activation activation, fo_dtype dtype, int count, const float *gate, const float *up,
                             const float *dy, float *restrict dgate) {
  for (int i = 0; i < count; i++) dgate[i] = gate_gradient(activation, dtype, gate[i], up[i], dy[i], false);
}

FO_VECTORISED void fo_gated_span(int activation, fo_dtype dtype, int count, const float *gate, const float *up,
                                 float *y) {
#define VALUES(ACTIVATION) \
  if (activation == (ACTIVATION)) FO_WITH_DTYPE(dtype, fixed, value_loop(ACTIVATION, fixed, count, gate, up, y));
  FOR_EACH_ACTIVATION(VALUES)
}

FO_VECTORISED void fo_gate_gradient_span(int activation, fo_dtype dtype, int count, const float *gate, const float *up,
                                         const float *dy, float *dgate) {
#define GRADIENTS(ACTIVATION)     \
  if (activation == (ACTIVATION)) \
    FO_WITH_DTYPE(dtype, fixed, gradient_loop(ACTIVATION, fixed, count, gate, up, dy, dgate));
  FOR_EACH_ACTIVATION(GRADIENTS)
}

static void read_up(const fo_tensor *up, int64_t row, int64_t start, int count, float *values) {
  if (fo_given(up)) {
    fo_read_row(up, row, start, count, values);
  } else {
    fo_fill_span(1.0f, count, values);
  }
}

static bool gated_activation_forward_check(const gated_activation_forward_args *args, fo_error *error) {
  (void)args, (void)error;
  return true;
}

static void gated_activation_forward_cpu(const gated_activation_forward_args *args) {
  int64_t rows = args->gate.shape[0], columns = args->gate.shape[1];
  float gate[FO_SPAN], up[FO_SPAN], y[FO_SPAN];
  for (int64_t row = 0; row < rows && columns > 0; row++) {
    for (int64_t start = 0; start < columns; start += FO_SPAN) {
      int count = fo_span_length(start, columns);
      fo_read_row(&args->gate, row, start, count, gate);
      read_up(&args->up, row, start, count, up);
      fo_gated_span(args->activation, args->gate.dtype, count, gate, up, y);
      fo_write_row(&args->y, row, start, count, y);
    }
  }
}

static bool gated_activation_backward_check(const gated_activation_backward_args *args, fo_error *error) {
  return fo_given(&args->up) || !fo_given(&args->dup) || fo_refuse(error, "dup is given but up is not");
}

static void gated_activation_backward_cpu(const gated_activation_backward_args *args) {
  int64_t rows = args->gate.shape[0], columns = args->gate.shape[1];
  float gate[FO_SPAN], up[FO_SPAN], dy[FO_SPAN], gradient[FO_SPAN];
  for (int64_t row = 0; row < rows && columns > 0; row++) {
    for (int64_t start = 0; start < columns; start += FO_SPAN) {
      int count = fo_span_length(start, columns);
      fo_read_row(&args->gate, row, start, count, gate);
      fo_read_row(&args->dy, row, start, count, dy);
      if (fo_given(&args->dgate)) {
        read_up(&args->up, row, start, count, up);
        fo_gate_gradient_span(args->activation, args->gate.dtype, count, gate, up, dy, gradient);
        fo_write_row(&args->dgate, row, start, count, gradient);
      }
      if (fo_given(&args->dup)) {
        fo_gated_span(args->activation, args->gate.dtype, count, gate, dy, gradient);
        fo_write_row(&args->dup, row, start, count, gradient);
      }
    }
  }
}

static bool check_halves(const fo_tensor *gate_up, const char *name, const fo_tensor *half, fo_error *error) {
  int64_t packed = gate_up->shape[1];
  if (packed % 2 != 0) return fo_refuse(error, "gate_up has %" PRId64 " columns, which is not even", packed);
  return half->shape[1] == packed / 2 || fo_refuse(error, "%s has %" PRId64 " columns but gate_up has twice %" PRId64,
                                                   name, half->shape[1], packed / 2);
}

static bool packed_activation_forward_check(const packed_activation_forward_args *args, fo_error *error) {
  return check_halves(&args->gate_up, "y", &args->y, error);
}

static void packed_activation_forward_cpu(const packed_activation_forward_args *args) {
  gated_activation_forward_args halves = split_forward(args);
  gated_activation_forward_cpu(&halves);
}

static bool packed_activation_backward_check(const packed_activation_backward_args *args, fo_error *error) {
  return check_halves(&args->gate_up, "dy", &args->dy, error);
}

static void packed_activation_backward_cpu(const packed_activation_backward_args *args) {
  gated_activation_backward_args halves = split_backward(args);
  gated_activation_backward_cpu(&halves);
}

FO_REGISTER(gated_activation, gated_activation_forward, GATED_ACTIVATION_FORWARD)
FO_REGISTER(gated_activation, gated_activation_backward, GATED_ACTIVATION_BACKWARD)
FO_REGISTER(packed_gated_activation, packed_activation_forward, PACKED_ACTIVATION_FORWARD)
FO_REGISTER(packed_gated_activation, packed_activation_backward, PACKED_ACTIVATION_BACKWARD)
