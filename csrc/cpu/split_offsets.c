#include "ops/split_offsets.h"

#include <inttypes.h>

static bool check_sizes(const fo_tensor *offsets, int64_t rows, fo_error *error) {
  return (rows >= 0 && rows <= INT32_MAX && offsets->shape[0] <= INT32_MAX) ||
         fo_refuse(error, "there are %" PRId64 " rows and %" PRId64 " offsets, but each must be in [0, 2^31)", rows,
                   offsets->shape[0]);
}

static bool split_offsets_check(const split_offsets_args *args, fo_error *error) {
  return check_sizes(&args->offsets, args->rows, error);
}

static void split_offsets_cpu(const split_offsets_args *args) {
  int64_t groups = args->offsets.shape[0], total = 0, end = 0;
  for (int64_t group = 0; group < groups; group++) total += fo_load_split(args, group);
  for (int64_t group = 0; group < groups; group++) {
    end += fo_load_split(args, group);
    fo_store_offset(&args->offsets, group, total == args->rows ? end : -1);
  }
}

static bool host_split_offsets_check(const host_split_offsets_args *args, fo_error *error) {
  if (args->m_splits.count != args->offsets.shape[0]) {
    return fo_refuse(error, "m_splits has %" PRId64 " groups but offsets has %" PRId64, args->m_splits.count,
                     args->offsets.shape[0]);
  }
  int64_t total = 0;
  for (int64_t group = 0; group < args->m_splits.count; group++) {
    int64_t count = args->m_splits.values[group];
    if (count < 0 || count > INT32_MAX) {
      return fo_refuse(error, "m_splits[%" PRId64 "] is %" PRId64 " but must be in [0, 2^31)", group, count);
    }
    total += count;
  }
  if (total != args->rows) {
    return fo_refuse(error, "m_splits adds up to %" PRId64 " but x has %" PRId64 " rows", total, args->rows);
  }
  return check_sizes(&args->offsets, args->rows, error);
}

static void host_split_offsets_cpu(const host_split_offsets_args *args) {
  int64_t end = 0;
  for (int64_t group = 0; group < args->m_splits.count; group++) {
    end += args->m_splits.values[group];
    fo_store_offset(&args->offsets, group, end);
  }
}

FO_REGISTER(linear, split_offsets, SPLIT_OFFSETS)
FO_REGISTER(linear, host_split_offsets, HOST_SPLIT_OFFSETS)
