#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/head.h"
#include "ops/cross_entropy_math.h"

bool fo_check_contiguous(const char *name, const fo_tensor *tensor, int rank, fo_error *error) {
  bool contiguous = true;
  int64_t elements = 1;
  for (int dim = rank - 1; dim >= 0; dim--) {
    contiguous &= tensor->shape[dim] == 1 || tensor->strides[dim] == elements;
    elements *= tensor->shape[dim];
  }
  return contiguous || elements == 0 || fo_refuse(error, "%s must be contiguous", name);
}

bool fo_check_head_size(const char *name, int64_t size, const char *unit, int64_t least, fo_error *error) {
  return (size >= least && size <= INT32_MAX) ||
         fo_refuse(error, "%s has %" PRId64 " %s but must have from %" PRId64 " to 2^31 - 1", name, size, unit, least);
}

bool fo_check_head_operands(const fo_tensor *hidden, const fo_tensor *weight, fo_error *error) {
  return fo_check_head_size("hidden", hidden->shape[0], "tokens", 0, error) &&
         fo_check_head_size("weight", weight->shape[0], "classes", 1, error) &&
         fo_check_head_size("weight", weight->shape[1], "columns", 1, error);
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
  if (!fo_check_head_operands(&args->hidden, &args->weight, error) ||
      !fo_check_head_size("factors", chunk, "rows", 1, error)) {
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
         (!fo_given(&args->parts) || fo_check_head_size("parts", args->parts.shape[0], "splits", 1, error)) &&
         check_gradient_dtype("dhidden", &args->dhidden, args->hidden.dtype, error) &&
         check_gradient_dtype("dweight", &args->dweight, chunks == 1 ? args->hidden.dtype : FO_F32, error) &&
         CONTIGUOUS(order, 1) && CONTIGUOUS(counts, 1) && CONTIGUOUS(factors, 2) && CONTIGUOUS(row_scales, 1) &&
         CONTIGUOUS(dhidden, 2) && CONTIGUOUS(dbias, 1) && CONTIGUOUS(packed, 2) && CONTIGUOUS(parts, 3) &&
         CONTIGUOUS(workspace, 1);
}

bool fo_check_head_loss(const head_loss_args *args, fo_error *error) {
  int64_t slots = fo_ceil_div(args->weight.shape[0], FO_SUM_COLUMNS) + FO_SPARE_SUMS;
  fo_loss_settings settings = LOSS_SETTINGS_OF(args);
  return check_head(&(head_arguments){HEAD_ARGUMENTS(COPY_ARGUMENT)}, args->keep, error) &&
         fo_check_loss_settings(&settings, error) &&
         (fo_given(&args->packed) || fo_refuse(error, "packed is needed for the logits")) &&
         (!fo_given(&args->sums) || check_size("sums", args->sums.shape[0], "slots", slots, error)) &&
         CONTIGUOUS(sums, 2);
}

bool fo_check_kept_head(const head_gradients_of_kept_args *args, fo_error *error) {
  return check_head(&(head_arguments){HEAD_ARGUMENTS(COPY_ARGUMENT)}, true, error) &&
         (fo_given(&args->packed) || !fo_given(&args->dweight) || fo_refuse(error, "packed is needed for dweight"));
}
