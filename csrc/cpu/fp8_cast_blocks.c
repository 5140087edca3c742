#include "ops/fp8_cast_blocks.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/fp8_span.h"
#include "cpu/matrix.h"

enum { WIDTH = 4 * FO_MX_BLOCK };

static bool fp8_round_blocks_check(const fp8_round_blocks_args *args, fo_error *error) {
  bool by_rows = fo_given(&args->along_rows);
  const fo_tensor *output = by_rows ? &args->along_rows : &args->along_columns;
  if (!fo_check_cast_size("x", fo_rows_to_cast(&args->x, &args->offsets, &args->gather), error)) return false;
  return !fo_given(output) ||
         fo_check_same_rows(by_rows ? "along_rows" : "along_columns", output, ROWS_OF(args, x, gather), error);
}

static bool fp8_round_weight_blocks_check(const fp8_round_weight_blocks_args *args, fo_error *error) {
  return fo_check_cast_size("weight", fo_weight_to_cast(&args->weight), error);
}

static float unit_of(int format, int count, const float *block) {
  return fo_mx_unit(format, fo_from_bits(fo_span_amax_bits(count, block)));
}

FO_VECTORISED static void round_span(int format, int count, const float *values, const float *units,
                                     float *restrict rounded) {
  if (format == FO_E4M3) {
    for (int i = 0; i < count; i++) rounded[i] = fo_mx_round(FO_E4M3, values[i], units[i]);
  } else {
    for (int i = 0; i < count; i++) rounded[i] = fo_mx_round(FO_E5M2, values[i], units[i]);
  }
}

// At most a block of rows by WIDTH columns.
static void round_patch(const fo_rounding *rounding, int64_t group, int64_t top, int height, int64_t start, int count) {
  const fo_tensor *by_rows = &rounding->along_rows, *by_columns = &rounding->along_columns;
  float values[FO_MX_BLOCK][WIDTH], units[WIDTH], rounded[WIDTH];
  for (int i = 0; i < height; i++) fo_read_cast_row(&rounding->from, group, top + i, start, count, values[i]);
  for (int i = 0; fo_given(by_rows) && i < height; i++) {
    for (int j = 0; j < count; j += FO_MX_BLOCK) {
      fo_fill_span(unit_of(rounding->format, (int)fo_min(FO_MX_BLOCK, count - j), values[i] + j), FO_MX_BLOCK,
                   units + j);
    }
    round_span(rounding->format, count, values[i], units, rounded);
    fo_write_span(by_rows, fo_offset_in_group(by_rows, group, top + i, start), by_rows->strides[2], count, rounded);
  }
  if (!fo_given(by_columns)) return;
  uint32_t amax[WIDTH] = {0};
  for (int i = 0; i < height; i++) {
    for (int j = 0; j < count; j++) amax[j] = fo_max_bits(amax[j], fo_magnitude_bits(values[i][j]));
  }
  for (int j = 0; j < count; j++) units[j] = fo_mx_unit(rounding->format, fo_from_bits(amax[j]));
  for (int i = 0; i < height; i++) {
    round_span(rounding->format, count, values[i], units, rounded);
    fo_write_span(by_columns, fo_offset_in_group(by_columns, group, top + i, start), by_columns->strides[2], count,
                  rounded);
  }
}

static void run_rounding(fo_rounding rounding) {
  const fo_cast_rows *from = &rounding.from;
  if (!from->is_weight && fo_grouped_rows(&from->offsets, from->groups, from->rows) < 0) return;
  for (int64_t group = 0; group < from->groups; group++) {
    int64_t end = fo_group_end(&from->offsets, group, from->rows), columns = from->values.shape[2];
    for (int64_t top = fo_cast_begin(from, group); top < end; top += FO_MX_BLOCK) {
      for (int64_t start = 0; start < columns; start += WIDTH) {
        round_patch(&rounding, group, top, (int)fo_min(FO_MX_BLOCK, end - top), start,
                    (int)fo_min(WIDTH, columns - start));
      }
    }
  }
}

static void fp8_round_blocks_cpu(const fp8_round_blocks_args *args) {
  run_rounding(fo_rounding_of_rows(args));
}

static void fp8_round_weight_blocks_cpu(const fp8_round_weight_blocks_args *args) {
  run_rounding(fo_rounding_of_weight(args));
}

static bool check_exponents(const fo_tensor *exponents, int64_t columns, fo_error *error) {
  int64_t blocks = fo_ceil_div(columns, FO_MX_BLOCK);
  return exponents->shape[1] == blocks ||
         fo_refuse(error, "exponents has %" PRId64 " blocks but %" PRId64 " columns make %" PRId64, exponents->shape[1],
                   columns, blocks);
}

static uint8_t *exponent_of(const fo_tensor *exponents, int64_t row, int64_t column) {
  return (uint8_t *)exponents->data + fo_offset(exponents, row, column / FO_MX_BLOCK);
}

static bool fp8_quantize_blocks_check(const fp8_quantize_blocks_args *args, fo_error *error) {
  return check_exponents(&args->exponents, args->codes.shape[1], error);
}

static void fp8_quantize_blocks_cpu(const fp8_quantize_blocks_args *args) {
  int64_t columns = args->codes.shape[1];
  float values[FO_MX_BLOCK];
  uint8_t codes[FO_MX_BLOCK];
  for (int64_t row = 0; row < args->codes.shape[0]; row++) {
    for (int64_t start = 0; start < columns; start += FO_MX_BLOCK) {
      int count = (int)fo_min(FO_MX_BLOCK, columns - start);
      fo_read_row(&args->values, row, start, count, values);
      float unit = unit_of(args->format, count, values);
      fo_scale_span(fo_mx_scale(unit), count, values);
      fo_encode_span(args->format, count, values, codes);
      fo_write_bytes(&args->codes, fo_offset(&args->codes, row, start), args->codes.strides[1], count, codes);
      *exponent_of(&args->exponents, row, start) = fo_mx_exponent(unit);
    }
  }
}

static bool fp8_dequantize_blocks_check(const fp8_dequantize_blocks_args *args, fo_error *error) {
  return check_exponents(&args->exponents, args->codes.shape[1], error);
}

static void fp8_dequantize_blocks_cpu(const fp8_dequantize_blocks_args *args) {
  const fo_tensor *codes = &args->codes;
  float values[FO_MX_BLOCK];
  for (int64_t row = 0; row < codes->shape[0]; row++) {
    for (int64_t start = 0; start < codes->shape[1]; start += FO_MX_BLOCK) {
      int count = (int)fo_min(FO_MX_BLOCK, codes->shape[1] - start);
      fo_read_codes(codes, args->format, fo_offset(codes, row, start), codes->strides[1], count, values);
      fo_scale_span(fo_from_mx_exponent(*exponent_of(&args->exponents, row, start)), count, values);
      fo_write_row(&args->values, row, start, count, values);
    }
  }
}

FO_REGISTER(fp8, fp8_round_blocks, FP8_ROUND_BLOCKS)
FO_REGISTER(fp8, fp8_round_weight_blocks, FP8_ROUND_WEIGHT_BLOCKS)
FO_REGISTER(fp8, fp8_quantize_blocks, FP8_QUANTIZE_BLOCKS)
FO_REGISTER(fp8, fp8_dequantize_blocks, FP8_DEQUANTIZE_BLOCKS)

FO_EXPORT(MX_BLOCK)
