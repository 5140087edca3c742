// The operands of LoRA's GEMMs, which lets fp32 adapters multiply on bf16 tensor cores with nothing rounded away.
//
// An fp32 value is the sum of three bf16 parts, the largest first. A matrix [rows, rank] becomes four slots side by
// side, [rows, 4 rank], which hold parts 0 1 2 0, or if `swapped`, parts 1 0 2 0. Then:
// - a bf16 matrix times the slots gives four terms side by side, and the first three add up to the fp32 product;
// - slots times swapped slots, summed over all 4 rank columns, is the product to 16 bits.
#pragma once

#include "kernel.h"

enum { FO_LORA_PARTS = 3, FO_LORA_SLOTS = 4 };

// A value is `scale` times the sum of its terms. `terms` and `slots` are each `rank` or 4 `rank` columns wide; a
// single slot holds the value, rounded.
#define LORA_SLOTS(ARG)                    \
  ARG(IN, terms, "T", "rows term_columns") \
  ARG(OUT, slots, "S", "rows columns")     \
  ARG(INTEGER, rank, "", "")               \
  ARG(REAL, scale, "", "")                 \
  ARG(FLAG, swapped, "", "")
FO_DECLARE(lora_slots, LORA_SLOTS)

FO_INLINE void fo_fill_lora_slots(const lora_slots_args *args, int64_t row, int64_t column) {
  const fo_tensor *terms = &args->terms, *slots = &args->slots;
  float rest = 0.0f;
  for (int term = terms->shape[1] == args->rank ? 0 : FO_LORA_PARTS - 1; term >= 0; term--) {
    rest += fo_load(terms, fo_offset(terms, row, term * args->rank + column));
  }
  rest *= args->scale;
  int64_t first = fo_offset(slots, row, column), step = args->rank * slots->strides[1];
  if (slots->shape[1] == args->rank) {
    fo_store(slots, first, rest);
    return;
  }
  fo_store(slots, first + FO_LORA_PARTS * step, rest);
  for (int part = 0; part < FO_LORA_PARTS; part++) {
    fo_store(slots, first + (args->swapped && part < 2 ? 1 - part : part) * step, rest);
    rest -= fo_from_bf16(fo_to_bf16(rest));
  }
}
