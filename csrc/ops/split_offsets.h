// Turns the row counts of consecutive groups into the offsets of grouped_linear.h. They must add up to `rows`.
#pragma once

#include "ops/grouped_linear.h"

// Counts that are negative or do not add up make every offset -1, so that whatever uses them is NaN.
#define SPLIT_OFFSETS(ARG)         \
  ARG(IN, m_splits, "i", "groups") \
  ARG(OUT, offsets, "i", "groups") \
  ARG(INTEGER, rows, "", "")
FO_DECLARE(split_offsets, SPLIT_OFFSETS)

// The same for counts on the host, where bad ones are refused. They reach a GPU among the launch's parameters, so
// nothing waits for a copy.
#define HOST_SPLIT_OFFSETS(ARG)    \
  ARG(INTEGERS, m_splits, "", "")  \
  ARG(OUT, offsets, "i", "groups") \
  ARG(INTEGER, rows, "", "")
FO_DECLARE(host_split_offsets, HOST_SPLIT_OFFSETS)

// An impossible count becomes one that spoils the total, and cannot overflow it.
FO_INLINE int64_t fo_load_split(const split_offsets_args *args, int64_t group) {
  int64_t count = fo_load_index(&args->m_splits, group);
  return count >= 0 && count <= args->rows ? count : args->rows + 1;
}

FO_INLINE void fo_store_offset(const fo_tensor *offsets, int64_t group, int64_t end) {
  if (offsets->dtype == FO_I32) {
    ((int32_t *)offsets->data)[group * offsets->strides[0]] = (int32_t)end;
  } else {
    ((int64_t *)offsets->data)[group * offsets->strides[0]] = end;
  }
}
