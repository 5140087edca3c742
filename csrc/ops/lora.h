// What LoRA needs besides the low-rank update of grouped_linear.h.
//
// Its factors are multiplied as slots, which lets fp32 adapters use bf16 tensor cores with nothing rounded away. An
// fp32 value is the sum of three bf16 parts, the largest first. A matrix [rows, rank] becomes four slots side by side,
// [rows, 4 rank], which hold parts 0 1 2 0, or if `swapped`, parts 1 0 2 0. Then:
// - a bf16 matrix times the slots gives four terms side by side, and the first three add up to the fp32 product;
// - slots times swapped slots, summed over all 4 rank columns, is the product to 16 bits.
#pragma once

#include "ops/gemm.h"

enum { FO_LORA_PARTS = 3, FO_LORA_SLOTS = 4 };

// A value is `scale` times the sum of its terms. `terms` and `slots` are each 4 `rank` columns wide, or else hold just
// the values, in at most `rank` columns. Missing columns of `terms` are zeros, which pad a rank to whole packets.
#define LORA_SLOTS(ARG)                            \
  ARG(IN, terms, "T", "groups? rows term_columns") \
  ARG(OUT, slots, "S", "groups? rows columns")     \
  ARG(INTEGER, rank, "", "")                       \
  ARG(REAL, scale, "", "")                         \
  ARG(FLAG, swapped, "", "")
FO_DECLARE_BATCHED(lora_slots, LORA_SLOTS)

// y = x weight^T + bias + low low_weight^T. `workspace` is as in dense_gemm.h.
#define LORA_GEMM(ARG)                      \
  ARG(IN, x, "T", "rows inputs")            \
  ARG(IN, weight, "T", "outputs inputs")    \
  ARG(OPTIONAL_IN, bias, "T", "outputs")    \
  ARG(IN, low, "T", "rows rank")            \
  ARG(IN, low_weight, "T", "outputs rank")  \
  ARG(OUT, y, "T", "rows outputs")          \
  ARG(OPTIONAL_OUT, workspace, "f", "room") \
  ARG(FLAG, tf32, "", "")
FO_DECLARE(lora_gemm, LORA_GEMM)

// It as two GEMMs, of which the `update` adds to the other's result.
static inline dense_gemm_args fo_lora_part(const lora_gemm_args *args, bool update) {
  dense_gemm_args gemm = {.x = update ? args->low : args->x, .weight = update ? args->low_weight : args->weight};
  if (!update) gemm.bias = args->bias;
  gemm.y = args->y, gemm.workspace = args->workspace, gemm.accumulate = update, gemm.tf32 = args->tf32;
  return gemm;
}

// `place` is a group, a row, and a column of the first slot.
FO_INLINE void fo_fill_lora_slots(const lora_slots_args *args, const int64_t *place) {
  const fo_tensor *terms = &args->terms, *slots = &args->slots;
  int64_t from = 0, first = 0;
  for (int dim = 0; dim < 3; dim++) from += place[dim] * terms->strides[dim], first += place[dim] * slots->strides[dim];
  float rest = 0.0f;
  int count = terms->shape[2] > args->rank ? FO_LORA_PARTS : place[2] < terms->shape[2];
  for (int term = count - 1; term >= 0; term--) rest += fo_load(terms, from + term * args->rank * terms->strides[2]);
  rest *= args->scale;
  if (slots->shape[2] <= args->rank) {
    fo_store(slots, first, rest);
    return;
  }
  int64_t step = args->rank * slots->strides[2];
  fo_store(slots, first + FO_LORA_PARTS * step, rest);
  for (int part = 0; part < FO_LORA_PARTS; part++) {
    fo_store(slots, first + (args->swapped && part < 2 ? 1 - part : part) * step, rest);
    rest -= fo_from_bf16(fo_to_bf16(rest));
  }
}
