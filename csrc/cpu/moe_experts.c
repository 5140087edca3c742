// The arguments of the ops that run experts. Their kernels are those of routing.h and grouped_gate.h.
#include <inttypes.h>

#include "cpu/checks.h"
#include "ops/grouped_gate.h"
#include "ops/routing.h"

#define EXPERTS(ARG, x_dtype, scores)                    \
  ARG(IN, x, x_dtype, "tokens columns")                  \
  ARG(IN, gate_up, "T", "experts outputs columns")       \
  ARG(IN, down, "T", "experts columns inputs")           \
  ARG(IN, top_k_index, "i", "tokens slots")              \
  ARG(IN, scores, "W", "tokens slots")                   \
  ARG(OPTIONAL_IN, gate_up_bias, "T", "experts outputs") \
  ARG(OPTIONAL_IN, down_bias, "T", "experts columns")    \
  GATE_SETTINGS(ARG)

// Under `autocast`, these ops take an x of another dtype than the weights'.
#define UNCAST_EXPERTS(ARG, scores)               \
  EXPERTS(ARG, "X", scores)                       \
  ARG(OPTIONAL_IN, addend, "Y", "tokens columns") \
  ARG(FLAG, autocast, "", "")

#define MOE_EXPERTS(ARG) EXPERTS(ARG, "T", top_k_weights)
#define MOE_EXPERTS_BACKWARD(ARG) MOE_EXPERTS(ARG) ARG(IN, dout, "Y", "tokens columns")
#define ROUTED_EXPERTS(ARG) UNCAST_EXPERTS(ARG, top_k_scores)
#define FP8_EXPERTS(ARG) UNCAST_EXPERTS(ARG, top_k_weights)

static bool check_sizes(const fo_tensor *gate_up, const fo_tensor *down, const fo_tensor *index, bool gated,
                        fo_error *error) {
  int64_t experts = gate_up->shape[0], outputs = gate_up->shape[1], width = gated ? outputs / 2 : outputs;
  if (experts < 1 || experts > FO_MOST_EXPERTS) {
    return fo_refuse(error, "gate_up has %" PRId64 " experts but must have from 1 to %d", experts, FO_MOST_EXPERTS);
  }
  if (gated && outputs % 2 != 0) {
    return fo_refuse(error, "gate_up has %" PRId64 " rows for each expert, which is not even", outputs);
  }
  if (down->shape[2] != width) {
    return fo_refuse(error, "down has %" PRId64 " inputs but must have %" PRId64 ", to match gate_up", down->shape[2],
                     width);
  }
  return index->shape[0] * index->shape[1] <= INT32_MAX ||
         fo_refuse(error,
                   "top_k_index has %" PRId64 " tokens of %" PRId64 " slots but must have under 2^31 slots in all",
                   index->shape[0], index->shape[1]);
}

static bool check_same_dtype(const fo_tensor *x, const fo_tensor *gate_up, fo_error *error) {
  return gate_up->dtype == x->dtype || fo_refuse_type(error, "gate_up has dtype %s but x has %s",
                                                      fo_float_name(gate_up->dtype), fo_float_name(x->dtype));
}

#define EXPERT_RULES                                      \
  (fo_check_clamp(args->limit, args->up_offset, error) && \
   check_sizes(&args->gate_up, &args->down, &args->top_k_index, args->layout != FO_UNGATED, error))
#define UNCAST_RULES (EXPERT_RULES && (args->autocast || check_same_dtype(&args->x, &args->gate_up, error)))

FO_REGISTER_CHECK(moe_experts, moe_experts, MOE_EXPERTS, EXPERT_RULES)
FO_REGISTER_CHECK(moe_experts, moe_experts_backward, MOE_EXPERTS_BACKWARD, EXPERT_RULES)
FO_REGISTER_CHECK(routed_experts, routed_experts, ROUTED_EXPERTS, UNCAST_RULES)
FO_REGISTER_CHECK(fp8_experts, fp8_experts, FP8_EXPERTS, UNCAST_RULES)
