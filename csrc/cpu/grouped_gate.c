#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/matrix.h"
#include "cpu/span.h"

_Static_assert(FO_SPAN % FO_DSCALE_COLUMNS == 0, "a span holds whole parts of dscales");

// Columns of one row. `dh` is backward's, as are the gradients.
typedef struct {
  int count;
  float gate[FO_SPAN], up[FO_SPAN], dh[FO_SPAN], hidden[FO_SPAN], dgate[FO_SPAN], dup[FO_SPAN];
} gate_span;

FO_INLINE void value_loop(fo_gate gate, fo_activation activation, fo_dtype dtype, gate_span *span) {
  gate.activation = activation;
  for (int i = 0; i < span->count; i++) span->hidden[i] = gate_value(gate, dtype, span->gate[i], span->up[i]);
}

FO_INLINE void gradient_loop(fo_gate gate, fo_activation activation, fo_dtype dtype, float scale, gate_span *span) {
  gate.activation = activation;
  for (int i = 0; i < span->count; i++) {
    fo_gate_gradients result = gate_gradients(gate, dtype, span->gate[i], span->up[i], scale * span->dh[i]);
    span->hidden[i] = result.hidden, span->dgate[i] = result.dgate, span->dup[i] = result.dup;
  }
}

FO_VECTORISED static void span_values(fo_gate gate, fo_dtype dtype, gate_span *span) {
#define VALUES(ACTIVATION) \
  if (gate.activation == (ACTIVATION)) FO_WITH_DTYPE(dtype, fixed, value_loop(gate, ACTIVATION, fixed, span));
  FOR_EACH_ACTIVATION(VALUES)
}

FO_VECTORISED static void span_gradients(fo_gate gate, fo_dtype dtype, float scale, gate_span *span) {
#define GRADIENTS(ACTIVATION) \
  if (gate.activation == (ACTIVATION)) FO_WITH_DTYPE(dtype, fixed, gradient_loop(gate, ACTIVATION, fixed, scale, span));
  FOR_EACH_ACTIVATION(GRADIENTS)
}

static void read_pre(const fo_tensor *pre, int layout, int64_t row, int64_t start, gate_span *span) {
  fo_tensor gate = fo_gate_part(pre, layout, false), up = fo_gate_part(pre, layout, true);
  span->count = fo_span_length(start, gate.shape[1]);
  fo_read_row(&gate, row, start, span->count, span->gate);
  if (fo_given(&up)) {
    fo_read_row(&up, row, start, span->count, span->up);
  } else {
    fo_fill_span(1.0f, span->count, span->up);
  }
}

// `columns` is the hidden width, as the argument `name` has it.
static bool check_gate(fo_gate gate, const fo_tensor *pre, const char *name, int64_t columns, fo_error *error) {
  if (!fo_check_clamp(gate.limit, gate.up_offset, error)) return false;
  bool gated = gate.layout != FO_UNGATED;
  return pre->shape[1] == (gated ? 2 : 1) * columns ||
         fo_refuse(error, "pre has %" PRId64 " columns but must have %s the %" PRId64 " of %s", pre->shape[1],
                   gated ? "twice" : "just", columns, name);
}

static bool grouped_gate_forward_check(const grouped_gate_forward_args *args, fo_error *error) {
  bool halved = fo_given(&args->up_weight);
  int64_t outputs = args->weight.shape[1];
  if (halved && args->layout != FO_HALVES) return fo_refuse(error, "up_weight is given but layout is not 'halves'");
  if (!halved && args->layout != FO_UNGATED && outputs % 2 != 0) {
    return fo_refuse(error, "weight has %" PRId64 " outputs, which is not even", outputs);
  }
  if (args->pre.shape[1] != (halved ? 2 : 1) * outputs) {
    return fo_refuse(error, "pre has %" PRId64 " columns but %s %" PRId64 " outputs", args->pre.shape[1],
                     halved ? "weight and up_weight each have" : "weight has", outputs);
  }
  return check_gate((fo_gate)GATE_OF(args), &args->pre, "hidden", args->hidden.shape[1], error) &&
         fo_check_groups("weight", &args->weight, &args->offsets, error) &&
         fo_check_update(&args->low, &args->low_weight, "pre", &args->pre, error) &&
         fo_check_same_rows("pre", &args->pre, ROWS_OF(args, x, gather), error) && CHECK_GEMM_SETTINGS(args, error);
}

static int64_t passed_rows(const fo_tensor *offsets, const fo_tensor *pre) {
  return fo_grouped_rows(offsets, fo_given(offsets) ? offsets->shape[0] : 1, pre->shape[0]);
}

static bool gate_pass_forward_check(const gate_pass_forward_args *args, fo_error *error) {
  return check_gate((fo_gate)GATE_OF(args), &args->pre, "hidden", args->hidden.shape[1], error);
}

static void gate_pass_forward_cpu(const gate_pass_forward_args *args) {
  int64_t rows = passed_rows(&args->offsets, &args->pre);
  if (rows < 0) fo_fill_rows(fo_all_rows(args->hidden), NAN);
  gate_span span;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t start = 0; start < args->hidden.shape[1]; start += FO_SPAN) {
      read_pre(&args->pre, args->layout, row, start, &span);
      span_values((fo_gate)GATE_OF(args), args->pre.dtype, &span);
      fo_write_row(&args->hidden, row, start, span.count, span.hidden);
    }
  }
}

static void grouped_gate_forward_cpu(const grouped_gate_forward_args *args) {
  for (int up = 0; up <= fo_given(&args->up_weight); up++) {
    grouped_gemm_args gemm = fo_pre_gemm(args, up);
    if (!fo_multiply_groups(&gemm)) return;
  }
  gate_pass_forward_args pass = gate_pass_of(args);
  gate_pass_forward_cpu(&pass);
}

static bool gate_pass_backward_check(const gate_pass_backward_args *args, fo_error *error) {
  return check_gate((fo_gate)GATE_OF(args), &args->pre, "dh", args->dh.shape[1], error);
}

// Leaves the span's dh and hidden for the caller.
static void write_dpre(const gate_pass_backward_args *args, int64_t row, int64_t start, float scale, gate_span *span) {
  fo_tensor dgate = fo_gate_part(&args->dpre, args->layout, false), dup = fo_gate_part(&args->dpre, args->layout, true);
  read_pre(&args->pre, args->layout, row, start, span);
  fo_read_row(&args->dh, row, start, span->count, span->dh);
  span_gradients((fo_gate)GATE_OF(args), args->pre.dtype, scale, span);
  fo_write_row(&dgate, row, start, span->count, span->dgate);
  if (fo_given(&dup)) fo_write_row(&dup, row, start, span->count, span->dup);
}

static void gate_pass_backward_cpu(const gate_pass_backward_args *args) {
  int64_t rows = passed_rows(&args->offsets, &args->pre);
  if (rows < 0) fo_fill_rows(fo_all_rows(args->dpre), NAN);
  gate_span span;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t start = 0; start < args->dh.shape[1]; start += FO_SPAN) write_dpre(args, row, start, 1.0f, &span);
  }
}

static bool grouped_gate_backward_check(const grouped_gate_backward_args *args, fo_error *error) {
  int64_t columns = args->weight.shape[1], parts = fo_ceil_div(columns, FO_DSCALE_COLUMNS);
  if (fo_given(&args->dscales) && args->dscales.shape[1] != parts) {
    return fo_refuse(error, "dscales has %" PRId64 " parts but weight's %" PRId64 " columns make %" PRId64,
                     args->dscales.shape[1], columns, parts);
  }
  return check_gate((fo_gate)GATE_OF(args), &args->pre, "weight", columns, error) &&
         fo_check_groups("weight", &args->weight, &args->offsets, error) &&
         fo_check_update(&args->low, &args->low_weight, "pre", &args->pre, error) &&
         fo_check_same_rows("pre", &args->pre, ROWS_OF(args, dy, gather), error) && CHECK_GEMM_SETTINGS(args, error);
}

static void write_dscales(const fo_tensor *dscales, int64_t row, int64_t start, const gate_span *span) {
  for (int first = 0; first < span->count; first += FO_DSCALE_COLUMNS) {
    int64_t end = fo_min(first + FO_DSCALE_COLUMNS, span->count);
    double sum = 0;
    for (int i = first; i < end; i++) sum += (double)span->dh[i] * span->hidden[i];
    fo_store(dscales, fo_offset(dscales, row, (start + first) / FO_DSCALE_COLUMNS), (float)sum);
  }
}

static void grouped_gate_backward_cpu(const grouped_gate_backward_args *args) {
  int64_t rows = fo_grouped_rows(&args->offsets, args->weight.shape[0], args->pre.shape[0]);
  if (rows < 0) {
    fo_fill_rows(fo_all_rows(args->dpre), NAN);
    fo_fill_rows(fo_all_rows(args->scaled_hidden), NAN);
    fo_fill_rows(fo_all_rows(args->dscales), NAN);
    return;
  }
  grouped_gemm_args gemm = fo_dh_gemm(args);
  if (!fo_multiply_groups(&gemm)) return;
  gate_pass_backward_args pass = {.dh = gemm.y, .pre = args->pre, .dpre = args->dpre, COPY_GATE_SETTINGS(args)};
  gate_span span;
  for (int64_t row = 0; row < rows; row++) {
    float scale = fo_given(&args->scales) ? fo_load(&args->scales, row * args->scales.strides[0]) : 1.0f;
    for (int64_t start = 0; start < pass.dh.shape[1]; start += FO_SPAN) {
      write_dpre(&pass, row, start, scale, &span);
      if (fo_given(&args->dscales)) write_dscales(&args->dscales, row, start, &span);
      if (fo_given(&args->scaled_hidden)) {
        fo_scale_span(scale, span.count, span.hidden);
        fo_write_row(&args->scaled_hidden, row, start, span.count, span.hidden);
      }
    }
  }
}

FO_REGISTER(grouped_gate, grouped_gate_forward, GROUPED_GATE_FORWARD)
FO_REGISTER(grouped_gate, grouped_gate_backward, GROUPED_GATE_BACKWARD)
FO_REGISTER(grouped_gate, gate_pass_forward, GATE_PASS_FORWARD)
FO_REGISTER(grouped_gate, gate_pass_backward, GATE_PASS_BACKWARD)

FO_EXPORT(DSCALE_COLUMNS)
