// The down projection's input gradient on the Hopper kernel, with the gate's derivative as its epilogue.
#include "gemm/hopper.h"
#include "gemm/hopper/kernel.cuh"

bool launch_on_hopper(const grouped_gate_backward_args &args, const fo_gpu *gpu) {
  if (args.scales.shape[0] > 1 && args.scales.strides[0] != 1) return false;
  if (args.dscales.shape[1] > 1 && args.dscales.strides[1] != 1) return false;
  if ((uint64_t)args.dscales.strides[0] > UINT32_MAX / sizeof(float)) return false;
  gemm_problem problem = {.out_rows = (uint32_t)args.dpre.shape[0]};
  gate_backward_epilogue epilogue = {
      .gate = GATE_OF(&args),
      .columns = (int)args.weight.shape[1],
      .dscales = {(char *)args.dscales.data, (uint32_t)(args.dscales.strides[0] * sizeof(float))},
      .scales = (const float *)args.scales.data,
  };
  return set_left(args.dy, args.gather, args.offsets, &problem) && set_weights(args.weight, NULL, &problem) &&
         set_update(args.low, args.low_weight, &problem) && view_rows(args.pre, &epilogue.pre) &&
         view_rows(args.dpre, &problem.out) && view_rows(args.scaled_hidden, &epilogue.scaled_hidden) &&
         launch_gemm(problem, epilogue, args.dy.dtype, {COPY_GEMM_SETTINGS(&args)}, gpu);
}
