#include "cpu/checks.h"
#include "ops/gated_delta_rule_math.h"

static bool check_width(const char *name, long long width, fo_error *error) {
  return (width > 0 && width <= FO_DELTA_WIDEST) ||
         fo_refuse(error, "%s has heads of %lld channels but must have 1 to %d", name, width, FO_DELTA_WIDEST);
}

static bool check_inputs(const fo_tensor *q, const fo_tensor *v, const fo_tensor *cu_seqlens, float scale,
                         fo_error *error) {
  long long key_heads = q->shape[2], heads = v->shape[2], boundaries = cu_seqlens->shape[0];
  if (heads < 1 || key_heads < 1 || heads % key_heads) {
    return fo_refuse(error, "v has %lld heads, which must be a positive multiple of k's %lld", heads, key_heads);
  }
  if (!check_width("q", q->shape[3], error) || !check_width("v", v->shape[3], error)) return false;
  if (heads > FO_DELTA_MOST_HEADS || fo_max(q->shape[0], 1) > FO_DELTA_MOST_TOKENS / heads / fo_max(q->shape[1], 1)) {
    return fo_refuse(error, "v has %lld x %lld tokens of %lld heads, but may have %d heads, and 2^30 in all",
                     (long long)q->shape[0], (long long)q->shape[1], heads, FO_DELTA_MOST_HEADS);
  }
  if (fo_given(cu_seqlens) && (boundaries < 1 || boundaries - 1 > FO_MAX_GROUPS)) {
    return fo_refuse(error, "cu_seqlens gives %lld documents but must give 0 to 2^20", boundaries - 1);
  }
  return isfinite(scale) || fo_refuse(error, "scale is %g but must be finite", scale);
}

#define CHECK_INPUTS(args, error) check_inputs(&(args)->q, &(args)->v, &(args)->cu_seqlens, (args)->scale, error)

static bool check_scratch(delta_pass pass, const fo_tensor *scratch, fo_error *error) {
  long long floats = delta_scratch_floats(&pass);
  if (scratch->shape[0] != floats) {
    return fo_refuse(error, "scratch has %lld floats but must have %lld", (long long)scratch->shape[0], floats);
  }
  return floats == 0 || (scratch->strides[0] == 1 && (uintptr_t)scratch->data % 16 == 0) ||
         fo_refuse(error, "scratch must be contiguous, and aligned to 16 bytes");
}

// The chunked kernels divide its gradient by the scale.
static bool check_state(delta_pass pass, fo_error *error) {
  return !fo_given(&pass.state) || (pass.tokens > 0 && pass.scale != 0 && !fo_given(&pass.cu_seqlens)) ||
         fo_refuse(error, "a state needs tokens, a scale other than 0, and no cu_seqlens");
}

static void run_pass(delta_pass pass) {
  for (int key_head = 0; pass.tokens > 0 && key_head < pass.key_heads; key_head++) delta_run_key_head(&pass, key_head);
}

static bool gated_delta_rule_forward_check(const gated_delta_rule_forward_args *args, fo_error *error) {
  return CHECK_INPUTS(args, error) && check_state(delta_forward_pass(args), error) &&
         check_scratch(delta_forward_pass(args), &args->scratch, error);
}

static bool gated_delta_rule_forward_check_values(const gated_delta_rule_forward_args *args, fo_error *error) {
  return fo_check_boundaries(&args->cu_seqlens, delta_forward_pass(args).tokens, error);
}

static void gated_delta_rule_forward_cpu(const gated_delta_rule_forward_args *args) {
  run_pass(delta_forward_pass(args));
}

static bool gated_delta_rule_gradients_check(const gated_delta_rule_gradients_args *args, fo_error *error) {
  return CHECK_INPUTS(args, error) && check_state(delta_backward_pass(args), error) &&
         check_scratch(delta_backward_pass(args), &args->scratch, error);
}

static bool gated_delta_rule_gradients_check_values(const gated_delta_rule_gradients_args *args, fo_error *error) {
  return fo_check_boundaries(&args->cu_seqlens, delta_backward_pass(args).tokens, error);
}

static void gated_delta_rule_gradients_cpu(const gated_delta_rule_gradients_args *args) {
  run_pass(delta_backward_pass(args));
}

FO_REGISTER_CHECK(gated_delta_rule, gated_delta_rule, DELTA_INPUTS, CHECK_INPUTS(args, error))
FO_REGISTER_CHECKING_VALUES(gated_delta_rule, gated_delta_rule_forward, GATED_DELTA_RULE_FORWARD)
FO_REGISTER_CHECKING_VALUES(gated_delta_rule, gated_delta_rule_gradients, GATED_DELTA_RULE_GRADIENTS)

FO_EXPORT(DELTA_CHUNK)
FO_EXPORT(DELTA_WIDEST)
FO_EXPORT(DELTA_MOST_HEADS)
