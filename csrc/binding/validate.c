#include "binding/validate.h"

#include <inttypes.h>
#include <stdio.h>

// Small enough to return by value, so that messages can be built in one expression.
typedef struct {
  char text[120];
} label;

static label shape_label(const int64_t *shape, int rank) {
  label result = {"["};
  size_t used = 1;
  for (int dim = 0; dim < rank; dim++) {
    const char *comma = dim > 0 ? ", " : "";
    if (used + 32 > sizeof result.text) {
      used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s...", comma);
      break;
    }
    used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64, comma, shape[dim]);
  }
  result.text[used] = ']';
  return result;
}

static label dtype_label(DLDataType dtype) {
  static const char *const families[] = {"int", "uint", "float", NULL, "bfloat", "complex"};
  label result = {"bool"};
  if (dtype.code == DL_BOOL) return result;
  if (dtype.lanes == 1 && dtype.code <= DL_COMPLEX && families[dtype.code]) {
    (void)snprintf(result.text, sizeof result.text, "%s%d", families[dtype.code], dtype.bits);
  } else {
    (void)snprintf(result.text, sizeof result.text, "DLPack type %d (%d x %d bits)", dtype.code, dtype.lanes,
                   dtype.bits);
  }
  return result;
}

static label device_label(DLDevice device) {
  label result = {"cpu"};
  if (device.device_type == DL_CUDA) (void)snprintf(result.text, sizeof result.text, "cuda:%d", device.device_id);
  return result;
}

static const DLDataType dtypes[FO_DTYPE_COUNT] = {
    [FO_F32] = {DL_FLOAT, 32, 1}, [FO_BF16] = {DL_BFLOAT, 16, 1}, [FO_F16] = {DL_FLOAT, 16, 1},
    [FO_I32] = {DL_INT, 32, 1},   [FO_I64] = {DL_INT, 64, 1},     [FO_BYTE] = {DL_UINT, 8, 1},
    [FO_BOOL] = {DL_BOOL, 8, 1},
};

static fo_dtype find_dtype(DLDataType given) {
  for (int dtype = FO_F32; dtype < FO_DTYPE_COUNT; dtype++) {
    if (dtypes[dtype].code == given.code && dtypes[dtype].bits == given.bits && given.lanes == 1)
      return (fo_dtype)dtype;
  }
  return FO_ABSENT;
}

static bool check_dtype(const fo_argument *argument, DLDataType given, fo_agreed *agreed, fo_error *error) {
  const char *name = argument->name;
  fo_dtype dtype = find_dtype(given);
  char letter = argument->dtype[0];
  if (letter == 'f') {
    return dtype == FO_F32 ||
           fo_refuse_type(error, "%s has dtype %s but must be float32", name, dtype_label(given).text);
  }
  if (letter == 'b') {
    return dtype == FO_BYTE ||
           fo_refuse_type(error, "%s has dtype %s but must be uint8", name, dtype_label(given).text);
  }
  if (letter == 'm') {
    return dtype == FO_BOOL || dtype == FO_I32 || dtype == FO_I64 ||
           fo_refuse_type(error, "%s has dtype %s but must be bool, int32 or int64", name, dtype_label(given).text);
  }
  if (letter == 'i') {
    return dtype == FO_I32 || dtype == FO_I64 ||
           fo_refuse_type(error, "%s has dtype %s but must be int32 or int64", name, dtype_label(given).text);
  }
  if (dtype != FO_F32 && dtype != FO_BF16 && dtype != FO_F16) {
    return fo_refuse_type(error, "%s has dtype %s but must be float32, bfloat16 or float16", name,
                          dtype_label(given).text);
  }
  int slot = letter - 'A';
  if (!agreed->dtypes[slot].by) {
    agreed->dtypes[slot].by = name;
    agreed->dtypes[slot].dtype = dtype;
  }
  return agreed->dtypes[slot].dtype == dtype ||
         fo_refuse_type(error, "%s has dtype %s but %s has %s", name, dtype_label(given).text, agreed->dtypes[slot].by,
                        dtype_label(dtypes[agreed->dtypes[slot].dtype]).text);
}

static bool check_device(const char *name, DLDevice device, fo_agreed *agreed, fo_error *error) {
  if (device.device_type == DL_CPU || device.device_type == DL_CUDA_HOST) device = (DLDevice){DL_CPU, 0};
  if (device.device_type == DL_CUDA_MANAGED) device.device_type = DL_CUDA;
  if (device.device_type != DL_CPU && device.device_type != DL_CUDA) {
    return fo_refuse(error, "%s is on a device of DLPack type %d but must be on the CPU or a CUDA device", name,
                     device.device_type);
  }
  if (device.device_id < 0) return fo_refuse(error, "%s reports an impossible device, cuda:%d", name, device.device_id);
  if (!agreed->device_by) {
    agreed->device_by = name;
    agreed->device = device;
  }
  return (device.device_type == agreed->device.device_type && device.device_id == agreed->device.device_id) ||
         fo_refuse(error, "%s is on device %s but %s is on %s", name, device_label(device).text, agreed->device_by,
                   device_label(agreed->device).text);
}

// Checks that the producer's description is possible, and gives each dimension a meaningful stride.
static bool check_layout(const char *name, const DLTensor *given, bool written, int64_t *strides, fo_error *error) {
  const int64_t limit = INT64_C(1) << 56;  // leaves room for byte offsets and rounding up
  if (given->ndim < 0 || given->ndim > FO_MAX_RANK || (given->ndim > 0 && !given->shape)) {
    return fo_refuse(error, "%s reports an impossible shape, of %d dimensions", name, given->ndim);
  }
  int64_t count = 1;
  bool empty = false, overlapping = false;
  for (int dim = given->ndim - 1; dim >= 0; dim--) {
    int64_t size = given->shape[dim], span = 0;
    strides[dim] = size <= 1 ? 0 : given->strides ? given->strides[dim] : count;
    if (size < 0 || __builtin_mul_overflow(count, fo_max(size, 1), &count) || count > limit ||
        __builtin_mul_overflow(size, strides[dim], &span) || span > limit || span < -limit) {
      return fo_refuse(error, "%s reports an impossible shape or strides: its shape is %s", name,
                       shape_label(given->shape, given->ndim).text);
    }
    empty |= size == 0;
    overlapping |= size > 1 && strides[dim] == 0;
  }
  if (given->byte_offset > (uint64_t)limit) {
    return fo_refuse(error, "%s reports an impossible byte offset, %" PRIu64, name, given->byte_offset);
  }
  if (empty) return true;
  if (!given->data) return fo_refuse(error, "%s has elements but no memory", name);
  if (((uintptr_t)given->data + given->byte_offset) & (given->dtype.bits / 8u - 1)) {
    return fo_refuse(error, "%s is not aligned to the size of its elements", name);
  }
  return !(written && overlapping) || fo_refuse(error, "%s is an output but is broadcast", name);
}

static bool has_elements(const DLTensor *given) {
  for (int dim = 0; dim < given->ndim; dim++) {
    if (given->shape[dim] == 0) return false;
  }
  return true;
}

static bool check_leading(const char *name, const int64_t *shape, int rank, fo_agreed *agreed, fo_error *error) {
  if (!agreed->leading_by) {
    agreed->leading_by = name;
    agreed->leading_rank = rank;
    for (int dim = 0; dim < rank; dim++) agreed->leading[dim] = shape[dim];
  }
  bool same = rank == agreed->leading_rank;
  for (int dim = 0; same && dim < rank; dim++) same = shape[dim] == agreed->leading[dim];
  return same || fo_refuse(error, "%s has leading shape %s but %s has %s", name, shape_label(shape, rank).text,
                           agreed->leading_by, shape_label(agreed->leading, agreed->leading_rank).text);
}

// Turns the leading dimensions into the matrix's rows.
static bool merge_leading(const char *name, const int64_t *shape, const int64_t *strides, int rank, fo_tensor *matrix,
                          fo_error *error) {
  int64_t rows = 1;
  for (int dim = 0; dim < rank; dim++) rows *= shape[dim];
  matrix->shape[0] = rows;
  if (rows == 0) return true;
  int64_t run = 1, run_stride = 0;
  for (int dim = rank - 1; dim >= 0; dim--) {
    if (shape[dim] == 1) continue;
    if (run > 1 && strides[dim] != run * run_stride) {
      if (matrix->folds == FO_MAX_FOLDS || rows > UINT32_MAX) {
        return fo_refuse(error, "%s has too many leading dimensions or rows for its strides; make it contiguous", name);
      }
      matrix->fold_sizes[matrix->folds] = (uint32_t)run;
      matrix->fold_strides[matrix->folds++] = run_stride;
      run = 1;
    }
    // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): it cannot see that fo_refuse returns false
    if (run == 1) run_stride = strides[dim];
    run *= shape[dim];
  }
  matrix->strides[0] = run_stride;
  return true;
}

static bool check_size(const fo_signature *signature, const char *name, int dim_name, int64_t size, fo_agreed *agreed,
                       fo_error *error) {
  if (!agreed->dims[dim_name].by) {
    agreed->dims[dim_name].by = name;
    agreed->dims[dim_name].size = size;
  }
  fo_word word = signature->names[dim_name];
  return size == agreed->dims[dim_name].size ||
         fo_refuse(error, "%s has %" PRId64 " %.*s but %s has %" PRId64, name, size, word.length, word.text,
                   agreed->dims[dim_name].by, agreed->dims[dim_name].size);
}

static bool refuse_shape(const fo_argument *argument, const DLTensor *given, fo_error *error) {
  return fo_refuse(error, "%s has shape %s but must be [%s]", argument->name,
                   shape_label(given->shape, given->ndim).text, argument->dims);
}

static bool flatten(const fo_signature *signature, int index, const DLTensor *given, const int64_t *strides,
                    fo_agreed *agreed, fo_tensor *vector, fo_error *error) {
  const char *name = signature->kernel->arguments[index].name;
  int64_t count = 1;
  bool contiguous = true;
  for (int dim = given->ndim - 1; dim >= 0; dim--) {
    contiguous &= given->shape[dim] == 1 || strides[dim] == count;
    count *= given->shape[dim];
  }
  if (!contiguous && count > 0) {
    return fo_refuse(error, "%s has shape %s and strides %s but must be contiguous", name,
                     shape_label(given->shape, given->ndim).text, shape_label(strides, given->ndim).text);
  }
  vector->shape[0] = count, vector->strides[0] = count > 1;
  return check_size(signature, name, signature->patterns[index].names[0], count, agreed, error);
}

static bool match_dims(const fo_signature *signature, int index, const DLTensor *given, const int64_t *strides,
                       int64_t parts, fo_agreed *agreed, fo_tensor *tensor, fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  const fo_pattern *pattern = &signature->patterns[index];
  const char *name = argument->name;
  int extra = given->ndim - pattern->count;  // -1 when the optional dimension is missing
  if (extra < (pattern->first_optional || fo_is_list(argument->role) ? -1 : 0) || (extra > 0 && !pattern->leading)) {
    return refuse_shape(argument, given, error);
  }
  if (pattern->leading) {
    int rank = extra > 0 ? extra : 0;
    if (!check_leading(name, given->shape, rank, agreed, error) ||
        !merge_leading(name, given->shape, strides, rank, tensor, error)) {
      return false;
    }
  }
  for (int dim = 0; dim < pattern->count; dim++) {
    int from = extra + dim, to = pattern->leading ? 1 : dim;
    tensor->shape[to] = from < 0 ? 1 : given->shape[from];
    // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): it cannot see that fo_refuse returns false
    tensor->strides[to] = from < 0 ? 0 : strides[from];
    if (pattern->names[dim] < 0) {
      if (tensor->shape[to] != pattern->sizes[dim]) return refuse_shape(argument, given, error);
    } else if (!check_size(signature, name, pattern->names[dim], tensor->shape[to] * (dim == 0 ? parts : 1), agreed,
                           error)) {
      return false;
    }
  }
  return true;
}

bool fo_validate(const fo_signature *signature, int index, const fo_view *view, int64_t parts, fo_agreed *agreed,
                 fo_tensor *tensor, fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  const DLTensor *given = &view->tensor;
  const char *name = argument->name;
  bool written = fo_is_written(argument->role);
  int64_t strides[FO_MAX_RANK];
  if (!check_dtype(argument, given->dtype, agreed, error) || !check_device(name, given->device, agreed, error) ||
      !check_layout(name, given, written, strides, error)) {
    return false;
  }
  if (written && view->read_only) return fo_refuse(error, "%s is an output but is read-only", name);

  bool fits = signature->patterns[index].flat
                  ? flatten(signature, index, given, strides, agreed, tensor, error)
                  : match_dims(signature, index, given, strides, parts, agreed, tensor, error);
  if (!fits) return false;
  agreed->writes |= written && has_elements(given);
  tensor->dtype = find_dtype(given->dtype);
  tensor->data = given->data ? (char *)given->data + given->byte_offset : NULL;
  return true;
}

bool fo_validate_part(const fo_signature *signature, int index, const fo_view *view, int64_t part,
                      const fo_tensor *first, fo_agreed *agreed, int64_t *start, fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  const char *name = argument->name;
  const DLTensor *given = &view->tensor;
  bool written = fo_is_written(argument->role);
  int64_t strides[FO_MAX_RANK] = {0};
  if (find_dtype(given->dtype) != first->dtype) {
    return fo_refuse_type(error, "%s[%" PRId64 "] has dtype %s but %s[0] has %s", name, part,
                          dtype_label(given->dtype).text, name, dtype_label(dtypes[first->dtype]).text);
  }
  if (!check_device(name, given->device, agreed, error) || !check_layout(name, given, written, strides, error))
    return false;
  if (written && view->read_only) return fo_refuse(error, "%s[%" PRId64 "] is an output but is read-only", name, part);

  int rank = signature->patterns[index].count, skipped = given->ndim < rank && first->shape[0] == 1;
  size_t bytes = (size_t)(rank - skipped) * sizeof(int64_t);
  if (given->ndim != rank - skipped || (bytes > 0 && memcmp(given->shape, first->shape + skipped, bytes) != 0)) {
    return fo_refuse(error, "%s[%" PRId64 "] has shape %s but must be %s, as %s[0] is", name, part,
                     shape_label(given->shape, given->ndim).text,
                     shape_label(first->shape + skipped, rank - skipped).text, name);
  }
  *start = 0;
  if (!has_elements(given)) return true;
  if (memcmp(strides, first->strides + skipped, bytes) != 0) {
    return fo_refuse(error, "%s[%" PRId64 "] has strides %s but %s[0] has %s", name, part,
                     shape_label(strides, given->ndim).text, name,
                     shape_label(first->strides + skipped, given->ndim).text);
  }
  *start = (int64_t)((uintptr_t)given->data + given->byte_offset - (uintptr_t)first->data) / fo_item_size(first->dtype);
  return true;
}
