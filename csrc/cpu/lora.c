#include "ops/lora.h"

#include <inttypes.h>

static bool check_width(const char *name, int64_t columns, int64_t rank, fo_error *error) {
  return columns == rank || (columns % FO_LORA_SLOTS == 0 && columns / FO_LORA_SLOTS == rank) ||
         fo_refuse(error, "%s has %" PRId64 " columns but must have 1 or %d times the rank, %" PRId64, name, columns,
                   FO_LORA_SLOTS, rank);
}

static bool lora_slots_check(const lora_slots_args *args, fo_error *error) {
  return check_width("terms", args->terms.shape[1], args->rank, error) &&
         check_width("slots", args->slots.shape[1], args->rank, error) &&
         (args->slots.shape[1] == args->rank || args->slots.dtype == FO_BF16 ||
          fo_refuse_type(error, "several slots must be bfloat16"));
}

static void lora_slots_cpu(const lora_slots_args *args) {
  for (int64_t row = 0; row < args->slots.shape[0]; row++) {
    for (int64_t column = 0; column < args->rank; column++) fo_fill_lora_slots(args, row, column);
  }
}

FO_REGISTER(lora, lora_slots, LORA_SLOTS)

FO_EXPORT(LORA_SLOTS)
