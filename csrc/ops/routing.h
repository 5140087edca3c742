// Moves tokens to their experts and back. A slot is one of a token's choices of expert; a row is a slot's place once
// the slots are sorted by expert. No index can cause an access out of bounds, and every sum has a fixed order.
#pragma once

#include "ops/grouped_linear.h"

// In `row_of_slot`, an id equal to the number of experts is remote. Any other id that names no expert is bad, and stops
// `route`, so the later kernels meet a bad slot only in a `row_of_slot` that it did not make.
enum { FO_REMOTE_SLOT = -1, FO_BAD_SLOT = -2 };
#define FO_BAD_EXPERT "top_k_index[%lld, %lld] is %lld but must be in [0, %lld), or be %lld for no expert"

// A counter for each expert has to fit a few times into a block's shared memory.
enum { FO_MOST_EXPERTS = 4096 };

// A stable sort of the slots by expert. `offsets` gets each expert's end row, and `scales` the weights in row order.
// Slots count from the first token's first. Rows past the last expert get token -1, slot -1 and scale 0.
// `partials` is working memory that lets the GPU use that many blocks instead of one. Index outputs are int32.
#define ROUTE(ARG)                            \
  ARG(IN, top_k_index, "i", "tokens slots")   \
  ARG(IN, top_k_weights, "W", "tokens slots") \
  ARG(OUT, offsets, "i", "experts")           \
  ARG(OUT, token_of_row, "i", "rows")         \
  ARG(OPTIONAL_OUT, slot_of_row, "i", "rows") \
  ARG(OUT, row_of_slot, "i", "tokens slots")  \
  ARG(OUT, scales, "f", "rows")               \
  ARG(OPTIONAL_OUT, partials, "i", "blocks experts")
FO_DECLARE(route, ROUTE)

// y[r] = x[gather[r]] * scales[r], rounded once. An index outside x gives zeros.
#define GATHER_ROWS(ARG)                \
  ARG(IN, x, "X", "x_rows columns")     \
  ARG(OPTIONAL_IN, gather, "i", "rows") \
  ARG(OPTIONAL_IN, scales, "S", "rows") \
  ARG(OUT, y, "Y", "rows columns")
FO_DECLARE(gather_rows, GATHER_ROWS)

// out[t] = the sum over t's slots, first to last, of scales[r] y[r], where r is the slot's row. A remote slot adds
// nothing and a bad one NaN. Before an addend the sum is rounded to y's dtype, as eager PyTorch's is.
// With `scattered`, y is in the order of the slots already.
#define COMBINE_ROWS(ARG)                         \
  ARG(IN, y, "T", "rows columns")                 \
  ARG(IN, row_of_slot, "i", "tokens slots")       \
  ARG(OPTIONAL_IN, scales, "f", "rows")           \
  ARG(OPTIONAL_IN, addend, "Y", "tokens columns") \
  ARG(OUT, out, "Y", "tokens columns")            \
  ARG(FLAG, scattered, "", "")
FO_DECLARE(combine_rows, COMBINE_ROWS)

// dweights[t, s] = the sum of dscales[r] + the dot product of x[t] and partners[r], where r is the slot's row.
// With `offsets` there is a partner for each expert, not for each row. A remote slot gets 0 and a bad one NaN.
#define ROUTING_WEIGHT_GRADIENT(ARG)                      \
  ARG(IN, row_of_slot, "i", "tokens slots")               \
  ARG(OPTIONAL_IN, dscales, "f", "rows parts")            \
  ARG(OPTIONAL_IN, x, "X", "tokens columns")              \
  ARG(OPTIONAL_IN, partners, "T", "partner_rows columns") \
  ARG(OPTIONAL_IN, offsets, "i", "partner_rows")          \
  ARG(OUT, dweights, "W", "tokens slots")
FO_DECLARE(routing_weight_gradient, ROUTING_WEIGHT_GRADIENT)

// As fo_offset, for a matrix with no folds.
FO_INLINE int64_t slot_offset(const fo_tensor *matrix, int64_t token, int64_t slot) {
  return token * matrix->strides[0] + slot * matrix->strides[1];
}

FO_INLINE int32_t *int32_at(const fo_tensor *tensor, int64_t offset) {
  return (int32_t *)tensor->data + offset;
}

FO_INLINE int64_t id_of_slot(const route_args *args, int64_t token, int64_t slot) {
  const fo_tensor *index = &args->top_k_index;
  int64_t offset = slot_offset(index, token, slot);
  return index->dtype == FO_I32 ? *int32_at(index, offset) : ((const int64_t *)index->data)[offset];
}

// The slot's expert, or its marker.
FO_INLINE int32_t expert_of_slot(const route_args *args, int64_t token, int64_t slot) {
  int64_t id = id_of_slot(args, token, slot), experts = args->offsets.shape[0];
  return id >= 0 && id < experts ? (int32_t)id : id == experts ? FO_REMOTE_SLOT : FO_BAD_SLOT;
}

FO_INLINE void describe_row(const route_args *args, int64_t row, int64_t token, int64_t slot, float scale) {
  *int32_at(&args->token_of_row, row * args->token_of_row.strides[0]) = (int32_t)token;
  if (fo_given(&args->slot_of_row)) *int32_at(&args->slot_of_row, row * args->slot_of_row.strides[0]) = (int32_t)slot;
  ((float *)args->scales.data)[row * args->scales.strides[0]] = scale;
}

// The slot's row if it is one of `rows`, or else a marker.
FO_INLINE int32_t checked_row(const fo_tensor *row_of_slot, int64_t token, int64_t slot, int64_t rows) {
  int32_t row = *int32_at(row_of_slot, slot_offset(row_of_slot, token, slot));
  return row >= FO_REMOTE_SLOT && row < rows ? row : FO_BAD_SLOT;
}

// What a slot with no row stands for.
FO_INLINE float marker_value(int32_t marker) {
  return marker == FO_REMOTE_SLOT ? 0.0f : NAN;
}

// Where in y the slot with this row is.
FO_INLINE int64_t combined_row(const combine_rows_args *args, int64_t token, int64_t slot, int32_t row) {
  return args->scattered ? token * args->row_of_slot.shape[1] + slot : row;
}

FO_INLINE float combined_scale(const combine_rows_args *args, int32_t row) {
  return fo_given(&args->scales) ? ((const float *)args->scales.data)[row * args->scales.strides[0]] : 1.0f;
}

FO_INLINE float gathered_scale(const gather_rows_args *args, int64_t row) {
  return fo_given(&args->scales) ? fo_load(&args->scales, row * args->scales.strides[0]) : 1.0f;
}

// How many rows every given operand has.
FO_INLINE int64_t gradient_rows(const routing_weight_gradient_args *args) {
  int64_t rows = fo_given(&args->dscales) ? args->dscales.shape[0] : INT32_MAX;
  return fo_given(&args->partners) && !fo_given(&args->offsets) ? fo_min(rows, args->partners.shape[0]) : rows;
}

// With offsets, the first expert that ends after `row`, or else the last.
FO_INLINE int64_t partner_of_row(const routing_weight_gradient_args *args, int64_t row) {
  if (!fo_given(&args->offsets)) return row;
  int64_t low = 0, high = args->offsets.shape[0] - 1;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (fo_load_index(&args->offsets, middle) > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}
