#include "ops/linear_cross_entropy.h"

#include "cpu/checks.h"
#include "cpu/head.h"
#include "cpu/span.h"
#include "ops/cross_entropy_math.h"

static bool head_loss_check(const head_loss_args *args, fo_error *error) {
  return fo_check_head_loss(args, error);
}

static bool head_loss_check_values(const head_loss_args *args, fo_error *error) {
  return fo_check_labels(&args->labels, args->weight.shape[0], args->ignore_index, error);
}

static void head_loss_cpu(const head_loss_args *args) {
  int64_t chunks = fo_chunk_count(args->hidden.shape[0], args->factors.shape[0]);
  fo_order_tokens(args);
  fo_incoming nothing_late = {.gain = 1.0f};
  for (int64_t index = 0; index < chunks; index++) {
    fo_head_chunk chunk = HEAD_CHUNK_OF(args, index, nothing_late);
    if (!fo_form_logits(&chunk, &args->bias)) return;
    fo_logit_rows rows = fo_chunk_logit_rows(args, &chunk);
    fo_logit_rows_cpu(&rows);
    if (fo_wants_factors(args) && !fo_form_gradients(&chunk)) return;
  }
}

static bool head_gradients_of_kept_check(const head_gradients_of_kept_args *args, fo_error *error) {
  return fo_check_kept_head(args, error);
}

static void head_gradients_of_kept_cpu(const head_gradients_of_kept_args *args) {
  fo_incoming late = {args->dlosses, args->divisor, 1.0f};
  fo_head_chunk chunk = HEAD_CHUNK_OF(args, 0, late);
  (void)fo_form_gradients(&chunk);
}

static bool scale_gradient_check(const scale_gradient_args *args, fo_error *error) {
  return CONTIGUOUS(gradient, 1) && CONTIGUOUS(scaled, 1);
}

static void scale_gradient_cpu(const scale_gradient_args *args) {
  float scale = fo_incoming_at(&(fo_incoming){args->dloss, args->divisor, args->gain}, 0), values[FO_SPAN];
  int64_t elements = args->gradient.shape[0];
  for (int64_t start = 0; start < elements; start += FO_SPAN) {
    int count = fo_span_length(start, elements);
    fo_read_vector(&args->gradient, start, count, values);
    fo_scale_span(scale, count, values);
    fo_write_span(&args->scaled, start, 1, count, values);
  }
}

static bool scale_directions_check(const scale_directions_args *args, fo_error *error) {
  (void)args, (void)error;
  return true;
}

static void scale_directions_cpu(const scale_directions_args *args) {
  float values[FO_SPAN];
  int64_t width = args->dhidden.shape[1];
  for (int64_t token = 0; token < args->dhidden.shape[0]; token++) {
    for (int64_t start = 0; start < width; start += FO_SPAN) {
      int count = fo_span_length(start, width);
      fo_read_row(&args->directions, token, start, count, values);
      fo_scale_span(fo_direction_scale(args, token), count, values);
      fo_write_row(&args->dhidden, token, start, count, values);
    }
  }
}

FO_REGISTER_CHECKING_VALUES(linear_cross_entropy, head_loss, HEAD_LOSS)
FO_REGISTER(linear_cross_entropy, head_gradients_of_kept, HEAD_GRADIENTS_OF_KEPT)
FO_REGISTER(linear_cross_entropy, scale_gradient, SCALE_GRADIENT)
FO_REGISTER(linear_cross_entropy, scale_directions, SCALE_DIRECTIONS)

FO_EXPORT(FACTOR_COLUMNS)
FO_EXPORT(SUM_COLUMNS)
FO_EXPORT(SPARE_SUMS)

// The ops' own arguments, with the tokens flattened. An incoming gradient has an item for each token, or just one.
#define HEAD(ARG, gradient)                   \
  ARG(IN, hidden, "T", "tokens columns")      \
  ARG(IN, weight, "T", "classes columns")     \
  ARG(OPTIONAL_IN, bias, "T", "classes")      \
  ARG(IN, labels, "i", "tokens")              \
  ARG(OPTIONAL_IN, gradient, "f", "incoming") \
  ARG(OPTIONAL_IN, dentropy, "f", "tokens")
#define LINEAR_CROSS_ENTROPY(ARG) HEAD(ARG, dloss)
#define TOKEN_LOG_PROBS(ARG) HEAD(ARG, dlog_probs)
#define HEAD_RULES fo_check_head_operands(&args->hidden, &args->weight, error)

FO_REGISTER_CHECK(linear_cross_entropy, linear_cross_entropy, LINEAR_CROSS_ENTROPY, HEAD_RULES)
FO_REGISTER_CHECK(token_log_probs, token_log_probs, TOKEN_LOG_PROBS, HEAD_RULES)
