// The counter from which a persistent kernel's blocks claim their work.
#pragma once

#include "kernel.h"

// It is zero, and the kernel must leave it so. No concurrent kernel uses it: kernels on one stream run in order, so
// each stream gets one. Two kinds of launch get NULL, and must use a static schedule: a captured one, which may be
// replayed on any stream, and one outside the primary context, where the counters' address and the NULL stream may
// differ.
uint32_t *work_counter_for(const fo_gpu *gpu);
