// Makes valid offsets for grouped_linear.h from a user's row counts or offsets, and stops at bad ones.
#pragma once

#include "ops/grouped_linear.h"

// From the row counts of consecutive groups, which must add up to `rows`.
#define SPLIT_OFFSETS(ARG)         \
  ARG(IN, m_splits, "i", "groups") \
  ARG(OUT, offsets, "i", "groups") \
  ARG(INTEGER, rows, "", "")
FO_DECLARE(split_offsets, SPLIT_OFFSETS)

// The same for counts on the host. They reach a GPU among the launch's parameters, so nothing waits for a copy.
#define HOST_SPLIT_OFFSETS(ARG)    \
  ARG(INTEGERS, m_splits, "", "")  \
  ARG(OUT, offsets, "i", "groups") \
  ARG(INTEGER, rows, "", "")
FO_DECLARE(host_split_offsets, HOST_SPLIT_OFFSETS)

// A copy. The GEMMs read it, so a compiler cannot drop the check, and nothing can change it before backward.
#define CHECK_OFFSETS(ARG)         \
  ARG(IN, offsets, "i", "groups")  \
  ARG(OUT, checked, "i", "groups") \
  ARG(INTEGER, rows, "", "")
FO_DECLARE(check_offsets, CHECK_OFFSETS)

#define FO_BAD_SPLIT "m_splits[%lld] is %lld but must be in [0, 2^31)"
#define FO_BAD_TOTAL "m_splits adds up to %lld but x has %lld rows"
#define FO_BAD_OFFSET "offsets[%lld] is %lld but must be from %lld, where its group starts, to x's %lld rows"

// Such counts cannot overflow their total.
FO_INLINE bool fo_split_is_valid(int64_t count) {
  return count >= 0 && count <= INT32_MAX;
}

FO_INLINE void fo_store_offset(const fo_tensor *offsets, int64_t group, int64_t end) {
  if (offsets->dtype == FO_I32) {
    ((int32_t *)offsets->data)[group * offsets->strides[0]] = (int32_t)end;
  } else {
    ((int64_t *)offsets->data)[group * offsets->strides[0]] = end;
  }
}
