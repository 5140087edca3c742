#include "cpu/rope.h"

#include <inttypes.h>

#include "cpu/span.h"

bool rope_check_against_tables(const char *name, fo_tensor x, const fo_tensor *table, int64_t unsqueeze_dim,
                               fo_error *error) {
  int64_t dim = unsqueeze_dim < 0 ? unsqueeze_dim + 4 : unsqueeze_dim;
  if (dim != 1 && dim != 2) return fo_refuse(error, "unsqueeze_dim is %" PRId64 " but must be 1 or 2", unsqueeze_dim);
  rope_put_heads_first(&x, unsqueeze_dim);
  int64_t channels = x.shape[3], width = table->shape[2];
  if (table->shape[0] != 1 && table->shape[0] != x.shape[0]) {
    return fo_refuse(error, "cos has a batch of %" PRId64 " but %s has %" PRId64, table->shape[0], name, x.shape[0]);
  }
  if (table->shape[1] != x.shape[2]) {
    return fo_refuse(error, "cos has %" PRId64 " positions but %s has %" PRId64 " (its dimension %d)", table->shape[1],
                     name, x.shape[2], dim == 1 ? 2 : 1);
  }
  if (width % 2 != 0) return fo_refuse(error, "cos has %" PRId64 " columns, which is not even", width);
  return width <= channels + 1 ||
         fo_refuse(error, "cos has %" PRId64 " columns but %s has only %" PRId64 " channels", width, name, channels);
}

static bool check_side(const char *name, fo_tensor *x, fo_tensor *out, const rope_rotate_args *args, fo_error *error) {
  if (fo_given(x) != fo_given(out)) return fo_refuse(error, "%s and %s_out must be given together", name, name);
  if (fo_given(x) && !rope_check_against_tables(name, *x, &args->cos, args->unsqueeze_dim, error)) return false;
  rope_put_heads_first(x, args->unsqueeze_dim);
  rope_put_heads_first(out, args->unsqueeze_dim);
  return true;
}

static bool rope_rotate_check(rope_rotate_args *args, fo_error *error) {
  return check_side("q", &args->q, &args->q_out, args, error) && check_side("k", &args->k, &args->k_out, args, error);
}

// A span of pairs, by their first and second members.
typedef struct {
  float a[FO_SPAN], b[FO_SPAN];
} pair_span;

// `offset` is the row's, and `stride` that between its channels or columns.
static void read_pairs(const fo_tensor *tensor, int64_t offset, int64_t stride, int64_t step, int64_t gap,
                       int64_t start, int count, pair_span *pairs) {
  fo_read_span(tensor, offset + start * step * stride, step * stride, count, pairs->a);
  fo_read_span(tensor, offset + (start * step + gap) * stride, step * stride, count, pairs->b);
}

FO_INLINE void rotate_loop(fo_dtype products, int count, const pair_span *cosines, const pair_span *cross,
                           pair_span *restrict x) {
  for (int i = 0; i < count; i++) {
    float a = x->a[i], b = x->b[i];
    x->a[i] = rope_value(products, a, cosines->a[i], b, cross->a[i]);
    x->b[i] = rope_value(products, b, cosines->b[i], a, cross->b[i]);
  }
}

FO_VECTORISED static void rotate_token(const rope_rotate_args *args, const fo_tensor *x, const fo_tensor *out,
                                       int64_t sequence, int64_t position) {
  rope_pairing pairing = rope_pairing_of(&args->cos, x->shape[3], args->interleaved);
  fo_dtype products = args->compute_in_fp32 ? FO_F32 : out->dtype;
  pair_span cosines, cross, values;
  for (int64_t start = 0; start < pairing.pairs; start += FO_SPAN) {
    int count = fo_span_length(start, pairing.pairs);
    read_pairs(&args->cos, rope_table_offset(&args->cos, sequence, position), args->cos.strides[2], pairing.step,
               pairing.column_gap, start, count, &cosines);
    read_pairs(&args->sin, rope_table_offset(&args->sin, sequence, position), args->sin.strides[2], pairing.step,
               pairing.column_gap, start, count, &cross);
    for (int i = 0; i < count; i++) {
      rope_pair factors = rope_cross_factors(cross.a[i], cross.b[i], args->transposed);
      cross.a[i] = factors.a;
      cross.b[i] = factors.b;
    }
    for (int64_t head = 0; head < x->shape[1]; head++) {
      read_pairs(x, rope_head_offset(x, sequence, head, position), x->strides[3], pairing.step, pairing.channel_gap,
                 start, count, &values);
      FO_WITH_DTYPE(products, fixed, rotate_loop(fixed, count, &cosines, &cross, &values));
      int64_t stride = pairing.step * out->strides[3];
      int64_t offset = rope_head_offset(out, sequence, head, position) + start * stride;
      fo_write_span(out, offset, stride, count, values.a);
      fo_write_span(out, offset + pairing.channel_gap * out->strides[3], stride, count, values.b);
    }
  }
  for (int64_t start = 2 * pairing.pairs; start < x->shape[3]; start += FO_SPAN) {
    int count = fo_span_length(start, x->shape[3]);
    for (int64_t head = 0; head < x->shape[1]; head++) {
      fo_read_span(x, rope_head_offset(x, sequence, head, position) + start * x->strides[3], x->strides[3], count,
                   values.a);
      fo_write_span(out, rope_head_offset(out, sequence, head, position) + start * out->strides[3], out->strides[3],
                    count, values.a);
    }
  }
}

static void rotate_all(const rope_rotate_args *args, const fo_tensor *x, const fo_tensor *out) {
  if (x->shape[1] == 0 || x->shape[3] == 0) return;
  for (int64_t token = 0; token < x->shape[0] * x->shape[2]; token++) {
    rotate_token(args, x, out, token / x->shape[2], token % x->shape[2]);
  }
}

void rope_rotate_cpu(const rope_rotate_args *args) {
  rotate_all(args, &args->q, &args->q_out);
  rotate_all(args, &args->k, &args->k_out);
}

FO_REGISTER(rope, rope_rotate, ROPE_ROTATE)
