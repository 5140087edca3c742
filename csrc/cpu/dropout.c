#include "ops/dropout.h"

static bool dropout_check(const dropout_args *args, fo_error *error) {
  if (args->seed.dtype != FO_I64) return fo_refuse_type(error, "seed has dtype int32 but must be int64");
  return (args->probability >= 0.0f && args->probability <= 1.0f) ||
         fo_refuse(error, "probability is %g but must be from 0 to 1", args->probability);
}

static void dropout_cpu(const dropout_args *args) {
  uint32_t threshold = fo_dropout_threshold(args->probability), words[4] = {0};
  int64_t columns = args->x.shape[1];
  for (int64_t row = 0; row < args->x.shape[0] && columns > 0; row++) {
    for (int64_t column = 0; column < columns; column++) {
      int i = (int)(column % FO_DROPOUT_RUN);
      if (i == 0) fo_dropout_draws(args, row, column / FO_DROPOUT_RUN, words);
      float value = fo_is_kept(words, i, threshold) ? fo_load(&args->x, fo_offset(&args->x, row, column)) : 0.0f;
      int64_t to = fo_offset(&args->y, row, column);
      fo_store(&args->y, to, args->accumulate ? fo_load(&args->y, to) + value : value);
    }
  }
}

FO_REGISTER(dropout, dropout, DROPOUT)
