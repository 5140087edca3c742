// Starts the kernels that chunks.cuh describes.
#include "gated_delta_rule/chunked.h"

#include "gated_delta_rule/finish.cuh"
#include "gated_delta_rule/keys.cuh"
#include "gated_delta_rule/output.cuh"
#include "gated_delta_rule/pairs.cuh"
#include "gated_delta_rule/prepare.cuh"
#include "gated_delta_rule/scan.cuh"

template <fo_dtype T>
static void launch_kernels(const chunked_pass &pass, const fo_gpu *gpu) {
  void (*const scans[])(chunked_pass) = {scan_chunks<T, 1>, scan_chunks<T, 2>, scan_chunks<T, 3>, scan_chunks<T, 4>};
  unsigned blocks = (unsigned)(delta_slots(&pass) * pass.key_heads);
  unsigned scan_blocks = (unsigned)pass.documents * pass.heads * pass.v_boxes * (pass.backward ? 2 : 1);
  size_t scan_bytes = (size_t)pass.stages * scan_stage_bytes(pass);

  launch_early(prepare_chunks<T>, {blocks, TILE_THREADS, prepare_bytes(pass)}, gpu, pass);
  if (pass.backward) launch_early(write_seeds<T>, {blocks, TILE_THREADS, seed_bytes(pass)}, gpu, pass);
  launch_early(scans[pass.boxes - 1], {scan_blocks, SCAN_THREADS, scan_bytes}, gpu, pass);
  if (!pass.backward) return launch_early(write_outputs<T>, {blocks, TILE_THREADS, output_bytes(pass)}, gpu, pass);
  launch_early(write_pairs<T>, {blocks, TILE_THREADS, PAIRS_BYTES}, gpu, pass);
  launch_early(write_keys<T>, {blocks * pass.boxes, TILE_THREADS, KEYS_BYTES}, gpu, pass);
  launch_early(finish_gradients<T>, {blocks, TILE_THREADS, finish_bytes(pass)}, gpu, pass);
}

void run_delta_rule_in_chunks(const delta_pass &pass, const fo_gpu *gpu) {
  constexpr int portable_bytes = 99 << 10;
  int shared_bytes = gpu->portable ? portable_bytes : gpu->shared_bytes;
  chunked_pass chunked = {pass,
                          {in_packets(pass.q, 4), in_packets(pass.k, 4), in_packets(pass.v, 4), in_packets(pass.y, 4),
                           in_packets(pass.dq, 4), in_packets(pass.dk, 4), in_packets(pass.dv, 4)},
                          (int)fo_min(MOST_STAGES, shared_bytes / scan_stage_bytes(pass))};
  (pass.q.dtype == FO_BF16 ? launch_kernels<FO_BF16> : launch_kernels<FO_F16>)(chunked, gpu);
}
