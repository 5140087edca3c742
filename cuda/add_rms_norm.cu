#include "norm/launch.cuh"
#include "ops/add_rms_norm.h"

FO_CUDA_NORM(add_rms_norm, rms)
