#include "cpu/norm_rows.h"

static void pad_to_lanes(int count, float *values) {
  for (int i = count; i % FO_LANES != 0; i++) values[i] = 0.0f;
}

FO_SUM_IN_LANES(add_values, 1, terms[0] += x[i])

static float row_mean(const fo_norm_math *math, const fo_tensor *x, int64_t row) {
  if (!(math->traits & FO_NORM_CENTERED)) return 0.0f;
  double sum = 0;
  float values[FO_SPAN];
  for (int64_t start = 0; start < x->shape[1]; start += FO_SPAN) {
    int count = fo_span_length(start, x->shape[1]);
    fo_read_row(x, row, start, count, values);
    pad_to_lanes(count, values);
    add_values(count, values, NULL, &sum);
  }
  return (float)(sum / (double)x->shape[1]);
}

static void read_centered(const fo_tensor *x, int64_t row, int64_t start, int count, float mean, float *values) {
  fo_read_row(x, row, start, count, values);
  if (mean != 0.0f) {
    for (int i = 0; i < count; i++) values[i] -= mean;
  }
  pad_to_lanes(count, values);
}

// values *= weight + offset, with the sum rounded to `dtype`.
static void apply_weight(const fo_tensor *weight, float offset, fo_dtype dtype, int64_t start, int count,
                         float *values) {
  float scales[FO_SPAN];
  fo_read_vector(weight, start, count, scales);
  if (offset != 0.0f) {
    for (int i = 0; i < count; i++) scales[i] += offset;
    fo_round_span(dtype, count, scales);
  }
  for (int i = 0; i < count; i++) values[i] *= scales[i];
}

static void narrow_sums(const double *wide, float *sums) {
  for (int s = 0; s < FO_NORM_MAX_SUMS; s++) sums[s] = (float)wide[s];
}

static void store_sum(const fo_norm_forward *norm, int64_t row) {
  float values[FO_SPAN], residual[FO_SPAN];
  for (int64_t start = 0; start < norm->x.shape[1]; start += FO_SPAN) {
    int count = fo_span_length(start, norm->x.shape[1]);
    fo_read_row(&norm->x, row, start, count, values);
    fo_read_row(&norm->residual, row, start, count, residual);
    fo_add_span(count, residual, values);
    fo_write_row(&norm->sum, row, start, count, values);
  }
}

static void forward_row(const fo_norm_math *math, const fo_norm_forward *norm, fo_norm_row constants, int64_t row,
                        fo_norm_sink sink) {
  const fo_tensor *x = &norm->x;
  if (math->traits & FO_NORM_RESIDUAL) {
    store_sum(norm, row);
    x = &norm->sum;
  }
  int64_t columns = x->shape[1];
  float mean = row_mean(math, x, row), values[FO_SPAN], biases[FO_SPAN];
  double wide_sums[FO_NORM_MAX_SUMS] = {0};
  for (int64_t start = 0; start < columns; start += FO_SPAN) {
    int count = fo_span_length(start, columns);
    read_centered(x, row, start, count, mean, values);
    math->forward_terms(count, values, NULL, wide_sums);
  }
  float sums[FO_NORM_MAX_SUMS], factors[FO_NORM_MAX_FACTORS];
  narrow_sums(wide_sums, sums);
  math->forward_factors(sums, constants, factors);
  for (int64_t start = 0; start < columns; start += FO_SPAN) {
    int count = fo_span_length(start, columns);
    read_centered(x, row, start, count, mean, values);
    math->forward_values(factors, count, values);
    if (norm->round_before_weight) fo_round_span(x->dtype, count, values);
    if (fo_norm_per_column(math->traits, &norm->weight)) {
      apply_weight(&norm->weight, norm->offset, norm->round_before_weight ? norm->weight.dtype : FO_F32, start, count,
                   values);
    }
    if (fo_norm_per_column(math->traits, &norm->bias)) {
      fo_read_vector(&norm->bias, start, count, biases);
      fo_add_span(count, biases, values);
    }
    sink.write(sink.args, row, start, count, values);
  }
}

void fo_norm_forward_into(const fo_norm_math *math, const fo_norm_forward *norm, fo_norm_sink sink) {
  if (norm->x.shape[1] == 0) return;
  fo_norm_row constants = fo_norm_row_of(math->traits, norm->x.shape[1], norm->eps, &norm->weight, &norm->bias);
  for (int64_t row = 0; row < norm->x.shape[0]; row++) forward_row(math, norm, constants, row, sink);
}

static void write_y(const void *y, int64_t row, int64_t start, int count, float *values) {
  fo_write_row(y, row, start, count, values);
}

void fo_norm_forward_cpu(const fo_norm_math *math, const fo_norm_forward *norm) {
  fo_norm_forward_into(math, norm, (fo_norm_sink){write_y, &norm->y});
}

static void weigh_gradient(const fo_norm_math *math, const fo_norm_backward *norm, int64_t start, int count,
                           float *dy) {
  if (fo_norm_per_column(math->traits, &norm->weight))
    apply_weight(&norm->weight, norm->offset, FO_F32, start, count, dy);
}

static void add_column_gradients(const fo_norm_math *math, const fo_norm_backward *norm, const float *factors,
                                 int64_t start, int count, const float *x, const float *dy, float *partials) {
  if (fo_norm_per_column(math->traits, &norm->dweight)) {
    float normed[FO_SPAN];
    memcpy(normed, x, (size_t)count * sizeof *x);
    math->forward_values(factors, count, normed);
    for (int i = 0; i < count; i++) partials[start + i] += dy[i] * normed[i];
  }
  if (fo_norm_per_column(math->traits, &norm->dbias)) fo_add_span(count, dy, partials + fo_norm_bias_slot(norm, start));
}

// `partials` is NULL when no parameter needs a gradient.
static void backward_row(const fo_norm_math *math, const fo_norm_backward *norm, fo_norm_row constants, int64_t row,
                         float *partials) {
  int64_t columns = norm->x.shape[1];
  float mean = row_mean(math, &norm->x, row), x[FO_SPAN], g[FO_SPAN];
  double wide_sums[FO_NORM_MAX_SUMS] = {0};
  for (int64_t start = 0; start < columns; start += FO_SPAN) {
    int count = fo_span_length(start, columns);
    read_centered(&norm->x, row, start, count, mean, x);
    read_centered(&norm->dy, row, start, count, 0.0f, g);
    weigh_gradient(math, norm, start, count, g);
    math->backward_terms(count, x, g, wide_sums);
  }
  float sums[FO_NORM_MAX_SUMS], factors[FO_NORM_MAX_FACTORS], dscalars[FO_NORM_SCALAR_COUNT] = {0};
  narrow_sums(wide_sums, sums);
  math->backward_factors(sums, constants, factors, dscalars);
  for (int i = 0; partials && (math->traits & FO_NORM_SCALARS) && i < FO_NORM_SCALAR_COUNT; i++) {
    int64_t slot = fo_norm_scalar_slot(norm, i);
    if (slot >= 0) partials[slot] += dscalars[i];
  }
  for (int64_t start = 0; start < columns; start += FO_SPAN) {
    int count = fo_span_length(start, columns);
    read_centered(&norm->x, row, start, count, mean, x);
    fo_read_row(&norm->dy, row, start, count, g);
    if (partials) add_column_gradients(math, norm, factors, start, count, x, g, partials);
    if (!fo_given(&norm->dx) && !fo_given(&norm->dx_copy)) continue;
    weigh_gradient(math, norm, start, count, g);
    math->backward_values(factors, count, x, g);
    if (fo_given(&norm->dsum)) {
      fo_read_row(&norm->dsum, row, start, count, x);
      fo_add_span(count, x, g);
    }
    if (fo_given(&norm->dx)) fo_write_row(&norm->dx, row, start, count, g);
    if (fo_given(&norm->dx_copy)) fo_write_row(&norm->dx_copy, row, start, count, g);
  }
}

static void add_up_partials(const fo_norm_backward *norm, int64_t blocks) {
  for (int64_t start = 0; start < norm->partials.shape[1]; start += FO_SPAN) {
    int count = fo_span_length(start, norm->partials.shape[1]);
    double totals[FO_SPAN] = {0};
    for (int64_t block = 0; block < blocks; block++) {
      const float *partials = fo_norm_partials(norm, block) + start;
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): it cannot see that no rows make no blocks
      for (int i = 0; i < count; i++) totals[i] += (double)partials[i];
    }
    for (int i = 0; i < count; i++) fo_norm_store_gradient(norm, start + i, (float)totals[i]);
  }
}

static void backward_in_blocks(const fo_norm_math *math, const fo_norm_backward *norm) {
  enum { LEAST_BLOCK_ROWS = 16 };
  int64_t rows = norm->x.shape[1] > 0 ? norm->x.shape[0] : 0, slots = norm->partials.shape[1];
  fo_norm_row constants = fo_norm_row_of(math->traits, norm->x.shape[1], norm->eps, &norm->weight, NULL);
  int64_t block_rows = fo_max(LEAST_BLOCK_ROWS, fo_ceil_div(rows, fo_max(norm->partials.shape[0], 1)));
  for (int64_t row = 0; row < rows; row++) {
    float *partials = slots > 0 ? fo_norm_partials(norm, row / block_rows) : NULL;
    if (partials && row % block_rows == 0) memset(partials, 0, (size_t)slots * sizeof *partials);
    backward_row(math, norm, constants, row, partials);
  }
  add_up_partials(norm, fo_ceil_div(rows, block_rows));
}

void fo_norm_backward_cpu(const fo_norm_math *math, const fo_norm_backward *norm) {
  float own_partials[FO_NORM_OWN_SLOTS];
  fo_norm_backward complete = *norm;
  if (!fo_given(&norm->partials)) {
    complete.partials = (fo_tensor){.data = own_partials, .dtype = FO_F32, .shape = {1, fo_norm_slots(norm)}};
  }
  backward_in_blocks(math, &complete);
}

FO_EXPORT(NORM_FEW_ROWS)
FO_EXPORT(NORM_OWN_SLOTS)
