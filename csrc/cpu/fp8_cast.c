#include "cpu/fp8_cast.h"

#include <inttypes.h>

#include "cpu/checks.h"
#include "cpu/fp8_span.h"
#include "cpu/matrix.h"

// Rows that are transposed together.
enum { BAND = 32 };

static bool check_count(const char *name, const fo_tensor *vector, int64_t groups, fo_error *error) {
  return !fo_given(vector) || vector->shape[0] == 1 || vector->shape[0] == groups ||
         fo_refuse(error, "%s has %" PRId64 " entries but must have 1, or one for each of %" PRId64 " groups", name,
                   vector->shape[0], groups);
}

static bool check_scaling(const fo_tensor *scales, const fo_tensor *amax, int64_t groups, fo_error *error) {
  if (!fo_given(scales) && !fo_given(amax)) return fo_refuse(error, "amax is None, but is needed without scales");
  return check_count("scales", scales, groups, error) && check_count("amax", amax, groups, error);
}

static bool check_padding(const char *name, const fo_tensor *output, int dim, int64_t size, fo_error *error) {
  int64_t width = output->shape[dim], padded = fo_ceil_div(size, FO_FP8_ALIGNMENT) * FO_FP8_ALIGNMENT;
  return !fo_given(output) || width == size || width == padded ||
         fo_refuse(error, "%s is %" PRId64 " wide but must be %" PRId64 ", or padded to %" PRId64, name, width, size,
                   padded);
}

static bool check_weight(const fo_tensor *weight, const fo_tensor *codes, const fo_tensor *transposed,
                         fo_error *error) {
  return fo_check_cast_size("weight", fo_weight_to_cast(weight), error) &&
         check_padding("codes", codes, 2, weight->shape[2], error) &&
         check_padding("transposed", transposed, 2, weight->shape[1], error);
}

bool fo_check_cast(const fp8_cast_args *args, fo_error *error) {
  int64_t groups = args->inverse_scales.shape[0], rows = fo_indexed_rows(&args->x, &args->gather);
  if (!fo_check_groups("inverse_scales", &args->inverse_scales, &args->offsets, error) ||
      !fo_check_cast_size("x", fo_rows_to_cast(&args->x, &args->offsets, &args->gather), error)) {
    return false;
  }
  if (fo_given(&args->transposed) && args->transposed.shape[1] != fo_fp8_places(groups, rows)) {
    return fo_refuse(error, "transposed has %" PRId64 " places but must have %" PRId64, args->transposed.shape[1],
                     fo_fp8_places(groups, rows));
  }
  return check_scaling(&args->scales, &args->amax, groups, error) &&
         check_padding("codes", &args->codes, 1, args->x.shape[1], error) &&
         (!fo_given(&args->codes) || fo_check_same_rows("codes", &args->codes, ROWS_OF(args, x, gather), error));
}

static bool fp8_cast_check(const fp8_cast_args *args, fo_error *error) {
  return fo_check_cast(args, error);
}

static bool fp8_cast_weight_check(const fp8_cast_weight_args *args, fo_error *error) {
  return check_scaling(&args->scales, &args->amax, args->weight.shape[0], error) &&
         check_weight(&args->weight, &args->codes, &args->transposed, error);
}

static bool fp8_arrange_codes_check(const fp8_arrange_codes_args *args, fo_error *error) {
  return check_weight(&args->weight, &args->codes, &args->transposed, error);
}

// Returns the span's amax as bits.
static uint32_t encode(const fo_cast *cast, const fo_cast_source *source, int64_t group, int64_t row, int64_t start,
                       int count, uint8_t *codes) {
  const fo_tensor *tensor = &cast->from.values;
  if (tensor->dtype == FO_BYTE) {
    int64_t offset = fo_group_start(tensor, group) + fo_offset_in_group(tensor, 0, row, start);
    for (int i = 0; i < count; i++) codes[i] = ((const uint8_t *)tensor->data)[offset + i * tensor->strides[2]];
    return 0;
  }
  float values[FO_SPAN];
  if (source) {
    source->read(source->args, row, start, count, values);
  } else {
    fo_read_cast_row(&cast->from, group, row, start, count, values);
  }
  uint32_t amax = fo_span_amax_bits(count, values);
  if (!fo_given(&cast->codes) && !fo_given(&cast->transposed)) return amax;
  fo_scale_span(fo_cast_scale(cast, group), count, values);
  fo_encode_span(cast->format, count, values, codes);
  return amax;
}

// Zeroes one row of an output, from `first` to `end`.
static void pad(const fo_tensor *output, int64_t group, int64_t row, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; i++) ((uint8_t *)output->data)[fo_offset_in_group(output, group, row, i)] = 0;
}

// `source` is NULL for values that are in memory.
static uint32_t cast_group(const fo_cast *cast, const fo_cast_source *source, int64_t group) {
  const fo_cast_rows *from = &cast->from;
  const fo_tensor *codes = &cast->codes, *transposed = &cast->transposed;
  int64_t begin = fo_cast_begin(from, group), end = fo_group_end(&from->offsets, group, from->rows);
  int64_t columns = from->values.shape[2], place = from->is_weight ? 0 : fo_fp8_first_place(group, begin);
  if (columns == 0 || begin == end) return 0;
  uint8_t band[BAND][FO_SPAN];
  uint32_t amax = 0;
  for (int64_t top = begin; top < end; top += BAND) {
    int height = (int)fo_min(BAND, end - top);
    for (int64_t start = 0; start < columns; start += FO_SPAN) {
      int count = fo_span_length(start, columns);
      for (int i = 0; i < height; i++) {
        amax = fo_max_bits(amax, encode(cast, source, group, top + i, start, count, band[i]));
        if (!fo_given(codes)) continue;
        fo_write_bytes(codes, fo_offset_in_group(codes, group, top + i, start), codes->strides[2], count, band[i]);
      }
      for (int j = 0; fo_given(transposed) && j < count; j++) {
        uint8_t *to =
            (uint8_t *)transposed->data + fo_offset_in_group(transposed, group, start + j, place + top - begin);
        for (int i = 0; i < height; i++) to[i * transposed->strides[2]] = band[i][j];
      }
    }
  }
  for (int64_t row = begin; row < end; row++) pad(codes, group, row, columns, codes->shape[2]);
  int64_t padded = from->is_weight ? transposed->shape[2] : fo_ceil_div(end - begin, FO_FP8_RUN) * FO_FP8_RUN;
  for (int64_t j = 0; j < transposed->shape[1]; j++) pad(transposed, group, j, place + end - begin, place + padded);
  return amax;
}

static void raise_amax(const fo_cast *cast, int64_t group, uint32_t bits) {
  float *amax = fo_entry(&cast->amax, group);
  *amax = fo_from_bits(fo_max_bits(fo_to_bits(*amax), bits));
}

static void run_cast(fo_cast cast, const fo_cast_source *source) {
  int64_t groups = cast.from.groups;
  bool valid = cast.from.is_weight || fo_grouped_rows(&cast.from.offsets, groups, cast.from.rows) >= 0;
  bool current = !fo_given(&cast.scales), writes = fo_given(&cast.codes) || fo_given(&cast.transposed);
  fo_cast pass = fo_amax_pass(&cast);
  for (int64_t i = 0; current && i < cast.amax.shape[0]; i++) *fo_entry(&cast.amax, i) = 0.0f;
  for (int64_t group = 0; valid && fo_given(&cast.amax) && group < groups; group++) {
    if (fo_needs_first_pass(&cast, group)) raise_amax(&cast, group, cast_group(&pass, source, group));
  }
  for (int64_t group = 0; group < groups; group++) {
    *fo_entry(&cast.inverse_scales, group) = valid ? fo_cast_inverse_scale(&cast, group) : NAN;
    if (!valid || (current && !writes)) continue;
    uint32_t amax = cast_group(&cast, source, group);
    if (!current && fo_given(&cast.amax)) raise_amax(&cast, group, amax);
  }
}

static void fp8_cast_cpu(const fp8_cast_args *args) {
  run_cast(fo_cast_of_rows(args), NULL);
}

void fo_cast_from(const fp8_cast_args *args, fo_cast_source source) {
  run_cast(fo_cast_of_rows(args), &source);
}

static void fp8_cast_weight_cpu(const fp8_cast_weight_args *args) {
  run_cast(fo_cast_of_weight(args), NULL);
}

static void fp8_arrange_codes_cpu(const fp8_arrange_codes_args *args) {
  fo_cast cast = fo_cast_of_codes(args);
  const fo_tensor *given = &args->weight_inverse_scales;
  for (int64_t group = 0; group < cast.from.groups; group++) {
    *fo_entry(&args->inverse_scales, group) = fo_load(given, fo_group_start(given, group));
    (void)cast_group(&cast, NULL, group);
  }
}

static bool fp8_dequantize_check(const fp8_dequantize_args *args, fo_error *error) {
  return fo_check_cast_size("codes", fo_weight_to_cast(&args->codes), error);
}

static void fp8_dequantize_cpu(const fp8_dequantize_args *args) {
  const fo_tensor *codes = &args->codes, *out = &args->values;
  float values[FO_SPAN];
  for (int64_t group = 0; group < codes->shape[0]; group++) {
    for (int64_t row = 0; row < codes->shape[1]; row++) {
      for (int64_t start = 0; start < codes->shape[2]; start += FO_SPAN) {
        int count = fo_span_length(start, codes->shape[2]);
        fo_read_codes(codes, args->format, fo_offset_in_group(codes, group, row, start), codes->strides[2], count,
                      values);
        fo_scale_span(*fo_entry(&args->inverse_scales, group), count, values);
        fo_write_span(out, fo_offset_in_group(out, group, row, start), out->strides[2], count, values);
      }
    }
  }
}

FO_REGISTER(fp8, fp8_cast, FP8_CAST)
FO_REGISTER(fp8, fp8_cast_weight, FP8_CAST_WEIGHT)
FO_REGISTER(fp8, fp8_arrange_codes, FP8_ARRANGE_CODES)
FO_REGISTER(fp8, fp8_dequantize, FP8_DEQUANTIZE)

FO_EXPORT(FP8_ALIGNMENT)
