#include "ops/four_bit.h"

#include <inttypes.h>

enum { LEAST_BLOCK = 8, MOST_BLOCK = 1 << 20 };

static bool check_block(const char *name, int64_t block, fo_error *error) {
  return (block >= LEAST_BLOCK && block <= MOST_BLOCK && (block & (block - 1)) == 0) ||
         fo_refuse(error, "%s is %" PRId64 " but must be a power of two from %d to %d", name, block, LEAST_BLOCK,
                   MOST_BLOCK);
}

// `vector` has an entry for each `block` of `count` things.
static bool check_covers(const char *name, const fo_tensor *vector, int64_t count, int64_t block, fo_error *error) {
  return vector->shape[0] >= fo_ceil_div(count, block) ||
         fo_refuse(error, "%s has %" PRId64 " elements but needs %" PRId64, name, vector->shape[0],
                   fo_ceil_div(count, block));
}

static bool flatten(const char *name, fo_tensor *matrix, fo_error *error) {
  int64_t rows = matrix->shape[0], columns = matrix->shape[1], stride = matrix->strides[columns == 1 ? 0 : 1];
  if (matrix->folds > 0 || (rows > 1 && columns > 1 && matrix->strides[0] != columns * stride)) {
    return fo_refuse(error, "%s has dimensions that do not merge; make it contiguous", name);
  }
  *matrix = (fo_tensor){.data = matrix->data, .dtype = matrix->dtype, .shape = {rows * columns}, .strides = {stride}};
  return true;
}

static bool four_bit_decode_check(four_bit_decode_args *args, fo_error *error) {
  if (!flatten("codes", &args->codes, error) || !flatten("values", &args->values, error)) return false;
  int64_t count = args->values.shape[0];
  bool twice = fo_given(&args->scale_codes);
  if (fo_given(&args->scale_levels) != twice || fo_given(&args->scale_offset) != twice) {
    return fo_refuse(error, "scale_codes, scale_levels and scale_offset must be given together");
  }
  if (!check_block("block", args->block, error) || !check_covers("codes", &args->codes, count, 2, error)) return false;
  if (!twice) return check_covers("scales", &args->scales, count, args->block, error);
  return check_block("scale_block", args->scale_block, error) &&
         check_covers("scale_codes", &args->scale_codes, count, args->block, error) &&
         check_covers("scales", &args->scales, count, args->block * args->scale_block, error);
}

static void four_bit_decode_cpu(const four_bit_decode_args *args) {
  four_bit_levels levels = fo_four_bit_levels(args->format);
  int scale_shift = fo_given(&args->scale_codes) ? __builtin_ctzll(args->scale_block) : 0;
  int64_t count = args->values.shape[0];
  for (int64_t first = 0; first < count; first += args->block) {
    float scale = fo_block_scale(args, first / args->block, scale_shift);
    for (int64_t i = first; i < fo_min(first + args->block, count); i++) {
      fo_store(&args->values, i * args->values.strides[0], levels.level[fo_nibble(&args->codes, i)] * scale);
    }
  }
}

static bool nf4_encode_check(const nf4_encode_args *args, fo_error *error) {
  return check_covers("codes", &args->codes, args->values.shape[0], 2, error) &&
         check_covers("scales", &args->scales, args->values.shape[0], FO_NF4_BLOCK, error);
}

static void nf4_encode_cpu(const nf4_encode_args *args) {
  four_bit_levels levels = fo_four_bit_levels(FO_NF4);
  for (int64_t first = 0; first < args->values.shape[0]; first += FO_NF4_BLOCK) {
    int64_t count = fo_min(FO_NF4_BLOCK, args->values.shape[0] - first);
    float values[FO_NF4_BLOCK] = {0}, scale = 0.0f;
    for (int64_t i = 0; i < count; i++) {
      values[i] = fo_load(&args->values, (first + i) * args->values.strides[0]);
      scale = fo_larger_magnitude(scale, values[i]);
    }
    fo_store(&args->scales, first / FO_NF4_BLOCK * args->scales.strides[0], scale);
    for (int64_t i = 0; i < count; i += 2) {
      int high = fo_nearest_nf4(&levels, values[i], scale), low = fo_nearest_nf4(&levels, values[i + 1], scale);
      *fo_byte_at(&args->codes, (first + i) / 2) = (uint8_t)(high << 4 | low);
    }
  }
}

FO_REGISTER(four_bit, four_bit_decode, FOUR_BIT_DECODE)
FO_REGISTER(four_bit, nf4_encode, NF4_ENCODE)

FO_EXPORT(NF4_BLOCK)
