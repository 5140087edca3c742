#include "ops/rms_norm.h"

#include "cpu/norm_rows.h"

FO_CPU_NORM(rms_norm, rms, RMS_NORM_FORWARD, RMS_NORM_BACKWARD)

const fo_norm_math *const fo_rms_norm_math = &rms_norm_math;
