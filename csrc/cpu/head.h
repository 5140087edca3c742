// What the losses of a fused head share on the CPU: their checks, and the steps of a chunk.
#pragma once

#include "ops/linear_cross_entropy.h"

// These describe a fault in `error` and return false.
bool fo_check_contiguous(const char *name, const fo_tensor *tensor, int rank, fo_error *error);
#define CONTIGUOUS(name, rank) fo_check_contiguous(#name, &args->name, rank, error)
bool fo_check_head_size(const char *name, int64_t size, const char *unit, int64_t least, fo_error *error);
bool fo_check_head_operands(const fo_tensor *hidden, const fo_tensor *weight, fo_error *error);
bool fo_check_head_loss(const head_loss_args *args, fo_error *error);
bool fo_check_kept_head(const head_gradients_of_kept_args *args, fo_error *error);

// Fills `order` and `counts`, and gives the ignored tokens their results.
void fo_order_tokens(const head_loss_args *args);

// Into `factors`, and from them. These return false where the kernel must give up, as blas.h describes.
bool fo_form_logits(const fo_head_chunk *chunk, const fo_tensor *bias);
bool fo_form_gradients(const fo_head_chunk *chunk);
