#include "ops/lora.h"

#include <inttypes.h>

#include "cpu/matrix.h"

static bool check_width(const char *name, int64_t columns, int64_t rank, fo_error *error) {
  return columns <= rank || (columns % FO_LORA_SLOTS == 0 && columns / FO_LORA_SLOTS == rank) ||
         fo_refuse(error, "%s has %" PRId64 " columns but must have at most the rank, %" PRId64 ", or %d times that",
                   name, columns, rank, FO_LORA_SLOTS);
}

static bool lora_slots_check(const lora_slots_args *args, fo_error *error) {
  return check_width("terms", args->terms.shape[2], args->rank, error) &&
         check_width("slots", args->slots.shape[2], args->rank, error) &&
         (args->slots.shape[2] <= args->rank || args->slots.dtype == FO_BF16 ||
          fo_refuse_type(error, "several slots must be bfloat16"));
}

static void lora_slots_cpu(const lora_slots_args *args) {
  int64_t place[3], rows = args->slots.shape[1], columns = fo_min(args->slots.shape[2], args->rank);
  if (rows == 0 || columns == 0) return;
  for (place[0] = 0; place[0] < args->slots.shape[0]; place[0]++) {
    for (place[1] = 0; place[1] < rows; place[1]++) {
      for (place[2] = 0; place[2] < columns; place[2]++) fo_fill_lora_slots(args, place);
    }
  }
}

static bool lora_gemm_check(const lora_gemm_args *args, fo_error *error) {
  (void)args, (void)error;
  return true;
}

static void lora_gemm_cpu(const lora_gemm_args *args) {
  dense_gemm_args base = fo_lora_part(args, false), update = fo_lora_part(args, true);
  (void)(fo_multiply_dense(&base) && fo_multiply_dense(&update));
}

FO_REGISTER(lora, lora_slots, LORA_SLOTS)
FO_REGISTER(lora, lora_gemm, LORA_GEMM)

FO_EXPORT(LORA_SLOTS)
