// What norm_rope borrows from rope.
#pragma once

#include "ops/rope.h"

// Of q or k as it was given, before its heads are put first.
bool rope_check_against_tables(const char *name, fo_tensor x, const fo_tensor *table, int64_t unsqueeze_dim,
                               fo_error *error);

void rope_rotate_cpu(const rope_rotate_args *args);
