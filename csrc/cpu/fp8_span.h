// Spans of FP8 codes, and of the rows that casts read.
#pragma once

#include "cpu/span.h"
#include "ops/fp8_cast_math.h"
#include "ops/fp8_cast_rows.h"

// As fo_read_span, unscaled.
void fo_read_codes(const fo_tensor *codes, int format, int64_t offset, int64_t stride, int count, float *values);
void fo_write_bytes(const fo_tensor *tensor, int64_t offset, int64_t stride, int count, const uint8_t *bytes);

uint32_t fo_span_amax_bits(int count, const float *values);
void fo_encode_span(int format, int count, const float *values, uint8_t *codes);

// Columns `start` to `start + count` of one of a group's rows.
void fo_read_cast_row(const fo_cast_rows *from, int64_t group, int64_t row, int64_t start, int count, float *values);

// The GPU gives each tile of 128 x 128 values a block, and counts the blocks in 31 bits.
bool fo_check_cast_size(const char *name, fo_cast_rows from, fo_error *error);
