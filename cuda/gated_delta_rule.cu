#include "common/assertion.cuh"
#include "common/launch.cuh"
#include "gated_delta_rule/chunked.h"
#include "ops/gated_delta_rule_math.h"

constexpr int CHECK_THREADS = 128, RECURRENCE_THREADS = 128;

static __global__ void __launch_bounds__(CHECK_THREADS)
    assert_boundaries(const __grid_constant__ fo_tensor cu_seqlens, long long tokens) {
  await_previous_kernel();
  long long index = blockIdx.x * CHECK_THREADS + threadIdx.x;
  if (index >= cu_seqlens.shape[0] || fo_boundary_is_valid(&cu_seqlens, index, tokens)) return;
  FAIL_ASSERTION("gated_delta_rule", "0 == cu_seqlens[0] <= cu_seqlens[i - 1] <= cu_seqlens[i] <= tokens",
                 FO_BAD_BOUNDARY, index, (long long)fo_load_index(&cu_seqlens, index), tokens);
}

static __global__ void __launch_bounds__(RECURRENCE_THREADS) run_recurrence(const __grid_constant__ delta_pass pass) {
  await_previous_kernel();
  delta_run_key_head(&pass, (int)blockIdx.x);
}

static void run_pass(const delta_pass &pass, const fo_gpu *gpu) {
  if (fo_given(&pass.cu_seqlens)) {
    launch_early(assert_boundaries, {(unsigned)fo_ceil_div(pass.documents, CHECK_THREADS), CHECK_THREADS}, gpu,
                 pass.cu_seqlens, (long long)pass.tokens);
  }
  if (pass.tokens == 0) return;
  if (pass.q.dtype != FO_F32) return run_delta_rule_in_chunks(pass, gpu);
  launch_early(run_recurrence, {(unsigned)pass.key_heads, RECURRENCE_THREADS}, gpu, pass);
}

void gated_delta_rule_forward_cuda(const gated_delta_rule_forward_args *args, const fo_gpu *gpu) {
  run_pass(delta_forward_pass(args), gpu);
}

void gated_delta_rule_gradients_cuda(const gated_delta_rule_gradients_args *args, const fo_gpu *gpu) {
  run_pass(delta_backward_pass(args), gpu);
}
