#include "cpu/head.h"

#include "cpu/matrix.h"
#include "cpu/span.h"
#include "system/blas.h"

static fo_tensor vector_of(const void *data, fo_dtype dtype, int64_t length) {
  return (fo_tensor){.data = (void *)data, .dtype = dtype, .shape = {length}, .strides = {1}};
}

void fo_order_tokens(const head_loss_args *args) {
  int64_t tokens = args->hidden.shape[0], chunk = args->factors.shape[0], counted = 0;
  for (int64_t token = 0; token < tokens; token++) counted += fo_load_index(&args->labels, token) != args->ignore_index;

  int32_t *order = args->order.data, *counts = args->counts.data;
  fo_token_results results = {args->losses, args->entropy, args->predicted};
  for (int64_t token = 0, front = 0, back = counted; token < tokens; token++) {
    bool ignored = fo_load_index(&args->labels, token) == args->ignore_index;
    order[ignored ? back++ : front++] = (int32_t)token;
    if (ignored) fo_store_token(&results, token, 0.0f, 0.0f, -1);
  }
  for (int64_t index = 0; index <= fo_chunk_count(tokens, chunk); index++) {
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

bool fo_form_logits(const fo_head_chunk *chunk, const fo_tensor *bias) {
  fo_tensor order = vector_of(chunk->order, FO_I32, *chunk->count);
  pack(chunk, &(fo_rows){chunk->hidden, &order, 0, *chunk->count}, NULL);
  return fo_multiply(&(fo_gemm){
      .a = {chunk->packed, NULL, 0, *chunk->count},
      .b = fo_all_rows(chunk->weight),
      .c = {chunk->factors, NULL, 0, *chunk->count},
      .bias = *bias,
  });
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

bool fo_form_gradients(const fo_head_chunk *chunk) {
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
