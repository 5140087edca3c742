#include "cpu/span.h"

// Inlined twice each, so that the common stride of 1 is a constant.
FO_INLINE void read_strided(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, float *values) {
  const float *wide = tensor->data;
  const uint16_t *narrow = tensor->data;
  if (tensor->dtype == FO_F32) {
    for (int i = 0; i < count; i++) values[i] = wide[offset + i * stride];
  } else if (tensor->dtype == FO_BF16) {
    for (int i = 0; i < count; i++) values[i] = fo_from_bf16(narrow[offset + i * stride]);
  } else {
    for (int i = 0; i < count; i++) values[i] = fo_from_f16(narrow[offset + i * stride]);
  }
}

FO_INLINE void write_strided(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, const float *values) {
  float *wide = tensor->data;
  uint16_t *narrow = tensor->data;
  if (tensor->dtype == FO_F32) {
    for (int i = 0; i < count; i++) wide[offset + i * stride] = values[i];
  } else if (tensor->dtype == FO_BF16) {
    for (int i = 0; i < count; i++) narrow[offset + i * stride] = fo_to_bf16(values[i]);
  } else {
    for (int i = 0; i < count; i++) narrow[offset + i * stride] = fo_to_f16(values[i]);
  }
}

FO_VECTORISED void fo_read_span(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, float *values) {
  if (stride == 1) {
    read_strided(tensor, offset, 1, count, values);
  } else {
    read_strided(tensor, offset, stride, count, values);
  }
}

FO_VECTORISED void fo_write_span(const fo_tensor *tensor, int64_t offset, int64_t stride, int count,
                                 const float *values) {
  if (stride == 1) {
    write_strided(tensor, offset, 1, count, values);
  } else {
    write_strided(tensor, offset, stride, count, values);
  }
}

FO_VECTORISED void fo_round_span(fo_dtype dtype, int count, float *values) {
  if (dtype == FO_BF16) {
    for (int i = 0; i < count; i++) values[i] = fo_round(FO_BF16, values[i]);
  } else if (dtype == FO_F16) {
    for (int i = 0; i < count; i++) values[i] = fo_round(FO_F16, values[i]);
  }
}

FO_VECTORISED void fo_scale_span(float factor, int count, float *values) {
  for (int i = 0; i < count; i++) values[i] *= factor;
}

FO_VECTORISED void fo_add_span(int count, const float *terms, float *restrict sums) {
  for (int i = 0; i < count; i++) sums[i] += terms[i];
}
