#include "cpu/fp8_span.h"

#include <inttypes.h>

FO_VECTORISED void fo_read_codes(const fo_tensor *codes, int format, int64_t offset, int64_t stride, int count,
                                 float *values) {
  const uint8_t *data = codes->data;
  uint8_t dense[FO_SPAN];
  for (int i = 0; i < count; i++) dense[i] = data[offset + i * stride];
  if (format == FO_E4M3) {
    for (int i = 0; i < count; i++) values[i] = fo_from_fp8(FO_E4M3, dense[i]);
  } else {
    for (int i = 0; i < count; i++) values[i] = fo_from_fp8(FO_E5M2, dense[i]);
  }
}

void fo_write_bytes(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, const uint8_t *bytes) {
  uint8_t *data = tensor->data;
  for (int i = 0; i < count; i++) data[offset + i * stride] = bytes[i];
}

FO_VECTORISED uint32_t fo_span_amax_bits(int count, const float *values) {
  uint32_t bits = 0;
  for (int i = 0; i < count; i++) bits = fo_max_bits(bits, fo_magnitude_bits(values[i]));
  return bits;
}

FO_VECTORISED void fo_encode_span(int format, int count, const float *values, uint8_t *restrict codes) {
  if (format == FO_E4M3) {
    for (int i = 0; i < count; i++) codes[i] = fo_to_fp8(FO_E4M3, values[i]);
  } else {
    for (int i = 0; i < count; i++) codes[i] = fo_to_fp8(FO_E5M2, values[i]);
  }
}

void fo_read_cast_row(const fo_cast_rows *from, int64_t group, int64_t row, int64_t start, int count, float *values) {
  const fo_tensor *tensor = &from->values;
  int64_t found = fo_cast_row(from, row);
  if (found < 0) {
    fo_fill_span(0.0f, count, values);
    return;
  }
  int64_t offset = fo_group_start(tensor, group) + fo_offset_in_group(tensor, 0, found, start);
  fo_read_span(tensor, offset, tensor->strides[2], count, values);
}

bool fo_check_cast_size(const char *name, fo_cast_rows from, fo_error *error) {
  int64_t columns = from.values.shape[2], group_tiles = fo_max(fo_ceil_div(from.rows, FO_FP8_RUN), 1);
  int64_t row_tiles = from.is_weight ? from.groups * group_tiles : from.groups + group_tiles;
  return row_tiles <= (1 << 30) / fo_max(fo_ceil_div(columns, FO_FP8_RUN), 1) ||
         fo_refuse(error,
                   "%s has %" PRId64 " groups, %" PRId64 " rows and %" PRId64
                   " columns, but may make at most 2^30 tiles of 128 x 128",
                   name, from.groups, from.rows, columns);
}
