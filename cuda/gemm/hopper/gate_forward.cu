// The up projection on the Hopper kernel, with the gated activation as its epilogue.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"
#include "ops/gemm.h"

bool launch_on_hopper(const grouped_gate_forward_args &args, const fo_gpu *gpu) {
  fo_tensor gate = args.weight, up = args.up_weight;
  if (args.layout == FO_HALVES && !fo_given(&up)) {
    gate = fo_weight_half(&args.weight, false), up = fo_weight_half(&args.weight, true);
  }
  gemm_problem problem = {.out_rows = (uint32_t)args.pre.shape[0]};
  gate_forward_epilogue epilogue = {.gate = GATE_OF(&args), .columns = (int)args.hidden.shape[1]};
  return set_left(args.x, args.gather, args.offsets, &problem) &&
         set_weights(gate, fo_given(&up) ? &up : NULL, &problem) && set_update(args.low, args.low_weight, &problem) &&
         view_bias(args.bias, &problem) && view_rows(args.pre, &problem.out) &&
         view_rows(args.hidden, &epilogue.hidden) &&
         launch_gemm(problem, epilogue, args.x.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}
