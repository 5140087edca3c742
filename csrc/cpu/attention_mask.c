#include "ops/attention_mask.h"

#include "ops/split_offsets.h"

static bool attention_mask_check(const attention_mask_args *args, fo_error *error) {
  if (args->window < 1) return fo_refuse(error, "window is %lld but must be at least 1", (long long)args->window);
  if (fo_given(&args->cu_seqlens) ? args->bounds.shape[0] != args->cu_seqlens.shape[0] + 1 : fo_given(&args->bounds)) {
    return fo_refuse(error, "bounds must come with cu_seqlens, and be longer by one");
  }
  return attention_check_mask(&args->spans, &args->bounds, error);
}

static bool attention_mask_check_values(const attention_mask_args *args, fo_error *error) {
  long long positions = args->spans.shape[1];
  if (!fo_check_boundaries(&args->cu_seqlens, positions, error)) return false;
  for (long long token = 0; token < args->key_ranges.shape[0] * positions; token++) {
    if (attention_range_is_valid(&args->key_ranges, token / positions, token % positions)) continue;
    return fo_refuse(error, FO_BAD_KEY_RANGE, token / positions, token % positions, positions);
  }
  return true;
}

static void attention_mask_cpu(const attention_mask_args *args) {
  for (int64_t index = 0; index < args->bounds.shape[0]; index++) {
    fo_store_offset(&args->bounds, index, attention_bound(args, index));
  }
  for (int64_t sequence = 0; sequence < args->spans.shape[0]; sequence++) {
    for (int position = 0; position < args->spans.shape[1]; position++) attention_write_spans(args, sequence, position);
  }
}

FO_REGISTER_CHECKING_VALUES(attention, attention_mask, ATTENTION_MASK)
