// Turns Python objects into a kernel's struct of checked arguments.
#pragma once

#include <Python.h>

#include "validate.h"

// One call's state. Starts zeroed, and ends with fo_release.
typedef struct {
  fo_agreed agreed;
  const DLPackExchangeAPI *exchange;  // shared by all its arrays, or by none
  void *stream;
  bool has_stream;
  PyObject *held[FO_MAX_ARGUMENTS];  // owned: what keeps the memory of exported or resolved arrays alive
  int held_count;
} fo_call;

// These return false with a Python exception set.
bool fo_unpack_init(void);
bool fo_unpack(const fo_signature *signature, PyObject *const *objects, fo_call *call, void *args);

void fo_release(fo_call *call);
