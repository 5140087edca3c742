// Chooses norm_rope's kernel and its grid. q and k share one launch.
#include "norm/partials.h"
#include "norm_rope/fast.cuh"
#include "norm_rope/portable.cuh"

static fo_norm_row row_of(const norm_rope_problem &problem) {
  return fo_norm_row_of(rms_norm_traits, problem.sides[0].x.shape[3], problem.eps, nullptr, nullptr);
}

static int64_t most_heads(const norm_rope_problem &problem) {
  return problem.sides[0].x.shape[3] > 0 ? fo_max(count_heads(problem.sides[0]), count_heads(problem.sides[1])) : 0;
}

// Every backward block needs a row of `partials`, if there are any.
static unsigned backward_blocks(const norm_rope_problem &problem, int64_t wanted) {
  return (unsigned)(problem.partials.shape[1] > 0 ? fo_min(wanted, problem.partials.shape[0]) : wanted);
}

template <int THREADS, int HEADS>
static bool plan_grid(const norm_rope_problem &problem, rope_grid *grid) {
  const norm_rope_side &q = problem.sides[0], &k = problem.sides[1];
  int64_t lanes = 1;
  while (lanes * SLOT < q.x.shape[3]) lanes *= 2;
  return lanes <= WARP && plan_rope_grid<THREADS, HEADS>(q.x, problem.cos, q.y.shape[1], k.y.shape[1], lanes, grid);
}

// These launchers return how many blocks they started: none if the problem is not theirs.
template <fo_dtype T, fo_dtype N, fo_dtype Y, bool INTERLEAVED, bool IN_PAIRS>
static unsigned launch_forward(const norm_rope_problem &problem, const fo_gpu *gpu) {
  using Rotation = std::conditional_t<IN_PAIRS, rotation_in_pairs<T, INTERLEAVED>, rotation_in_fp32<N, Y, INTERLEAVED>>;
  constexpr int HEADS = IN_PAIRS ? 4 : 2;  // a thread's index arithmetic costs as much as two heads do
  rope_grid grid;
  if (!plan_grid<FORWARD_THREADS, HEADS>(problem, &grid)) return 0;
  unsigned blocks = grid.blocks[0] + grid.blocks[1];
  launch_early(norm_rope_forward_packets<T, N, Y, INTERLEAVED, HEADS, Rotation>, {blocks, FORWARD_THREADS}, gpu,
               problem, grid, row_of(problem));
  return blocks;
}

template <fo_dtype T, fo_dtype N, fo_dtype Y, bool INTERLEAVED, bool IN_PAIRS>
static unsigned launch_backward(const norm_rope_problem &problem, const fo_gpu *gpu) {
  using Rotation = std::conditional_t<IN_PAIRS, rotation_in_pairs<T, INTERLEAVED>, rotation_in_fp32<Y, N, INTERLEAVED>>;
  constexpr int HEADS = IN_PAIRS ? 2 : 1;  // widened tables leave no registers for a second
  rope_grid grid;
  if (!plan_grid<BACKWARD_THREADS, HEADS>(problem, &grid)) return 0;
  int64_t resident = (int64_t)BACKWARD_BLOCKS_PER_SM * gpu->multiprocessors;
  unsigned blocks = backward_blocks(problem, fo_min(grid.blocks[0] + grid.blocks[1], resident));
  launch_early(norm_rope_backward_packets<T, N, Y, INTERLEAVED, HEADS, Rotation>, {blocks, BACKWARD_THREADS}, gpu,
               problem, grid, row_of(problem));
  return blocks;
}

template <fo_dtype T, fo_dtype N, fo_dtype Y, bool IN_PAIRS = false>
static unsigned launch_pass(const norm_rope_problem &problem, const fo_gpu *gpu) {
  auto forward =
      problem.interleaved ? launch_forward<T, N, Y, true, IN_PAIRS> : launch_forward<T, N, Y, false, IN_PAIRS>;
  auto backward =
      problem.interleaved ? launch_backward<T, N, Y, true, IN_PAIRS> : launch_backward<T, N, Y, false, IN_PAIRS>;
  return (problem.transposed ? backward : forward)(problem, gpu);
}

// The mixed dtypes are autocast's: 16-bit q and k with fp32 weights or tables.
template <fo_dtype T>
static unsigned launch_for_dtypes(const norm_rope_problem &problem, const fo_gpu *gpu) {
  fo_dtype y = problem.sides[fo_given(&problem.sides[0].y) ? 0 : 1].y.dtype;
  if (problem.normed == FO_F32 && y == FO_F32) return launch_pass<T, FO_F32, FO_F32>(problem, gpu);
  if constexpr (T != FO_F32) {
    if (problem.normed == FO_F32) return y == T ? launch_pass<T, FO_F32, T>(problem, gpu) : 0;
    if (y == FO_F32) return launch_pass<T, T, FO_F32>(problem, gpu);
    bool in_pairs = problem.cos.dtype == T && !problem.compute_in_fp32;
    if (y == T) return in_pairs ? launch_pass<T, T, T, true>(problem, gpu) : launch_pass<T, T, T>(problem, gpu);
  }
  return 0;
}

static unsigned launch_fast(const norm_rope_problem &problem, const fo_gpu *gpu) {
  bool packets = problem.cos.shape[2] % SLOT == 0 && in_packets(problem.cos, 3) && in_packets(problem.sin, 3);
  for (const norm_rope_side &side : problem.sides) {
    packets &= in_packets(side.x, 4) && in_packets(side.weight, 1) && in_packets(side.y, 4) && in_packets(side.dx, 4);
  }
  if (gpu->portable || !packets) return 0;
  fo_dtype x = problem.sides[0].x.dtype;
  if (x == FO_F32) return launch_for_dtypes<FO_F32>(problem, gpu);
  return x == FO_BF16 ? launch_for_dtypes<FO_BF16>(problem, gpu) : launch_for_dtypes<FO_F16>(problem, gpu);
}

void norm_rope_forward_cuda(const norm_rope_forward_args *args, const fo_gpu *gpu) {
  norm_rope_problem problem = norm_rope_forward_problem(args);
  if (most_heads(problem) == 0 || launch_fast(problem, gpu) > 0) return;
  norm_rope_forward_portable<<<looping_blocks(most_heads(problem), 1), WARP, 0, stream_of(gpu)>>>(problem,
                                                                                                  row_of(problem));
}

void norm_rope_backward_cuda(const norm_rope_backward_args *args, const fo_gpu *gpu) {
  norm_rope_problem problem = norm_rope_backward_problem(args);
  fo_norm_backward sums = norm_rope_weight_sums(args);
  if (most_heads(problem) == 0) return launch_add_up_partials(sums, 0, gpu);
  unsigned blocks = launch_fast(problem, gpu);
  if (blocks == 0) {
    blocks = backward_blocks(problem, looping_blocks(most_heads(problem), 1));
    norm_rope_backward_portable<<<blocks, WARP, 0, stream_of(gpu)>>>(problem, row_of(problem));
  }
  launch_add_up_partials(sums, (int)blocks, gpu);
}
