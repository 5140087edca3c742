#include <inttypes.h>

#include "cpu/span.h"
#include "ops/cross_entropy_math.h"

// Each lane keeps a maximum or sums of its own, since the compiler may not reorder one long reduction.
enum { LANES = 16 };

// A span's z, padded with -inf to a whole number of lanes.
FO_VECTORISED static void read_z(const fo_logit_rows *rows, int64_t row, int64_t start, int count, float *restrict z) {
  fo_logit_map map = fo_logit_map_of(&rows->settings);
  fo_read_row(&rows->logits, row, start, count, z);
  if (map.cap > 0.0f) {
    for (int i = 0; i < count; i++) z[i] = fo_map_logit(map, true, z[i]).z;
  } else {
    for (int i = 0; i < count; i++) z[i] = fo_map_logit(map, false, z[i]).z;
  }
  fo_fill_span(-INFINITY, -count & (LANES - 1), z + count);
}

// It passes over NaN, which reaches the results through the sums.
FO_VECTORISED static float largest_of(int count, const float *z) {
  float lanes[LANES], largest = -INFINITY;
  fo_fill_span(-INFINITY, LANES, lanes);
  for (int start = 0; start < count; start += LANES) {
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++)
      lanes[lane] = z[start + lane] > lanes[lane] ? z[start + lane] : lanes[lane];
  }
  for (int lane = 0; lane < LANES; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
  return largest;
}

static float find_peak(const fo_logit_rows *rows, int64_t row, int64_t *predicted) {
  int64_t classes = rows->logits.shape[1];
  float z[FO_SPAN], peak = -INFINITY;
  for (int64_t start = 0; start < classes; start += FO_SPAN) {
    int count = fo_span_length(start, classes), first = 0;
    read_z(rows, row, start, count, z);
    float largest = largest_of(count, z);
    if (largest <= peak) continue;
    while (first < count - 1 && z[first] != largest) first++;
    peak = largest, *predicted = start + first;
  }
  return fmaxf(peak, FO_NO_PEAK);
}

FO_VECTORISED static void add_shares(int count, const float *z, float peak, double *shares, double *weighted) {
  float share_lanes[LANES] = {0}, weighted_lanes[LANES] = {0};
  for (int start = 0; start < count; start += LANES) {
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++) {
      float depth = z[start + lane] - peak, share = fo_share(depth);
      share_lanes[lane] += share;
      weighted_lanes[lane] += share * fo_finite_depth(depth);
    }
  }
  for (int lane = 0; lane < LANES; lane++) *shares += share_lanes[lane], *weighted += weighted_lanes[lane];
}

static fo_row_sums sum_row(const fo_logit_rows *rows, int64_t row, int64_t label, float peak) {
  int64_t classes = rows->logits.shape[1];
  float z[FO_SPAN], label_z = 0.0f;
  double shares = 0, weighted = 0, depths = 0;
  for (int64_t start = 0; start < classes; start += FO_SPAN) {
    int count = fo_span_length(start, classes);
    read_z(rows, row, start, count, z);
    if (rows->settings.label_smoothing > 0.0f) {
      for (int i = 0; i < count; i++) depths += z[i] - peak;
    }
    if (label >= start && label < start + count) label_z = z[label - start], z[label - start] = -INFINITY;
    add_shares(count, z, peak, &shares, &weighted);
  }
  return (fo_row_sums){peak, label_z, (float)shares, (float)weighted, (float)depths};
}

static fo_softmax normalise_row(const fo_logit_rows *rows, int64_t row, fo_row_label label) {
  int64_t predicted = 0;
  fo_row_sums sums = {0};
  if (!label.ignored) sums = sum_row(rows, row, label.label, find_peak(rows, row, &predicted));
  fo_softmax softmax = fo_softmax_of(sums, label);
  fo_store_row_results(rows, label, sums, softmax, predicted);
  return softmax;
}

FO_VECTORISED static void class_gradients(fo_logit_map map, fo_row_gradient gradient, int count, const float *logits,
                                          float *restrict dlogits) {
  if (map.cap > 0.0f) {
    for (int i = 0; i < count; i++)
      dlogits[i] = fo_class_gradient(&gradient, false, fo_map_logit(map, true, logits[i]));
  } else {
    for (int i = 0; i < count; i++)
      dlogits[i] = fo_class_gradient(&gradient, false, fo_map_logit(map, false, logits[i]));
  }
}

static void write_gradient(const fo_logit_rows *rows, int64_t row, fo_row_label label, fo_softmax softmax) {
  int64_t classes = rows->logits.shape[1];
  fo_logit_map map = fo_logit_map_of(&rows->settings);
  fo_row_gradient gradient = fo_row_gradient_of(rows, label, softmax);
  float logits[FO_SPAN], dlogits[FO_SPAN];
  for (int64_t start = 0; start < classes; start += FO_SPAN) {
    int count = fo_span_length(start, classes);
    if (label.ignored) {
      fo_fill_span(0.0f, count, dlogits);
    } else {
      fo_read_row(&rows->logits, row, start, count, logits);
      class_gradients(map, gradient, count, logits, dlogits);
      int64_t at = label.label - start;
      if (at >= 0 && at < count)
        dlogits[at] = fo_label_gradient(&gradient, fo_map_logit(map, map.cap > 0.0f, logits[at]));
    }
    fo_write_row(&rows->dlogits, row, start, count, dlogits);
  }
}

void fo_logit_rows_cpu(const fo_logit_rows *rows) {
  int64_t count = fo_counted_rows(rows);
  for (int64_t row = 0; row < count; row++) {
    fo_row_label label = fo_label_of_row(rows, row);
    fo_softmax softmax = rows->normalised ? fo_load_softmax(rows, label.token) : normalise_row(rows, row, label);
    if (fo_given(&rows->dlogits)) write_gradient(rows, row, label, softmax);
    if (rows->row_scales) rows->row_scales[row] = 1.0f;
  }
}

static bool check_setting(const char *name, float value, float least, float most, const char *wanted, fo_error *error) {
  return (value >= least && value <= most) || fo_refuse(error, "%s is %g but must be %s", name, (double)value, wanted);
}

bool fo_check_loss_settings(const fo_loss_settings *settings, fo_error *error) {
  return check_setting("label_smoothing", settings->label_smoothing, 0.0f, 1.0f, "between 0 and 1", error) &&
         check_setting("softcap", settings->softcap, 0.0f, FLT_MAX, "positive and finite, or 0 for none", error) &&
         check_setting("logit_scale", settings->logit_scale, -FLT_MAX, FLT_MAX, "finite", error) &&
         check_setting("z_loss", settings->z_loss, 0.0f, FLT_MAX, "finite and not negative", error);
}

bool fo_check_dlosses(const fo_tensor *dlosses, int64_t tokens, fo_error *error) {
  return !fo_given(dlosses) || dlosses->shape[0] == 1 || dlosses->shape[0] == tokens ||
         fo_refuse(error, "dlosses has %" PRId64 " values but must have 1, or one for each of %" PRId64 " tokens",
                   dlosses->shape[0], tokens);
}

bool fo_check_labels(const fo_tensor *labels, int64_t classes, int64_t ignore_index, fo_error *error) {
  for (int64_t token = 0; token < labels->shape[0]; token++) {
    int64_t label = fo_load_index(labels, token);
    if (fo_label_is_valid(label, classes, ignore_index)) continue;
    return fo_refuse_index(error, FO_BAD_LABEL, (long long)token, (long long)label, (long long)classes,
                           (long long)ignore_index);
  }
  return true;
}

static bool check_rows(const fo_logit_rows *rows, fo_error *error) {
  int64_t tokens = rows->labels.shape[0];
  if (rows->logits.shape[0] != tokens) {
    return fo_refuse(error, "labels has %" PRId64 " tokens but logits has %" PRId64, tokens, rows->logits.shape[0]);
  }
  if (rows->logits.shape[1] < 1 || rows->logits.shape[1] > INT32_MAX) {
    return fo_refuse(error, "logits has %" PRId64 " classes but must have from 1 to %d", rows->logits.shape[1],
                     INT32_MAX);
  }
  return fo_check_dlosses(&rows->incoming.dlosses, tokens, error) && fo_check_loss_settings(&rows->settings, error);
}

static bool cross_entropy_forward_check(const cross_entropy_forward_args *args, fo_error *error) {
  fo_logit_rows rows = fo_forward_logit_rows(args);
  return check_rows(&rows, error);
}

static bool cross_entropy_forward_check_values(const cross_entropy_forward_args *args, fo_error *error) {
  return fo_check_labels(&args->labels, args->logits.shape[1], args->ignore_index, error);
}

static void cross_entropy_forward_cpu(const cross_entropy_forward_args *args) {
  fo_logit_rows rows = fo_forward_logit_rows(args);
  fo_logit_rows_cpu(&rows);
}

static bool cross_entropy_backward_check(const cross_entropy_backward_args *args, fo_error *error) {
  fo_logit_rows rows = fo_backward_logit_rows(args);
  return check_rows(&rows, error);
}

static bool cross_entropy_backward_check_values(const cross_entropy_backward_args *args, fo_error *error) {
  return fo_check_labels(&args->labels, args->logits.shape[1], args->ignore_index, error);
}

static void cross_entropy_backward_cpu(const cross_entropy_backward_args *args) {
  fo_logit_rows rows = fo_backward_logit_rows(args);
  fo_logit_rows_cpu(&rows);
}

static bool reduce_losses_check(const reduce_losses_args *args, fo_error *error) {
  (void)args, (void)error;
  return true;
}

static void reduce_losses_cpu(const reduce_losses_args *args) {
  double sum = 0;
  int64_t counted = 0;
  for (int64_t token = 0; token < args->losses.shape[0]; token++) {
    if (fo_load_index(&args->labels, token) == args->ignore_index) continue;
    sum += fo_token_value(&args->losses, token);
    counted++;
  }
  fo_store_reduced(args, sum, counted);
}

FO_REGISTER_CHECKING_VALUES(cross_entropy, cross_entropy_forward, CROSS_ENTROPY_FORWARD)
FO_REGISTER_CHECKING_VALUES(cross_entropy, cross_entropy_backward, CROSS_ENTROPY_BACKWARD)
FO_REGISTER(cross_entropy, reduce_losses, REDUCE_LOSSES)
