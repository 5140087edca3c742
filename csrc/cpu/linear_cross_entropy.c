#include "ops/linear_cross_entropy.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/matrix.h"
#include "cpu/span.h"
#include "ops/cross_entropy_math.h"
#include "system/blas.h"

static bool check_contiguous(const char *name, const fo_tensor *tensor, int rank, fo_error *error) {
  bool contiguous = true;
  int64_t elements = 1;
  for (int dim = rank - 1; dim >= 0; dim--) {
    contiguous &= tensor->shape[dim] == 1 || tensor->strides[dim] == elements;
    elements *= tensor->shape[dim];
  }
  return contiguous || elements == 0 || fo_refuse(error, "%s must be contiguous", name);
}
#define CONTIGUOUS(name, rank) check_contiguous(#name, &args->name, rank, error)

static bool check_range(const char *name, int64_t size, const char *unit, int64_t least, fo_error *error) {
  return (size >= least && size <= INT32_MAX) ||
         fo_refuse(error, "%s has %" PRId64 " %s but must have from %" PRId64 " to 2^31 - 1", name, size, unit, least);
}

static bool check_operands(const fo_tensor *hidden, const fo_tensor *weight, fo_error *error) {
  return check_range("hidden", hidden->shape[0], "tokens", 0, error) &&
         check_range("weight", weight->shape[0], "classes", 1, error) &&
         check_range("weight", weight->shape[1], "columns", 1, error);
}

static bool check_size(const char *name, int64_t size, const char *unit, int64_t wanted, fo_error *error) {
  return size == wanted || fo_refuse(error, "%s has %" PRId64 " %s but must have %" PRId64, name, size, unit, wanted);
}

static bool check_gradient_dtype(const char *name, const fo_tensor *gradient, fo_dtype dtype, fo_error *error) {
  return !fo_given(gradient) || gradient->dtype == FO_F32 || gradient->dtype == dtype ||
         fo_refuse_type(error, "%s has dtype %s but must be float32, or have hidden's dtype where it is written once",
                        name, fo_float_name(gradient->dtype));
}

// The arguments that both kernels have.
#define HEAD_ARGUMENTS(ARG)         \
  ARG(IN, hidden, "", "")           \
  ARG(IN, weight, "", "")           \
  ARG(OPTIONAL_IN, dlosses, "", "") \
  CHUNK_STATE(ARG, IN)              \
  HEAD_GRADIENTS(ARG)
typedef struct {
  HEAD_ARGUMENTS(FO_FIELD)
} head_arguments;
#define COPY_ARGUMENT(role, name, dtype, dims) args->name,

static bool check_head(const head_arguments *args, bool kept, fo_error *error) {
  int64_t tokens = args->hidden.shape[0], classes = args->weight.shape[0], chunk = args->factors.shape[0];
  if (!check_operands(&args->hidden, &args->weight, error) || !check_range("factors", chunk, "rows", 1, error)) {
    return false;
  }
  int64_t chunks = fo_chunk_count(tokens, chunk), padded = fo_ceil_div(classes, FO_FACTOR_COLUMNS) * FO_FACTOR_COLUMNS;
  if (kept && chunks > 1) {
    return fo_refuse(error, "factors has %" PRId64 " rows, too few to keep %" PRId64 " tokens", chunk, tokens);
  }
  if (kept && args->hidden.dtype == FO_F16) return fo_refuse_type(error, "factors cannot be kept in float16");
  if (fo_given(&args->dhidden) && args->dhidden.dtype != args->hidden.dtype && !fo_given(&args->parts)) {
    return fo_refuse(error, "parts is needed for a dhidden of another dtype than hidden's");
  }
  return fo_check_dlosses(&args->dlosses, tokens, error) && fo_check_int32("order", &args->order, error) &&
         fo_check_int32("counts", &args->counts, error) &&
         check_size("counts", args->counts.shape[0], "items", chunks + 1, error) &&
         check_size("factors", args->factors.shape[1], "columns", padded, error) &&
         (!fo_given(&args->parts) || check_range("parts", args->parts.shape[0], "splits", 1, error)) &&
         check_gradient_dtype("dhidden", &args->dhidden, args->hidden.dtype, error) &&
         check_gradient_dtype("dweight", &args->dweight, chunks == 1 ? args->hidden.dtype : FO_F32, error) &&
         CONTIGUOUS(order, 1) && CONTIGUOUS(counts, 1) && CONTIGUOUS(factors, 2) && CONTIGUOUS(row_scales, 1) &&
         CONTIGUOUS(dhidden, 2) && CONTIGUOUS(dbias, 1) && CONTIGUOUS(packed, 2) && CONTIGUOUS(parts, 3) &&
         CONTIGUOUS(workspace, 1);
}

static bool head_loss_check(const head_loss_args *args, fo_error *error) {
  int64_t slots = fo_ceil_div(args->weight.shape[0], FO_SUM_COLUMNS) + FO_SPARE_SUMS;
  fo_loss_settings settings = LOSS_SETTINGS_OF(args);
  return check_head(&(head_arguments){HEAD_ARGUMENTS(COPY_ARGUMENT)}, args->keep, error) &&
         fo_check_loss_settings(&settings, error) &&
         (fo_given(&args->packed) || fo_refuse(error, "packed is needed for the logits")) &&
         (!fo_given(&args->sums) || check_size("sums", args->sums.shape[0], "slots", slots, error)) &&
         CONTIGUOUS(sums, 2);
}

static bool head_loss_check_values(const head_loss_args *args, fo_error *error) {
  return fo_check_labels(&args->labels, args->weight.shape[0], args->ignore_index, error);
}

static bool head_gradients_of_kept_check(const head_gradients_of_kept_args *args, fo_error *error) {
  return check_head(&(head_arguments){HEAD_ARGUMENTS(COPY_ARGUMENT)}, true, error) &&
         (fo_given(&args->packed) || !fo_given(&args->dweight) || fo_refuse(error, "packed is needed for dweight"));
}

static fo_tensor vector_of(const void *data, fo_dtype dtype, int64_t length) {
  return (fo_tensor){.data = (void *)data, .dtype = dtype, .shape = {length}, .strides = {1}};
}

static void order_tokens(const head_loss_args *args, int64_t chunks) {
  int64_t tokens = args->hidden.shape[0], chunk = args->factors.shape[0], counted = 0;
  for (int64_t token = 0; token < tokens; token++) counted += fo_load_index(&args->labels, token) != args->ignore_index;

  int32_t *order = args->order.data, *counts = args->counts.data;
  fo_token_results results = {args->losses, args->entropy, args->predicted};
  for (int64_t token = 0, front = 0, back = counted; token < tokens; token++) {
    bool ignored = fo_load_index(&args->labels, token) == args->ignore_index;
    order[ignored ? back++ : front++] = (int32_t)token;
    if (ignored) fo_store_token(&results, token, 0.0f, 0.0f, -1);
  }
  for (int64_t index = 0; index <= chunks; index++) {
    counts[index] = (int32_t)fo_max(0, fo_min(chunk, counted - index * chunk));
  }
}

// Copies the chunk's rows of `hidden` to `packed`, each times its scale if there are any.
static void pack(const fo_head_chunk *chunk, const fo_rows *hidden, const float *scales) {
  float values[FO_SPAN];
  int64_t width = chunk->hidden.shape[1];
  for (int64_t row = 0; row < hidden->count; row++) {
    int64_t token = fo_row_of(hidden, row);
    for (int64_t start = 0; token >= 0 && start < width; start += FO_SPAN) {
      int count = fo_span_length(start, width);
      fo_read_row(&chunk->hidden, token, start, count, values);
      if (scales) fo_scale_span(scales[row], count, values);
      fo_write_row(&chunk->packed, row, start, count, values);
    }
  }
}

static void sum_bias_gradient(const fo_head_chunk *chunk, const fo_rows *factors, const float *scales) {
  fo_tensor weights = vector_of(scales, FO_F32, factors->count);
  float sums[FO_SPAN], *dbias = chunk->dbias.data;
  int64_t classes = chunk->weight.shape[0];
  for (int64_t start = 0; start < classes; start += FO_SPAN) {
    int count = fo_span_length(start, classes);
    fo_sum_rows(factors, &weights, start, count, sums);
    for (int64_t i = 0; i < count; i++) dbias[start + i] = chunk->accumulate ? dbias[start + i] + sums[i] : sums[i];
  }
}

static bool form_gradients(const fo_head_chunk *chunk) {
  // A kept chunk is the caller's, so neither its count nor its order is trusted.
  int64_t rows = chunk->factors.shape[0], counted = fo_max(0, fo_min(*chunk->count, rows));
  fo_tensor order = vector_of(chunk->order, FO_I32, rows);
  fo_rows hidden = {chunk->hidden, &order, 0, counted}, factors = {chunk->factors, NULL, 0, counted};
  if (fo_given(&chunk->dhidden)) fo_fill_rows((fo_rows){chunk->dhidden, &order, counted, rows - counted}, 0.0f);
  if (counted == 0 && chunk->accumulate) return true;

  float *scales = fo_borrow_scratch(counted + 1);
  if (!scales) return false;
  for (int64_t row = 0; row < counted; row++) {
    int64_t token = fo_row_of(&hidden, row);
    scales[row] = token < 0 ? NAN : chunk->row_scales[row] * fo_incoming_at(&chunk->late, token);
  }
  bool done = !fo_given(&chunk->dhidden) || fo_multiply(&(fo_gemm){
                                                .a = factors,
                                                .b = fo_all_rows(fo_transposed(&chunk->weight, 0)),
                                                .c = {chunk->dhidden, &order, 0, counted},
                                                .row_scales = scales,
                                            });
  if (done && fo_given(&chunk->dweight)) {
    pack(chunk, &hidden, scales);
    done = fo_multiply(&(fo_gemm){
        .a = factors,
        .b = {chunk->packed, NULL, 0, counted},
        .c = fo_all_rows(chunk->dweight),
        .over_rows = true,
        .accumulate = chunk->accumulate,
    });
  }
  if (done && fo_given(&chunk->dbias)) sum_bias_gradient(chunk, &factors, scales);
  fo_return_scratch(scales);
  return done;
}

static void head_loss_cpu(const head_loss_args *args) {
  int64_t chunks = fo_chunk_count(args->hidden.shape[0], args->factors.shape[0]);
  order_tokens(args, chunks);
  fo_incoming nothing_late = {.gain = 1.0f};
  for (int64_t index = 0; index < chunks; index++) {
    fo_head_chunk chunk = HEAD_CHUNK_OF(args, index, nothing_late);
    fo_tensor order = vector_of(chunk.order, FO_I32, *chunk.count);
    fo_gemm logits = {
        .a = {args->hidden, &order, 0, *chunk.count},
        .b = fo_all_rows(args->weight),
        .c = {chunk.factors, NULL, 0, *chunk.count},
        .bias = args->bias,
    };
    if (!fo_multiply(&logits)) return;
    fo_logit_rows rows = fo_chunk_logit_rows(args, &chunk);
    fo_logit_rows_cpu(&rows);
    if (fo_wants_factors(args) && !form_gradients(&chunk)) return;
  }
}

static void head_gradients_of_kept_cpu(const head_gradients_of_kept_args *args) {
  fo_incoming late = {args->dlosses, args->divisor, 1.0f};
  fo_head_chunk chunk = HEAD_CHUNK_OF(args, 0, late);
  (void)form_gradients(&chunk);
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

FO_REGISTER_CHECKING_VALUES(linear_cross_entropy, head_loss, HEAD_LOSS)
FO_REGISTER(linear_cross_entropy, head_gradients_of_kept, HEAD_GRADIENTS_OF_KEPT)
FO_REGISTER(linear_cross_entropy, scale_gradient, SCALE_GRADIENT)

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
#define HEAD_RULES check_operands(&args->hidden, &args->weight, error)

FO_REGISTER_CHECK(linear_cross_entropy, linear_cross_entropy, LINEAR_CROSS_ENTROPY, HEAD_RULES)
FO_REGISTER_CHECK(token_log_probs, token_log_probs, TOKEN_LOG_PROBS, HEAD_RULES)
