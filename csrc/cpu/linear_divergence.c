#include "cpu/checks.h"
#include "cpu/head.h"
#include "cpu/span.h"
#include "ops/linear_divergence_math.h"

typedef struct {
  int count;
  fo_pair levels[FO_SPAN];
  float slopes[FO_SPAN];  // the student's
} pair_span;

static void read_pairs(const fo_divergence_rows *rows, int64_t row, int64_t start, pair_span *span) {
  float student[FO_SPAN], teacher[FO_SPAN];
  fo_logit_map own = rows->student.to_level, other = rows->teacher.to_level;
  span->count = fo_span_length(start, rows->student.logits.shape[1]);
  fo_read_row(&rows->student.logits, row, start, span->count, student);
  fo_read_row(&rows->teacher.logits, row, start, span->count, teacher);
  for (int i = 0; i < span->count; i++) {
    fo_mapped_logit mapped = fo_map_logit(own, own.cap > 0.0f, student[i]);
    span->levels[i] = (fo_pair){mapped.z, fo_map_logit(other, other.cap > 0.0f, teacher[i]).z};
    span->slopes[i] = mapped.slope;
  }
}

// It passes over NaN, which reaches the results through the sums.
static fo_pair find_peaks(const fo_divergence_rows *rows, int64_t row) {
  fo_pair peaks = {FO_NO_PEAK, FO_NO_PEAK};
  pair_span span;
  for (int64_t start = 0; start < rows->student.logits.shape[1]; start += FO_SPAN) {
    read_pairs(rows, row, start, &span);
    for (int i = 0; i < span.count; i++) {
      if (span.levels[i].student > peaks.student) peaks.student = span.levels[i].student;
      if (span.levels[i].teacher > peaks.teacher) peaks.teacher = span.levels[i].teacher;
    }
  }
  return peaks;
}

static fo_pair_sums sum_softmaxes(const fo_divergence_rows *rows, int64_t row, fo_pair peaks) {
  double student = 0, teacher = 0, weighted = 0, gaps = 0;
  pair_span span;
  for (int64_t start = 0; start < rows->student.logits.shape[1]; start += FO_SPAN) {
    read_pairs(rows, row, start, &span);
    for (int i = 0; i < span.count; i++) {
      fo_pair_sums terms = {0};
      fo_add_class(rows->kind, fo_depths(rows, span.levels[i], peaks), &terms);
      student += terms.shares.student, teacher += terms.shares.teacher, weighted += terms.weighted, gaps += terms.gaps;
    }
  }
  return (fo_pair_sums){{(float)student, (float)teacher}, (float)weighted, (float)gaps};
}

static fo_pair sum_mixture(const fo_divergence_rows *rows, int64_t row, const fo_row_pair *pair) {
  double student = 0, teacher = 0;
  pair_span span;
  for (int64_t start = 0; start < rows->student.logits.shape[1]; start += FO_SPAN) {
    read_pairs(rows, row, start, &span);
    for (int i = 0; i < span.count; i++) {
      fo_pair terms = {0};
      fo_add_mixed(rows, fo_log_probabilities(rows, pair, span.levels[i]), false, &terms);
      student += terms.student, teacher += terms.teacher;
    }
  }
  return (fo_pair){(float)student, (float)teacher};
}

static void write_factors(const fo_divergence_rows *rows, int64_t row, const fo_row_pair *pair, float scale) {
  float factors[FO_SPAN];
  pair_span span;
  for (int64_t start = 0; start < rows->student.logits.shape[1]; start += FO_SPAN) {
    read_pairs(rows, row, start, &span);
    for (int i = 0; i < span.count; i++) {
      factors[i] = fo_unscaled_gradient(rows, rows->kind, pair, span.levels[i], false) * scale * span.slopes[i];
    }
    fo_write_row(&rows->student.logits, row, start, span.count, factors);
  }
}

static void compare_row(const fo_divergence_rows *rows, int64_t row) {
  fo_pair peaks = find_peaks(rows, row);
  fo_row_pair pair = fo_row_pair_of(rows->kind, peaks, sum_softmaxes(rows, row, peaks));
  if (rows->kind == FO_JENSEN_SHANNON) fo_set_jensen_shannon(rows, sum_mixture(rows, row, &pair), &pair);
  fo_store_divergence(rows, &pair, rows->order[row]);
  fo_row_scaling scaling = fo_row_scaling_of(rows, &pair, rows->order[row]);
  rows->row_scales[row] = scaling.row;
  if (rows->wants_factors) write_factors(rows, row, &pair, scaling.factors);
}

static void head_divergence_cpu(const head_divergence_args *args) {
  head_loss_args student = fo_student_head(args), teacher = fo_teacher_head(args);
  fo_order_tokens(&student);
  fo_incoming nothing_late = {.gain = 1.0f};
  for (int64_t index = 0; index < fo_chunk_count(args->hidden.shape[0], args->factors.shape[0]); index++) {
    fo_head_chunk chunk = HEAD_CHUNK_OF(&student, index, nothing_late);
    fo_head_chunk teacher_chunk = HEAD_CHUNK_OF(&teacher, index, nothing_late);
    if (!fo_form_logits(&teacher_chunk, &teacher.bias) || !fo_form_logits(&chunk, &student.bias)) return;
    fo_divergence_rows rows = fo_divergence_rows_of(args, &chunk, &teacher_chunk);
    for (int64_t row = 0; row < *chunk.count; row++) compare_row(&rows, row);
    if (rows.wants_factors && !fo_form_gradients(&chunk)) return;
  }
}

static bool check_aligned(const char *name, const fo_tensor *logits, fo_error *error) {
  return (uintptr_t)logits->data % 16 == 0 || fo_refuse(error, "%s must start at a multiple of 16 bytes", name);
}

static bool check_beta(float beta, float complement, fo_error *error) {
  return (beta >= 0.0f && complement >= 0.0f && fabsf(beta + complement - 1.0f) <= FLT_EPSILON) ||
         fo_refuse(error, "beta and complement are %g and %g but must be between 0 and 1, and add up to 1",
                   (double)beta, (double)complement);
}

static bool check_teacher_width(const fo_tensor *weight, fo_error *error) {
  return fo_check_head_size("teacher_weight", weight->shape[1], "columns", 1, error);
}

static bool head_divergence_check(const head_divergence_args *args, fo_error *error) {
  head_loss_args student = fo_student_head(args), teacher = fo_teacher_head(args);
  fo_loss_settings settings = LOSS_SETTINGS_OF(&teacher);
  return fo_check_head_loss(&student, error) && check_teacher_width(&args->teacher_weight, error) &&
         fo_check_loss_settings(&settings, error) && check_beta(args->beta, args->complement, error) &&
         CONTIGUOUS(teacher_logits, 2) && CONTIGUOUS(teacher_packed, 2) &&
         check_aligned("factors", &args->factors, error) &&
         check_aligned("teacher_logits", &args->teacher_logits, error);
}

static bool head_divergence_check_values(const head_divergence_args *args, fo_error *error) {
  return fo_check_labels(&args->labels, args->weight.shape[0], FO_MASKED_LABEL, error);
}

static bool mask_labels_check(const mask_labels_args *args, fo_error *error) {
  return fo_check_int32("labels", &args->labels, error);
}

static void mask_labels_cpu(const mask_labels_args *args) {
  for (int64_t token = 0; token < args->labels.shape[0]; token++) fo_label_by_mask(args, token);
}

FO_REGISTER_CHECKING_VALUES(linear_divergence, head_divergence, HEAD_DIVERGENCE)
FO_REGISTER(linear_divergence, mask_labels, MASK_LABELS)

FO_EXPORT(MASKED_LABEL)

// The op's own arguments, with the tokens flattened.
#define LINEAR_DIVERGENCE(ARG)                            \
  ARG(IN, hidden, "T", "tokens columns")                  \
  ARG(IN, weight, "T", "classes columns")                 \
  ARG(OPTIONAL_IN, bias, "T", "classes")                  \
  ARG(IN, teacher_hidden, "U", "tokens teacher_columns")  \
  ARG(IN, teacher_weight, "U", "classes teacher_columns") \
  ARG(OPTIONAL_IN, teacher_bias, "U", "classes")          \
  ARG(OPTIONAL_IN, mask, "m", "tokens")                   \
  ARG(OPTIONAL_IN, dloss, "f", "incoming")

FO_REGISTER_CHECK(linear_divergence, linear_divergence, LINEAR_DIVERGENCE,
                  fo_check_head_operands(&args->hidden, &args->weight, error) &&
                      check_teacher_width(&args->teacher_weight, error))
