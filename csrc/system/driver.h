// What can be known of the NVIDIA driver without starting it, which would keep a forked process from using the GPU.
#pragma once

#include "kernel.h"

// The newest CUDA that it supports, as 1000 * major + 10 * minor; 0 where there is no driver.
FO_EXTERN int fo_driver_version(void);
