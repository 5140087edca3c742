// Describes attention's mask in memory that is linear in the length.
//
// `spans` has four positions for each token: the first key that it sees and the one after the last, then the same for
// the queries that see it. None of the four falls from one token to the next, so a tile's first and last tokens bound
// what it needs.
//
// A document is a sequence, or with `cu_seqlens` a part of the only sequence. `bounds` is then a checked copy of those
// with the length after them, which makes the tokens that are left over one more document. They see nothing.
#pragma once

#include "ops/grouped_linear.h"

// A query sees the keys of its document that `causal`, `window` and `key_ranges` all allow. The window reaches
// window - 1 keys each way. `key_ranges` has a first key and an end for each query, and neither may fall.
#define ATTENTION_MASK(ARG)                                  \
  ARG(OPTIONAL_IN, cu_seqlens, "i", "boundaries")            \
  ARG(OPTIONAL_IN, key_ranges, "i", "sequences positions 2") \
  ARG(OUT, spans, "i", "sequences positions 4")              \
  ARG(OPTIONAL_OUT, bounds, "i", "bounds")                   \
  ARG(FLAG, causal, "", "")                                  \
  ARG(INTEGER, window, "", "")
FO_DECLARE(attention_mask, ATTENTION_MASK)

#define FO_BAD_BOUNDARY \
  "cu_seqlens[%lld] is %lld, but they must start at 0, never fall, and stay within the %lld tokens"
#define FO_BAD_KEY_RANGE \
  "key_ranges[%lld, %lld] is not a range within the %lld positions, or starts or ends before the one before it"

typedef struct {
  int first, end;
} attention_span;

FO_INLINE int attention_clamp(int64_t value, int64_t least, int64_t most) {
  return (int)fo_min(fo_max(value, least), most);
}

// Clamped, so that no table can lead a kernel out of bounds.
FO_INLINE attention_span attention_span_at(const fo_tensor *spans, int64_t sequence, int64_t position, bool of_key) {
  const int32_t *row = (const int32_t *)spans->data + sequence * spans->strides[0] + position * spans->strides[1];
  attention_span span;
  span.first = attention_clamp(row[(of_key ? 2 : 0) * spans->strides[2]], 0, spans->shape[1]);
  span.end = attention_clamp(row[(of_key ? 3 : 1) * spans->strides[2]], span.first, spans->shape[1]);
  return span;
}

// These two serve every op that takes `cu_seqlens`.
FO_INLINE bool fo_boundary_is_valid(const fo_tensor *cu_seqlens, int64_t index, int64_t tokens) {
  int64_t boundary = fo_load_index(cu_seqlens, index);
  return index == 0 ? boundary == 0 : boundary >= fo_load_index(cu_seqlens, index - 1) && boundary <= tokens;
}

static inline bool fo_check_boundaries(const fo_tensor *cu_seqlens, long long tokens, fo_error *error) {
  for (long long index = 0; index < cu_seqlens->shape[0]; index++) {
    if (fo_boundary_is_valid(cu_seqlens, index, tokens)) continue;
    return fo_refuse(error, FO_BAD_BOUNDARY, index, (long long)fo_load_index(cu_seqlens, index), tokens);
  }
  return true;
}

// Entry `index` of `bounds`.
FO_INLINE int attention_bound(const attention_mask_args *args, int64_t index) {
  int64_t length = args->spans.shape[1];
  return attention_clamp(index < args->cu_seqlens.shape[0] ? fo_load_index(&args->cu_seqlens, index) : length, 0,
                         length);
}

FO_INLINE int64_t attention_range_limit(const fo_tensor *ranges, int64_t sequence, int64_t position, int side) {
  int64_t offset = sequence * ranges->strides[0] + position * ranges->strides[1] + side * ranges->strides[2];
  return ranges->dtype == FO_I32 ? ((const int32_t *)ranges->data)[offset] : ((const int64_t *)ranges->data)[offset];
}

FO_INLINE bool attention_range_is_valid(const fo_tensor *ranges, int64_t sequence, int64_t position) {
  int64_t first = attention_range_limit(ranges, sequence, position, 0);
  int64_t end = attention_range_limit(ranges, sequence, position, 1);
  if (first < 0 || first > end || end > ranges->shape[1]) return false;
  return position == 0 || (first >= attention_range_limit(ranges, sequence, position - 1, 0) &&
                           end >= attention_range_limit(ranges, sequence, position - 1, 1));
}

// The part of the sequence that a token may see at all.
FO_INLINE attention_span attention_document_of(const attention_mask_args *args, int position) {
  attention_span document = {0, (int)args->spans.shape[1]};
  if (!fo_given(&args->cu_seqlens)) return document;
  int64_t low = 0, high = args->cu_seqlens.shape[0];
  while (high - low > 1) {
    int64_t middle = (low + high) / 2;
    if (attention_bound(args, middle) <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  document.first = attention_bound(args, low);
  document.end = high < args->cu_seqlens.shape[0] ? attention_bound(args, high) : document.first;
  return document;
}

FO_INLINE attention_span attention_keys_of(const attention_mask_args *args, attention_span document, int64_t sequence,
                                           int position) {
  int64_t window = fo_min(args->window, INT32_MAX);
  int64_t first = position - window + 1, end = position + (args->causal ? 1 : window);
  if (fo_given(&args->key_ranges)) {
    first = fo_max(first, attention_range_limit(&args->key_ranges, sequence, position, 0));
    end = fo_min(end, attention_range_limit(&args->key_ranges, sequence, position, 1));
  }
  attention_span keys;
  keys.end = attention_clamp(end, document.first, document.end);
  keys.first = attention_clamp(first, document.first, keys.end);
  return keys;
}

// The document's first query whose keys end, or start, after `key`.
FO_INLINE int attention_first_query_past(const attention_mask_args *args, attention_span document, int64_t sequence,
                                         int key, bool starting) {
  int low = document.first, high = document.end;
  while (low < high) {
    int middle = low + (high - low) / 2;
    attention_span keys = attention_keys_of(args, document, sequence, middle);
    if ((starting ? keys.first : keys.end) > key) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

FO_INLINE void attention_write_spans(const attention_mask_args *args, int64_t sequence, int position) {
  const fo_tensor *spans = &args->spans;
  int32_t *row = (int32_t *)spans->data + sequence * spans->strides[0] + position * spans->strides[1];
  attention_span document = attention_document_of(args, position);
  attention_span keys = attention_keys_of(args, document, sequence, position);
  row[0] = keys.first;
  row[spans->strides[2]] = keys.end;
  row[2 * spans->strides[2]] = attention_first_query_past(args, document, sequence, position, false);
  row[3 * spans->strides[2]] = attention_first_query_past(args, document, sequence, position, true);
}

enum { FO_ATTENTION_MOST_TOKENS = 1 << 30 };

static inline bool attention_check_mask(const fo_tensor *spans, const fo_tensor *bounds, fo_error *error) {
  long long sequences = spans->shape[0], positions = spans->shape[1];
  if (spans->dtype != FO_I32 || bounds->dtype == FO_I64) return fo_refuse_type(error, "spans and bounds must be int32");
  if (fo_max(sequences, 1) > FO_ATTENTION_MOST_TOKENS / fo_max(positions, 1)) {
    return fo_refuse(error, "there are %lld x %lld tokens, but there may be at most 2^30", sequences, positions);
  }
  if (!fo_given(bounds)) return true;
  return (sequences == 1 && bounds->shape[0] >= 2 && bounds->shape[0] - 2 <= FO_MAX_GROUPS) ||
         fo_refuse(error, "cu_seqlens gives %lld documents in %lld sequences, but must give 0 to 2^20 in one",
                   (long long)bounds->shape[0] - 2, sequences);
}
