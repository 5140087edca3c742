#include "cpu/checks.h"
#include "ops/causal_conv1d_walk.h"

static bool check_sizes(const fo_tensor *x, const fo_tensor *weight, fo_error *error) {
  long long taps = weight->shape[1], sequences = x->shape[0], positions = x->shape[1];
  if (taps < 1 || taps > FO_CONV_MOST_TAPS) {
    return fo_refuse(error, "weight has %lld taps but must have 1 to %d", taps, FO_CONV_MOST_TAPS);
  }
  if (positions == 0 || sequences <= FO_CONV_MOST_TOKENS / positions) return true;
  return fo_refuse(error, "x has %lld x %lld tokens but may have at most 2^30", sequences, positions);
}

static bool causal_conv1d_forward_check(const causal_conv1d_forward_args *args, fo_error *error) {
  return check_sizes(&args->x, &args->weight, error);
}

static bool causal_conv1d_backward_check(const causal_conv1d_backward_args *args, fo_error *error) {
  if (!check_sizes(&args->x, &args->weight, error)) return false;
  const int64_t *shape = args->partials.shape;
  if (!fo_given(&args->partials)) {
    return !(fo_given(&args->dweight) || fo_given(&args->dbias)) || fo_refuse(error, "dweight and dbias need partials");
  }
  if (shape[0] >= 1 && shape[0] <= FO_CONV_MOST_TOKENS && shape[1] == args->weight.shape[1] + 1) return true;
  return fo_refuse(error, "partials has %lld runs of %lld sums but must have 1 to 2^30 runs of taps + 1",
                   (long long)shape[0], (long long)shape[1]);
}

static bool causal_conv1d_forward_check_values(const causal_conv1d_forward_args *args, fo_error *error) {
  return fo_check_boundaries(&args->cu_seqlens, args->x.shape[0] * args->x.shape[1], error);
}

static bool causal_conv1d_backward_check_values(const causal_conv1d_backward_args *args, fo_error *error) {
  return fo_check_boundaries(&args->cu_seqlens, args->x.shape[0] * args->x.shape[1], error);
}

FO_INLINE void walk_all(const conv_problem *problem, bool backward) {
  conv_form form = {FO_ABSENT, (int)problem->weight.shape[1], 4};
  int64_t channels = problem->x.shape[2];
  for (int run = 0; run < problem->runs && channels > 0; run++) {
    for (int64_t channel = 0; channel < channels; channel += CONV_LANES)
      conv_walk(form, backward, problem, run, channel);
  }
}

static void causal_conv1d_forward_cpu(const causal_conv1d_forward_args *args) {
  conv_problem problem = conv_forward_problem(args);
  walk_all(&problem, false);
}

static void causal_conv1d_backward_cpu(const causal_conv1d_backward_args *args) {
  conv_problem problem = conv_backward_problem(args);
  walk_all(&problem, true);
  for (int64_t sum = 0; sum < args->partials.shape[1]; sum++) {
    for (int64_t channel = 0; channel < args->partials.shape[2]; channel++) {
      double total = 0;
      for (int run = 0; run < problem.runs; run++) total += *conv_partial(&problem, run, sum, channel);
      conv_store_gradient(&problem, sum, channel, (float)total);
    }
  }
}

FO_REGISTER_CHECK(causal_conv1d, causal_conv1d, CAUSAL_CONV1D_INPUTS, check_sizes(&args->x, &args->weight, error))
FO_REGISTER_CHECKING_VALUES(causal_conv1d, causal_conv1d_forward, CAUSAL_CONV1D_FORWARD)
FO_REGISTER_CHECKING_VALUES(causal_conv1d, causal_conv1d_backward, CAUSAL_CONV1D_BACKWARD)

FO_EXPORT(CONV_MOST_TAPS)
