// The arguments of the gated MLPs. Their kernels are those of dense_gemm.h, gated_activation.h and grouped_gate.h.
#include <inttypes.h>

#include "cpu/checks.h"
#include "ops/gated_activation.h"

#define GATED_MLP(ARG)                          \
  ARG(IN, x, "T", "... inputs")                 \
  ARG(IN, gate_weight, "T", "channels inputs")  \
  ARG(IN, up_weight, "T", "channels inputs")    \
  ARG(IN, down_weight, "T", "outputs channels") \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)

#define PACKED_MLP(ARG)                         \
  ARG(IN, x, "T", "... inputs")                 \
  ARG(IN, gate_up_weight, "T", "rows inputs")   \
  ARG(IN, down_weight, "T", "outputs channels") \
  ARG(CHOICE, activation, "", ACTIVATION_NAMES)

#define GATED_MLP_BACKWARD(ARG) GATED_MLP(ARG) ARG(IN, dy, "T", "... outputs")
#define PACKED_MLP_BACKWARD(ARG) PACKED_MLP(ARG) ARG(IN, dy, "T", "... outputs")

static bool check_halves(const fo_tensor *gate_up, const fo_tensor *down, fo_error *error) {
  return gate_up->shape[0] == 2 * down->shape[1] ||
         fo_refuse(error, "gate_up_weight has %" PRId64 " rows but must have twice down_weight's %" PRId64 " channels",
                   gate_up->shape[0], down->shape[1]);
}
#define PACKED_RULES check_halves(&args->gate_up_weight, &args->down_weight, error)

FO_REGISTER_CHECK(gated_mlp, gated_mlp, GATED_MLP, true)
FO_REGISTER_CHECK(gated_mlp, gated_mlp_backward, GATED_MLP_BACKWARD, true)
FO_REGISTER_CHECK(packed_gated_mlp, packed_gated_mlp, PACKED_MLP, PACKED_RULES)
FO_REGISTER_CHECK(packed_gated_mlp, packed_gated_mlp_backward, PACKED_MLP_BACKWARD, PACKED_RULES)
