// Operands are widened to fp32 a block at a time, so the scratch memory is at most 10 MiB whatever the sizes.
#include "cpu/matrix.h"

#include "cpu/fp8_span.h"
#include "system/blas.h"

enum { BLOCK = FO_SPAN };

static fo_block transposed(fo_block block) {
  return (fo_block){block.data, block.columns, block.rows, !block.column_major};
}

static void read_span(const fo_tensor *matrix, int format, int64_t offset, int64_t stride, int count, float *values) {
  if (matrix->dtype == FO_BYTE) {
    fo_read_codes(matrix, format, offset, stride, count, values);
  } else {
    fo_read_span(matrix, offset, stride, count, values);
  }
}

// Reads the block that starts at (row, column), in the order of the matrix's memory.
static fo_block read_block(const fo_rows *rows, int format, int64_t row, int64_t column, float *values) {
  const fo_tensor *matrix = &rows->matrix;
  int height = fo_span_length(row, rows->count), count = fo_span_length(column, matrix->shape[1]);
  bool column_major = matrix->strides[0] == 1 && !(rows->index && fo_given(rows->index));
  if (column_major) {
    for (int64_t j = 0; j < count; j++) {
      read_span(matrix, format, fo_offset(matrix, rows->first + row, column + j), 1, height, values + j * height);
    }
  } else {
    for (int64_t i = 0; i < height; i++) {
      int64_t from = fo_row_of(rows, row + i);
      if (from < 0) {
        fo_fill_span(0.0f, count, values + i * count);
      } else {
        read_span(matrix, format, fo_offset(matrix, from, column), matrix->strides[1], count, values + i * count);
      }
    }
  }
  return (fo_block){values, height, count, column_major};
}

// Its rows are the result's rows or columns from `start` on, and its columns the summed dimension from `depth` on.
static fo_block read_operand(const fo_rows *rows, int format, bool over_rows, int64_t start, int64_t depth,
                             float *values) {
  return over_rows ? transposed(read_block(rows, format, depth, start, values))
                   : read_block(rows, format, start, depth, values);
}

static void write_block(const fo_gemm *gemm, int64_t row, int64_t column, fo_block sums) {
  int count = (int)sums.columns;
  float bias[BLOCK], before[BLOCK];
  if (fo_given(&gemm->bias)) fo_read_vector(&gemm->bias, column, count, bias);
  for (int64_t i = 0; i < sums.rows; i++) {
    int64_t to = fo_row_of(&gemm->c, row + i);
    if (to < 0) continue;
    float *values = sums.data + i * count;
    if (gemm->a.matrix.dtype == FO_BYTE) {
      // In turn, since their product could underflow.
      for (int side = 0; side < 2; side++) fo_scale_span(gemm->inverse_scales[side], count, values);
    }
    if (gemm->row_scales) fo_scale_span(gemm->row_scales[row + i], count, values);
    if (fo_given(&gemm->bias)) fo_add_span(count, bias, values);
    if (gemm->accumulate) {
      fo_read_row(&gemm->c.matrix, to, column, count, before);
      fo_add_span(count, before, values);
    }
    fo_write_row(&gemm->c.matrix, to, column, count, values);
  }
}

bool fo_multiply(const fo_gemm *gemm) {
  int64_t rows = gemm->c.count, columns = gemm->c.matrix.shape[1];
  int64_t depth = gemm->over_rows ? gemm->a.count : gemm->a.matrix.shape[1];
  if (rows == 0 || columns == 0) return true;
  int64_t height = fo_min(rows, BLOCK), width = fo_min(columns, BLOCK), step = fo_min(depth, BLOCK);
  float *scratch = fo_borrow_scratch((height + width) * step + 2 * height * width);
  if (!scratch) return false;
  float *left = scratch, *right = left + height * step, *total = right + width * step, *part = total + height * width;

  // In fp32 the error would depend on the order in which this processor's BLAS adds, and can be thrice PyTorch's.
  bool in_fp64 = gemm->a.matrix.dtype == FO_F32, done = true;
  for (int64_t row = 0; done && row < rows; row += BLOCK) {
    for (int64_t column = 0; done && column < columns; column += BLOCK) {
      fo_block sums = {total, fo_span_length(row, rows), fo_span_length(column, columns), false};
      if (depth == 0) fo_fill_span(0.0f, (int)(sums.rows * sums.columns), total);
      for (int64_t k = 0; done && k < depth; k += BLOCK) {
        fo_block a = read_operand(&gemm->a, gemm->a_format, gemm->over_rows, row, k, left);
        fo_block b = read_operand(&gemm->b, FO_E4M3, gemm->over_rows, column, k, right);
        done = fo_sgemm(a, transposed(b), (fo_block){k == 0 ? total : part, sums.rows, sums.columns, false}, in_fp64);
        if (done && k > 0) fo_add_span((int)(sums.rows * sums.columns), part, total);
      }
      if (done) write_block(gemm, row, column, sums);
    }
  }
  fo_return_scratch(scratch);
  return done;
}

bool fo_multiply_dense(const dense_gemm_args *args) {
  fo_gemm gemm = {
      .a = fo_all_rows(args->x),
      .b = fo_all_rows(args->weight),
      .c = fo_all_rows(args->y),
      .bias = args->bias,
      .accumulate = args->accumulate,
  };
  return fo_multiply(&gemm);
}

static bool multiply_each_group(const grouped_gemm_args *args, bool accumulate) {
  for (int64_t group = 0; group < args->weight.shape[0]; group++) {
    fo_gemm gemm = {
        .a = fo_group_rows(&args->x, &args->gather, &args->offsets, group),
        .b = fo_all_rows(fo_group_part(&args->weight, group)),
        .c = fo_group_rows(&args->y, &args->scatter, &args->offsets, group),
        .bias = fo_group_part(&args->bias, group),
        .accumulate = accumulate,
    };
    if (!fo_multiply(&gemm)) return false;
  }
  return true;
}

bool fo_multiply_groups(const grouped_gemm_args *args) {
  int64_t groups = args->weight.shape[0], rows = fo_indexed_rows(&args->x, &args->gather);
  int64_t end = fo_grouped_rows(&args->offsets, groups, rows);
  if (end < 0) {
    fo_fill_rows(fo_all_rows(args->y), NAN);
    return true;
  }
  if (args->zero_rest) fo_fill_rows((fo_rows){args->y, &args->scatter, end, rows - end}, 0.0f);
  grouped_gemm_args update = fo_update_gemm(args);
  return multiply_each_group(args, false) && (!fo_given(&args->low) || multiply_each_group(&update, true));
}

void fo_fill_rows(fo_rows rows, float value) {
  float values[FO_SPAN];
  fo_fill_span(value, FO_SPAN, values);
  int64_t columns = rows.matrix.shape[1];
  for (int64_t i = 0; i < rows.count && columns > 0; i++) {
    int64_t row = fo_row_of(&rows, i);
    for (int64_t start = 0; row >= 0 && start < columns; start += FO_SPAN) {
      fo_write_row(&rows.matrix, row, start, fo_span_length(start, columns), values);
    }
  }
}

FO_VECTORISED void fo_sum_rows(const fo_rows *dy, const fo_tensor *scales, int64_t start, int count, float *sums) {
  double totals[FO_SPAN] = {0};
  float values[FO_SPAN];
  for (int64_t i = 0; i < dy->count; i++) {
    int64_t row = fo_row_of(dy, i);
    if (row < 0) continue;
    double scale = fo_given(scales) ? fo_load(scales, (dy->first + i) * scales->strides[0]) : 1.0f;
    fo_read_row(&dy->matrix, row, start, count, values);
    for (int j = 0; j < count; j++) totals[j] += scale * values[j];
  }
  for (int j = 0; j < count; j++) sums[j] = (float)totals[j];
}

int64_t fo_grouped_rows(const fo_tensor *offsets, int64_t groups, int64_t rows) {
  for (int64_t group = 0; group < groups; group++) {
    if (!fo_group_is_valid(offsets, group, rows)) return -1;
  }
  return fo_group_end(offsets, groups - 1, rows);
}
