// rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin), with the norm over each head's channels.
// Both passes round where those two ops do, but the normed heads and their gradients never go to memory.
#pragma once

#include "ops/rms_norm.h"
#include "ops/rope.h"

#define NORM_ROPE_FORWARD(ARG)                             \
  ARG(IN, q, "T", "sequences q_dim1 q_dim2 channels")      \
  ARG(IN, k, "T", "sequences k_dim1 k_dim2 channels")      \
  ARG(OPTIONAL_IN, q_weight, "W", "channels")              \
  ARG(OPTIONAL_IN, k_weight, "W", "channels")              \
  ARG(IN, cos, "C", "tables? positions columns")           \
  ARG(IN, sin, "C", "tables? positions columns")           \
  ARG(OUT, q_out, "Y", "sequences q_dim1 q_dim2 channels") \
  ARG(OUT, k_out, "Y", "sequences k_dim1 k_dim2 channels") \
  NORM_ROPE_OPTIONS(ARG)

// q is left out if it has no incoming gradient, dq_out; and so is k. `partials` is as in norm.h, with dq_weight's slots
// before dk_weight's, and must come with either.
#define NORM_ROPE_BACKWARD(ARG)                                     \
  ARG(IN, q, "T", "sequences q_dim1 q_dim2 channels")               \
  ARG(IN, k, "T", "sequences k_dim1 k_dim2 channels")               \
  ARG(OPTIONAL_IN, q_weight, "W", "channels")                       \
  ARG(OPTIONAL_IN, k_weight, "W", "channels")                       \
  ARG(IN, cos, "C", "tables? positions columns")                    \
  ARG(IN, sin, "C", "tables? positions columns")                    \
  ARG(OPTIONAL_IN, dq_out, "Y", "sequences q_dim1 q_dim2 channels") \
  ARG(OPTIONAL_IN, dk_out, "Y", "sequences k_dim1 k_dim2 channels") \
  ARG(OPTIONAL_OUT, dq, "T", "sequences q_dim1 q_dim2 channels")    \
  ARG(OPTIONAL_OUT, dk, "T", "sequences k_dim1 k_dim2 channels")    \
  ARG(OPTIONAL_OUT, dq_weight, "W", "channels")                     \
  ARG(OPTIONAL_OUT, dk_weight, "W", "channels")                     \
  ARG(OPTIONAL_OUT, partials, "f", "blocks slots")                  \
  NORM_ROPE_OPTIONS(ARG)

#define NORM_ROPE_OPTIONS(ARG)        \
  ARG(REAL, eps, "", "")              \
  ARG(REAL, offset, "", "")           \
  ARG(FLAG, weight_in_fp32, "", "")   \
  ARG(INTEGER, unsqueeze_dim, "", "") \
  ARG(FLAG, interleaved, "", "")      \
  ARG(FLAG, compute_in_fp32, "", "")

FO_DECLARE(norm_rope_forward, NORM_ROPE_FORWARD)
FO_DECLARE(norm_rope_backward, NORM_ROPE_BACKWARD)

// The CPU keeps a head on its stack.
enum { FO_NORM_ROPE_MOST_CHANNELS = 4096 };

// q or k, as [sequences, heads, positions, channels]. `y` is the result in forward and its gradient in backward. Its
// heads are the ones to work on: there are none if it is absent.
typedef struct {
  fo_tensor x, weight, y, dx, dweight;
} norm_rope_side;

typedef struct {
  norm_rope_side sides[2];
  fo_tensor cos, sin, partials;
  float eps, offset;
  fo_dtype normed;  // of what rms_norm would return
  bool weight_in_fp32, interleaved, compute_in_fp32;
  bool transposed;  // the backward pass
} norm_rope_problem;

static inline norm_rope_problem norm_rope_completed(norm_rope_problem problem, int64_t unsqueeze_dim) {
  for (norm_rope_side *side = problem.sides; side < problem.sides + 2; side++) {
    rope_put_heads_first(&side->x, unsqueeze_dim);
    rope_put_heads_first(&side->y, unsqueeze_dim);
    rope_put_heads_first(&side->dx, unsqueeze_dim);
  }
  const norm_rope_side *q = problem.sides;
  bool promoted = !problem.weight_in_fp32 && fo_given(&q->weight) && q->weight.dtype != q->x.dtype;
  problem.normed = promoted ? FO_F32 : q->x.dtype;
  return problem;
}

static inline norm_rope_problem norm_rope_forward_problem(const norm_rope_forward_args *args) {
  norm_rope_problem problem = {.sides = {{.x = args->q, .weight = args->q_weight, .y = args->q_out},
                                         {.x = args->k, .weight = args->k_weight, .y = args->k_out}},
                               .cos = args->cos,
                               .sin = args->sin,
                               .eps = args->eps,
                               .offset = args->offset,
                               .weight_in_fp32 = args->weight_in_fp32,
                               .interleaved = args->interleaved,
                               .compute_in_fp32 = args->compute_in_fp32};
  return norm_rope_completed(problem, args->unsqueeze_dim);
}

static inline norm_rope_problem norm_rope_backward_problem(const norm_rope_backward_args *args) {
  norm_rope_problem problem = {.sides = {{args->q, args->q_weight, args->dq_out, args->dq, args->dq_weight},
                                         {args->k, args->k_weight, args->dk_out, args->dk, args->dk_weight}},
                               .cos = args->cos,
                               .sin = args->sin,
                               .partials = args->partials,
                               .eps = args->eps,
                               .offset = args->offset,
                               .weight_in_fp32 = args->weight_in_fp32,
                               .interleaved = args->interleaved,
                               .compute_in_fp32 = args->compute_in_fp32,
                               .transposed = true};
  return norm_rope_completed(problem, args->unsqueeze_dim);
}

// The two weights' gradients are added up as a norm's weight's and bias's are.
static inline fo_norm_backward norm_rope_weight_sums(const norm_rope_backward_args *args) {
  return (fo_norm_backward){
      .dweight = args->dq_weight, .dbias = args->dk_weight, .partials = args->partials, .eps = args->eps};
}

// Where a block keeps its sums for the weight of q or of k.
FO_INLINE float *norm_rope_partials(const norm_rope_problem *problem, bool in_k, int64_t block) {
  int64_t first_slot = in_k ? problem->sides[0].dweight.shape[0] : 0;
  return (float *)problem->partials.data + block * problem->partials.shape[1] + first_slot;
}
