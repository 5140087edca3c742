// The functions of fusedops._C that tell of the GPUs and NVIDIA's libraries.
#pragma once

#include <Python.h>

extern PyMethodDef fo_machine_methods[];
