#include "ops/attention.h"

#include "cpu/checks.h"
#include "cpu/span.h"

// Own rows that share one reading of each other row.
enum { ROWS = 8 };

static bool check_width(const char *name, long long width, fo_error *error) {
  return (width > 0 && width <= FO_ATTENTION_WIDEST) ||
         fo_refuse(error, "%s has heads of %lld channels but must have 1 to %d", name, width, FO_ATTENTION_WIDEST);
}

static bool check_inputs(const fo_tensor *q, const fo_tensor *v, float scale, float softcap, fo_error *error) {
  long long heads = q->shape[2], kv_heads = v->shape[2];
  if (heads < 1 || kv_heads < 1 || heads % kv_heads) {
    return fo_refuse(error, "q has %lld heads, which must be a positive multiple of k's %lld", heads, kv_heads);
  }
  if (!check_width("q", q->shape[3], error) || !check_width("v", v->shape[3], error)) return false;
  // With 2^20 documents, a GPU's tiles can then be counted in an int.
  if (heads > 1024 || fo_max(q->shape[0], 1) > FO_ATTENTION_MOST_TOKENS / heads / fo_max(q->shape[1], 1)) {
    return fo_refuse(error, "q has %lld x %lld tokens of %lld heads, but may have 1024 heads, and 2^30 in all",
                     (long long)q->shape[0], (long long)q->shape[1], heads);
  }
  if (!(scale > 0 && scale < INFINITY)) return fo_refuse(error, "scale is %g but must be positive and finite", scale);
  return softcap > 0 || fo_refuse(error, "softcap is %g but must be positive", softcap);
}

#define CHECK_INPUTS(args, error) check_inputs(&(args)->q, &(args)->v, (args)->scale, (args)->softcap, error)

static bool attention_forward_check(const attention_forward_args *args, fo_error *error) {
  return CHECK_INPUTS(args, error) && attention_check_mask(&args->spans, &args->bounds, error);
}

static bool attention_gradients_check(const attention_gradients_args *args, fo_error *error) {
  if (fo_given(&args->dsinks) && !fo_given(&args->sinks)) return fo_refuse(error, "dsinks needs sinks");
  return CHECK_INPUTS(args, error) && attention_check_mask(&args->spans, &args->bounds, error);
}

// Returns the width, which is 0 for an absent tensor.
static int read_head(const fo_tensor *x, int64_t sequence, int64_t position, int64_t head, float *values) {
  if (!fo_given(x)) return 0;
  fo_read_span(x, attention_offset(x, sequence, position, head), x->strides[3], (int)x->shape[3], values);
  return (int)x->shape[3];
}

FO_VECTORISED static double dot(int width, const float *a, const float *b) {
  enum { LANES = 8 };
  double lanes[LANES] = {0}, sum = 0;
  int i = 0;
  for (; i + LANES <= width; i += LANES) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] += (double)a[i + lane] * b[i + lane];
  }
  for (; i < width; i++) sum += (double)a[i] * b[i];
  for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
  return sum;
}

FO_VECTORISED static void add_term(int width, double kept, double factor, const float *row, double *restrict sums) {
  for (int i = 0; i < width; i++) sums[i] = kept * sums[i] + factor * row[i];
}

typedef struct {
  int position;
  attention_span span;
  attention_softmax softmax;
  float own[2][FO_ATTENTION_WIDEST];
  double out[2][FO_ATTENTION_WIDEST];
} own_row;

static void walk(const attention_pass *pass, int64_t sequence, int head, int other_head, own_row *rows, int count) {
  float other[2][FO_ATTENTION_WIDEST] = {{0}};
  for (int position = rows[0].span.first; position < rows[count - 1].span.end; position++) {
    int widths[2];
    for (int i = 0; i < 2; i++) widths[i] = read_head(&pass->other[i], sequence, position, other_head, other[i]);
    for (own_row *row = rows; row < rows + count; row++) {
      if (position < row->span.first || position >= row->span.end) continue;
      double dots[] = {dot(widths[0], row->own[0], other[0]),
                       pass->backward ? dot(widths[1], row->own[1], other[1]) : 0};
      attention_term term = attention_pair(pass, dots, &row->softmax, sequence, pass->by_keys ? other_head : head,
                                           pass->by_keys ? position : row->position);
      for (int i = 0; i < 2; i++) {
        if (fo_given(&pass->out[i])) add_term(widths[i], term.kept, term.factor[i], other[i], row->out[i]);
      }
    }
  }
}

static void write_row(const attention_pass *pass, int64_t sequence, int head, const own_row *row) {
  double divisor = pass->backward || row->softmax.sum == 0 ? 1 : row->softmax.sum;
  for (int i = 0; i < 2; i++) {
    const fo_tensor *out = &pass->out[i];
    int64_t offset = attention_offset(out, sequence, row->position, head);
    for (int channel = 0; channel < out->shape[3]; channel++) {
      fo_store(out, offset + channel * out->strides[3], (float)(row->out[i][channel] / divisor));
    }
  }
  attention_finish(pass, row->softmax, sequence, head, row->position);
}

static void run_rows(const attention_pass *pass, int64_t sequence, int head, int first, int count) {
  own_row rows[ROWS];
  for (int at = 0; at < count; at++) {
    own_row *row = &rows[at];
    row->position = first + at;
    row->span = attention_span_at(&pass->spans, sequence, row->position, pass->by_keys);
    row->softmax = attention_start(pass, head);
    for (int i = 0; i < 2; i++) {
      read_head(&pass->own[i], sequence, row->position, head, row->own[i]);
      memset(row->out[i], 0, pass->out[i].shape[3] * sizeof(double));
    }
  }
  for (int turn = 0; turn < attention_turns(pass); turn++) {
    walk(pass, sequence, head, attention_other_head(pass, head, turn), rows, count);
  }
  for (int at = 0; at < count; at++) write_row(pass, sequence, head, &rows[at]);
}

static void run_pass(const attention_pass *pass) {
  const int64_t *shape = pass->own[0].shape;
  if (!attention_pass_is_needed(pass)) return;
  for (int64_t sequence = 0; sequence < shape[0]; sequence++) {
    for (int head = 0; head < shape[2]; head++) {
      for (int first = 0; first < shape[1]; first += ROWS) {
        run_rows(pass, sequence, head, first, (int)fo_min(ROWS, shape[1] - first));
      }
    }
  }
}

static void attention_forward_cpu(const attention_forward_args *args) {
  attention_pass pass = attention_forward_pass(args);
  run_pass(&pass);
}

static void attention_gradients_cpu(const attention_gradients_args *args) {
  int64_t positions = args->q.shape[1];
  float y[FO_ATTENTION_WIDEST] = {0}, dy[FO_ATTENTION_WIDEST] = {0};
  for (int64_t head = 0; head < args->q.shape[2]; head++) {
    for (int64_t token = 0; token < args->q.shape[0] * positions; token++) {
      int64_t sequence = token / positions, position = token % positions;
      read_head(&args->y, sequence, position, head, y);
      int width = read_head(&args->dy, sequence, position, head, dy);
      *attention_statistic(&args->deltas, sequence, head, position) = (float)dot(width, y, dy);
    }
  }
  for (int by_keys = 1; by_keys >= 0; by_keys--) {
    attention_pass pass = attention_backward_pass(args, by_keys);
    run_pass(&pass);
  }
  for (int64_t head = 0; head < args->dsinks.shape[0]; head++) {
    double dsink = 0;
    for (int64_t token = 0; token < args->q.shape[0] * positions; token++) {
      dsink += attention_sink_term(args, token / positions, head, token % positions);
    }
    fo_store(&args->dsinks, head * args->dsinks.strides[0], (float)dsink);
  }
}

#define ATTENTION(ARG)                            \
  ATTENTION_INPUTS(ARG)                           \
  ARG(OPTIONAL_IN, cu_seqlens, "i", "boundaries") \
  ARG(OPTIONAL_IN, key_ranges, "i", "sequences positions limits")

#define ATTENTION_BACKWARD(ARG)                           \
  ATTENTION_INPUTS(ARG)                                   \
  ARG(IN, y, "T", "sequences positions heads v_channels") \
  ARG(IN, dy, "T", "sequences positions heads v_channels")

FO_REGISTER_CHECK(attention, attention, ATTENTION, CHECK_INPUTS(args, error))
FO_REGISTER_CHECK(attention, attention_backward, ATTENTION_BACKWARD, CHECK_INPUTS(args, error))
FO_REGISTER(attention, attention_forward, ATTENTION_FORWARD)
FO_REGISTER(attention, attention_gradients, ATTENTION_GRADIENTS)

FO_EXPORT(ATTENTION_WIDEST)
