// Starts the kernels that chunks.cuh describes.
#include "gated_delta_rule/chunked.h"

#include "gated_delta_rule/finish.cuh"
#include "gated_delta_rule/keys.cuh"
#include "gated_delta_rule/pairs.cuh"
#include "gated_delta_rule/prepare.cuh"
#include "gated_delta_rule/scan.cuh"
#include "sm90/tensor_map.h"

template <fo_dtype T, bool WGMMA, int BOXES>
static void launch_scans(chunked_pass pass, const fo_gpu *gpu) {
  constexpr int portable_bytes = 99 << 10, stage_bytes = sizeof(scan_stage<BOXES>);
  static_assert(WGMMA ? sizeof(scan_memory<BOXES>) <= 227 << 10 : stage_bytes <= portable_bytes);
  pass.stages = (int)fo_min(MOST_STAGES, (gpu->portable ? portable_bytes : gpu->shared_bytes) / stage_bytes);
  size_t bytes = WGMMA ? sizeof(scan_memory<BOXES>) : (size_t)pass.stages * stage_bytes;
  unsigned blocks = (unsigned)pass.documents * pass.heads * pass.v_boxes * (pass.backward ? 2 : 1);
  // Unshared, the loads of two scans take more of L2's bandwidth than there is.
  pass.is_paired = WGMMA && pass.v_boxes % 2 == 0;
  scan_maps maps = {};
  maps.exist =
      WGMMA && pass.packed.v && pass.packed.y && map_rows(&maps.v, pass.v, TILE) && map_rows(&maps.y, pass.y, TILE);
  launch_early(scan_chunks<T, WGMMA, BOXES>, {blocks, SCAN_THREADS, bytes, pass.is_paired ? 2u : 0}, gpu, pass, maps);
}

template <fo_dtype T, bool WGMMA>
static void launch_kernels(const chunked_pass &pass, const fo_gpu *gpu) {
  // A wider state leaves no registers for products that run side by side.
  void (*const scans[])(chunked_pass, const fo_gpu *) = {launch_scans<T, WGMMA, 1>, launch_scans<T, WGMMA, 2>,
                                                         launch_scans<T, false, 3>, launch_scans<T, false, 4>};
  unsigned blocks = (unsigned)(delta_slots(&pass) * pass.key_heads);
  launch_early(prepare_chunks<T, WGMMA>, {blocks, TILE_THREADS, prepare_bytes(pass)}, gpu, pass);
  scans[pass.boxes - 1](pass, gpu);
  if (!pass.backward) return;
  launch_early(write_pairs<T, WGMMA>, {blocks, TILE_THREADS, sizeof(pairs_memory)}, gpu, pass);
  launch_early(write_keys<T, WGMMA>, {blocks * pass.boxes, TILE_THREADS, KEYS_BYTES}, gpu, pass);
  launch_early(finish_gradients<T>, {blocks, TILE_THREADS, finish_bytes(pass)}, gpu, pass);
}

void run_delta_rule_in_chunks(const delta_pass &pass, const fo_gpu *gpu) {
  chunked_pass chunked = {pass,
                          {in_packets(pass.q, 4), in_packets(pass.k, 4), in_packets(pass.v, 4), in_packets(pass.y, 4),
                           in_packets(pass.dq, 4), in_packets(pass.dk, 4), in_packets(pass.dv, 4)}};
  chunked.q_scale = ldexpf(1, (int)fo_min(fo_max(ilogbf(pass.scale), -6), 0));  // Less would underflow fp16's Q.
  chunked.scale /= chunked.q_scale;
  bool is_bf16 = pass.q.dtype == FO_BF16;
  if (tries_hopper(gpu)) return (is_bf16 ? launch_kernels<FO_BF16, true> : launch_kernels<FO_F16, true>)(chunked, gpu);
  (is_bf16 ? launch_kernels<FO_BF16, false> : launch_kernels<FO_F16, false>)(chunked, gpu);
}
