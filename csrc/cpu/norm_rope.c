// Runs rms_norm's and rope's own kernels on a few of a token's heads at a time, with a buffer between them.
#include "ops/norm_rope.h"

#include "cpu/norm_rows.h"
#include "cpu/rope.h"

static bool check_inputs(const fo_tensor *q, const fo_tensor *k, const fo_tensor *q_weight, const fo_tensor *k_weight,
                         const fo_tensor *table, int64_t unsqueeze_dim, fo_error *error) {
  if (fo_given(q_weight) != fo_given(k_weight)) return fo_refuse(error, "q_weight and k_weight must be given together");
  if (q->shape[3] > FO_NORM_ROPE_MOST_CHANNELS) {
    return fo_refuse(error, "q has %" PRId64 " channels but a head may have at most %d", q->shape[3],
                     FO_NORM_ROPE_MOST_CHANNELS);
  }
  return rope_check_against_tables("q", *q, table, unsqueeze_dim, error) &&
         rope_check_against_tables("k", *k, table, unsqueeze_dim, error);
}

static bool norm_rope_forward_check(const norm_rope_forward_args *args, fo_error *error) {
  return check_inputs(&args->q, &args->k, &args->q_weight, &args->k_weight, &args->cos, args->unsqueeze_dim, error) &&
         fo_norm_check_eps(args->eps, error);
}

static bool check_gradients(const char *name, const fo_tensor *dy, const fo_tensor *dx, const fo_tensor *dweight,
                            fo_error *error) {
  return fo_given(dy) || !(fo_given(dx) || fo_given(dweight)) ||
         fo_refuse(error, "d%s and d%s_weight need d%s_out, which is None", name, name, name);
}

static bool norm_rope_backward_check(const norm_rope_backward_args *args, fo_error *error) {
  fo_norm_backward sums = norm_rope_weight_sums(args);
  if (fo_norm_slots(&sums) > 0 && !fo_given(&args->partials)) {
    return fo_refuse(error, "partials must be given with a weight's gradient");
  }
  return check_inputs(&args->q, &args->k, &args->q_weight, &args->k_weight, &args->cos, args->unsqueeze_dim, error) &&
         check_gradients("q", &args->dq_out, &args->dq, &args->dq_weight, error) &&
         check_gradients("k", &args->dk_out, &args->dk, &args->dk_weight, error) &&
         fo_norm_check_backward(&sums, error);
}

typedef struct {
  int64_t sequence, position, first, count;
} head_run;

static fo_tensor starting_at(const fo_tensor *tensor, int64_t offset) {
  fo_tensor part = *tensor;
  if (part.data) part.data = (char *)part.data + offset * fo_item_size(part.dtype);
  return part;
}

// [heads, channels], as the norm takes them.
static fo_tensor heads_of(const fo_tensor *x, head_run run) {
  return (fo_tensor){.data = starting_at(x, rope_head_offset(x, run.sequence, run.first, run.position)).data,
                     .dtype = x->dtype,
                     .shape = {run.count, x->shape[3]},
                     .strides = {x->strides[1], x->strides[3]}};
}

static fo_tensor as_one_token(const fo_tensor *heads) {
  return (fo_tensor){.data = heads->data,
                     .dtype = heads->dtype,
                     .shape = {1, heads->shape[0], 1, heads->shape[1]},
                     .strides = {0, heads->strides[0], 0, heads->strides[1]}};
}

static void rotate(const norm_rope_problem *problem, head_run run, const fo_tensor *from, const fo_tensor *to) {
  rope_rotate_args args = {
      .q = as_one_token(from),
      .cos = starting_at(&problem->cos, rope_table_offset(&problem->cos, run.sequence, run.position)),
      .sin = starting_at(&problem->sin, rope_table_offset(&problem->sin, run.sequence, run.position)),
      .q_out = as_one_token(to),
      .interleaved = problem->interleaved,
      .compute_in_fp32 = problem->compute_in_fp32,
      .transposed = problem->transposed};
  rope_rotate_cpu(&args);
}

static void forward_heads(const norm_rope_problem *problem, const norm_rope_side *side, head_run run,
                          const fo_tensor *normed) {
  fo_norm_forward norm = {.x = heads_of(&side->x, run),
                          .weight = side->weight,
                          .y = *normed,
                          .eps = problem->eps,
                          .offset = problem->offset,
                          .round_before_weight = !problem->weight_in_fp32};
  fo_norm_forward_cpu(fo_rms_norm_math, &norm);
  fo_tensor y = heads_of(&side->y, run);
  rotate(problem, run, normed, &y);
}

static void backward_heads(const norm_rope_problem *problem, const norm_rope_side *side, head_run run,
                           const fo_tensor *dnormed, double *totals) {
  fo_tensor dy = heads_of(&side->y, run);
  rotate(problem, run, &dy, dnormed);
  float sums[FO_NORM_ROPE_MOST_CHANNELS];
  fo_norm_backward norm = {.x = heads_of(&side->x, run),
                           .weight = side->weight,
                           .dy = *dnormed,
                           .dx = heads_of(&side->dx, run),
                           .eps = problem->eps,
                           .offset = problem->offset};
  int64_t slots = side->dweight.shape[0];
  if (slots > 0) norm.dweight = (fo_tensor){.data = sums, .dtype = FO_F32, .shape = {slots}, .strides = {1}};
  fo_norm_backward_cpu(fo_rms_norm_math, &norm);
  for (int64_t i = 0; i < slots; i++) totals[i] += (double)sums[i];
}

static void run_side(const norm_rope_problem *problem, const norm_rope_side *side) {
  int64_t heads = side->y.shape[1], positions = side->x.shape[2], channels = side->x.shape[3];
  if (channels == 0) return;
  float buffer[FO_NORM_ROPE_MOST_CHANNELS];
  double totals[FO_NORM_ROPE_MOST_CHANNELS] = {0};
  int64_t most_heads = FO_NORM_ROPE_MOST_CHANNELS / channels;
  for (int64_t token = 0; token < side->x.shape[0] * positions; token++) {
    for (int64_t first = 0; first < heads; first += most_heads) {
      head_run run = {token / positions, token % positions, first, fo_min(most_heads, heads - first)};
      fo_tensor normed = {
          .data = buffer, .dtype = problem->normed, .shape = {run.count, channels}, .strides = {channels, 1}};
      if (problem->transposed) {
        backward_heads(problem, side, run, &normed, totals);
      } else {
        forward_heads(problem, side, run, &normed);
      }
    }
  }
  const fo_tensor *dweight = &side->dweight;
  for (int64_t i = 0; i < dweight->shape[0]; i++) fo_store(dweight, i * dweight->strides[0], (float)totals[i]);
}

static void norm_rope_forward_cpu(const norm_rope_forward_args *args) {
  norm_rope_problem problem = norm_rope_forward_problem(args);
  for (int side = 0; side < 2; side++) run_side(&problem, &problem.sides[side]);
}

static void norm_rope_backward_cpu(const norm_rope_backward_args *args) {
  norm_rope_problem problem = norm_rope_backward_problem(args);
  for (int side = 0; side < 2; side++) run_side(&problem, &problem.sides[side]);
}

FO_REGISTER(norm_rope, norm_rope_forward, NORM_ROPE_FORWARD)
FO_REGISTER(norm_rope, norm_rope_backward, NORM_ROPE_BACKWARD)

FO_EXPORT(NORM_ROPE_MOST_CHANNELS)
