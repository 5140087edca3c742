"""The modules of `fusedops.nn`, without FP8."""
