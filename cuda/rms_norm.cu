#include "norm/launch.cuh"
#include "ops/rms_norm.h"

FO_CUDA_NORM(rms_norm, rms)
