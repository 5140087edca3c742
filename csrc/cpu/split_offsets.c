#include "ops/split_offsets.h"

#include <inttypes.h>

#include "cpu/checks.h"

static bool check_sizes(const fo_tensor *offsets, int64_t rows, fo_error *error) {
  return (rows >= 0 && rows <= INT32_MAX && offsets->shape[0] <= INT32_MAX) ||
         fo_refuse(error, "there are %" PRId64 " rows and %" PRId64 " offsets, but each must be in [0, 2^31)", rows,
                   offsets->shape[0]);
}

static bool split_offsets_check(const split_offsets_args *args, fo_error *error) {
  return check_sizes(&args->offsets, args->rows, error);
}

static bool check_splits(const fo_tensor *m_splits, int64_t rows, fo_error *error) {
  long long total = 0;
  for (long long group = 0; group < m_splits->shape[0]; group++) {
    long long count = fo_load_index(m_splits, group);
    if (!fo_split_is_valid(count)) return fo_refuse(error, FO_BAD_SPLIT, group, count);
    total += count;
  }
  return total == rows || fo_refuse(error, FO_BAD_TOTAL, total, (long long)rows);
}

static bool split_offsets_check_values(const split_offsets_args *args, fo_error *error) {
  return check_splits(&args->m_splits, args->rows, error);
}

static void split_offsets_cpu(const split_offsets_args *args) {
  uint64_t end = 0;
  for (int64_t group = 0; group < args->offsets.shape[0]; group++) {
    end += (uint64_t)fo_load_index(&args->m_splits, group);
    fo_store_offset(&args->offsets, group, (int64_t)end);
  }
}

static bool host_split_offsets_check(const host_split_offsets_args *args, fo_error *error) {
  if (args->m_splits.count != args->offsets.shape[0]) {
    return fo_refuse(error, "m_splits has %" PRId64 " groups but offsets has %" PRId64, args->m_splits.count,
                     args->offsets.shape[0]);
  }
  fo_tensor counts = {
      .data = (void *)args->m_splits.values, .dtype = FO_I64, .shape = {args->m_splits.count}, .strides = {1}};
  return check_splits(&counts, args->rows, error) && check_sizes(&args->offsets, args->rows, error);
}

static void host_split_offsets_cpu(const host_split_offsets_args *args) {
  int64_t end = 0;
  for (int64_t group = 0; group < args->m_splits.count; group++) {
    end += args->m_splits.values[group];
    fo_store_offset(&args->offsets, group, end);
  }
}

static bool check_offsets_check(const check_offsets_args *args, fo_error *error) {
  if (args->checked.dtype == FO_I32 && args->offsets.dtype == FO_I64) {
    return fo_refuse_type(error, "checked has dtype int32 but offsets has int64");
  }
  return fo_check_groups("offsets", &args->offsets, &args->offsets, error);
}

static bool check_offsets_check_values(const check_offsets_args *args, fo_error *error) {
  for (long long group = 0; group < args->offsets.shape[0]; group++) {
    if (fo_group_is_valid(&args->offsets, group, args->rows)) continue;
    long long start = fo_group_end(&args->offsets, group - 1, args->rows), end = fo_load_index(&args->offsets, group);
    return fo_refuse(error, FO_BAD_OFFSET, group, end, start, (long long)args->rows);
  }
  return true;
}

static void check_offsets_cpu(const check_offsets_args *args) {
  for (int64_t group = 0; group < args->offsets.shape[0]; group++) {
    fo_store_offset(&args->checked, group, fo_load_index(&args->offsets, group));
  }
}

FO_REGISTER_CHECKING_VALUES(grouped_linear, check_offsets, CHECK_OFFSETS)
FO_REGISTER_CHECKING_VALUES(linear, split_offsets, SPLIT_OFFSETS)
FO_REGISTER(linear, host_split_offsets, HOST_SPLIT_OFFSETS)
