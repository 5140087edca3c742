#include "ops/add_rms_norm.h"

#include "cpu/norm_rows.h"

FO_CPU_NORM(add_rms_norm, rms, ADD_RMS_NORM_FORWARD, ADD_RMS_NORM_BACKWARD)
