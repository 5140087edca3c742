// The fused loss's small kernels, which work on a chunk's rows between its GEMMs.
#pragma once

#include "loss/exponentials.cuh"

// Fills `order` and `counts`, and gives the ignored tokens their results.
void order_tokens(const head_loss_args &args, const fo_gpu *gpu);

// Gathers the rows of `hidden` into `packed`, with zeros for those that do not count.
void pack_rows(const fo_head_chunk &chunk, bool scaled, const fo_gpu *gpu);

// Before and after the GEMM that makes exponentials. `redone` becomes the count of rows to do again: all or none.
void prepare_exponentials(const head_loss_args &args, const fo_head_chunk &chunk, int32_t *redone, const fo_gpu *gpu);
void normalise_exponentials(const head_loss_args &args, const fo_head_chunk &chunk, int32_t *redone, const fo_gpu *gpu);

// Adds up the first `splits` of `parts`, and scales and scatters the rows into `dhidden`. With none, scales those
// that are there.
void combine_parts(const fo_head_chunk &chunk, int splits, const fo_gpu *gpu);

void clear_uncounted_factors(const fo_head_chunk &chunk, const fo_gpu *gpu);
void sum_factors_for_dbias(const fo_head_chunk &chunk, const fo_gpu *gpu);
