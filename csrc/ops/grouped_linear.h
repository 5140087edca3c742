// GEMMs over consecutive groups of rows, each group with a weight of its own. Sums are fp32.
//
// `offsets` holds each group's end row; without it there is one group, of all the rows. A user's offsets come through
// split_offsets.h or routing.h, which stop at bad ones. These kernels only keep themselves within bounds: offsets that
// decrease or leave [0, rows] make the whole result NaN. A `gather` index outside its matrix reads zeros, and a
// `scatter` index outside its matrix writes nothing. Transposed weights are strided views.
#pragma once

#include "kernel.h"

// The Hopper kernel's larger tile, by which callers estimate how many blocks a GEMM keeps busy.
enum { FO_GEMM_TILE_ROWS = 128, FO_GEMM_TILE_COLUMNS = 256 };

// Zero lets the kernel choose. Only the Hopper kernel has tiles to choose between, and all give the same bits.
#define GEMM_SETTINGS(ARG)                                                             \
  ARG(INTEGER, tile_columns, "", "") /* 128 or 256 */                                  \
  ARG(INTEGER, cluster, "", "")      /* 2 shares a weight tile between two blocks */   \
  ARG(INTEGER, band, "", "")         /* tiles down a column before the next, for L2 */ \
  ARG(FLAG, tf32, "", "")            /* fp32 operands may be rounded to 10 bits */

#define COPY_GEMM_SETTINGS(from) \
  .tile_columns = (from)->tile_columns, .cluster = (from)->cluster, .band = (from)->band, .tf32 = (from)->tf32

// A low-rank update, such as LoRA's, adds low_weight[g] low[r] to a GEMM's sums. The Hopper kernel takes it as further
// steps along K, and needs low_weight to lie in memory as the weight does. The others add it to the rounded sums.
#define GEMM_UPDATE(ARG, outputs)         \
  ARG(OPTIONAL_IN, low, "T", "rows rank") \
  ARG(OPTIONAL_IN, low_weight, "T", "groups? " outputs " rank")

// y[scatter[r]] = weight[g] x[gather[r]] + bias[g], for each row r of group g.
// Rows past the last group become zeros with `zero_rest`, and are otherwise left as they are.
#define GROUPED_GEMM(ARG)                             \
  ARG(IN, x, "T", "x_rows inputs")                    \
  ARG(LIST_IN, weight, "T", "groups? outputs inputs") \
  ARG(OPTIONAL_IN, offsets, "i", "groups")            \
  ARG(OPTIONAL_LIST_IN, bias, "T", "groups? outputs") \
  ARG(OPTIONAL_IN, gather, "i", "rows")               \
  ARG(OPTIONAL_IN, scatter, "i", "rows")              \
  GEMM_UPDATE(ARG, "outputs")                         \
  ARG(OUT, y, "T", "y_rows outputs")                  \
  ARG(FLAG, zero_rest, "", "")                        \
  GEMM_SETTINGS(ARG)
FO_DECLARE(grouped_gemm, GROUPED_GEMM)

// dweight[g] = the sum over group g's rows of the outer product of dy[dy_gather[r]] and x[x_gather[r]].
// dweight has the operands' dtype or is fp32; `accumulate`, which needs fp32, adds to it. At most one side gathers.
#define GROUPED_WEIGHT_GRADIENT(ARG)                    \
  ARG(IN, dy, "T", "dy_rows outputs")                   \
  ARG(IN, x, "T", "x_rows inputs")                      \
  ARG(OPTIONAL_IN, offsets, "i", "groups")              \
  ARG(OPTIONAL_IN, dy_gather, "i", "rows")              \
  ARG(OPTIONAL_IN, x_gather, "i", "rows")               \
  ARG(LIST_OUT, dweight, "W", "groups? outputs inputs") \
  ARG(FLAG, accumulate, "", "")                         \
  GEMM_SETTINGS(ARG)
FO_DECLARE(grouped_weight_gradient, GROUPED_WEIGHT_GRADIENT)

// dbias[g] = the sum over group g's rows of scales[r] dy[gather[r]].
#define GROUPED_BIAS_GRADIENT(ARG)         \
  ARG(IN, dy, "T", "dy_rows outputs")      \
  ARG(OPTIONAL_IN, offsets, "i", "groups") \
  ARG(OPTIONAL_IN, gather, "i", "rows")    \
  ARG(OPTIONAL_IN, scales, "f", "rows")    \
  ARG(OUT, dbias, "W", "groups? outputs")
FO_DECLARE(grouped_bias_gradient, GROUPED_BIAS_GRADIENT)

FO_INLINE int64_t fo_load_index(const fo_tensor *vector, int64_t i) {
  int64_t offset = i * vector->strides[0];
  return vector->dtype == FO_I32 ? ((const int32_t *)vector->data)[offset] : ((const int64_t *)vector->data)[offset];
}

// How many rows the groups divide, for an operand and its optional index.
FO_INLINE int64_t fo_indexed_rows(const fo_tensor *matrix, const fo_tensor *index) {
  return fo_given(index) ? index->shape[0] : matrix->shape[0];
}

// The row of `matrix` that `row` stands for, or -1 where the index points outside it.
FO_INLINE int64_t fo_indexed_row(const fo_tensor *matrix, const fo_tensor *index, int64_t row) {
  if (!fo_given(index)) return row;
  int64_t found = fo_load_index(index, row);
  return found >= 0 && found < matrix->shape[0] ? found : -1;
}

// As given, so not to be trusted until every group is valid. Group -1 ends at 0.
FO_INLINE int64_t fo_group_end(const fo_tensor *offsets, int64_t group, int64_t rows) {
  if (group < 0) return 0;
  return fo_given(offsets) ? fo_load_index(offsets, group) : rows;
}

FO_INLINE bool fo_group_is_valid(const fo_tensor *offsets, int64_t group, int64_t rows) {
  int64_t end = fo_group_end(offsets, group, rows);
  return fo_group_end(offsets, group - 1, rows) <= end && end <= rows;
}
