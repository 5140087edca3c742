// Turns Python objects into a kernel's struct of checked arguments.
#pragma once

#include <Python.h>

#include "binding/validate.h"

// One call's state. Starts zeroed but for `room`, and ends with fo_release.
typedef struct {
  fo_agreed agreed;
  const DLPackExchangeAPI *exchange;  // shared by all its arrays, or by none
  void *stream;
  bool has_stream;
  PyObject *held;  // an owned list, or NULL: what keeps the memory of listed, exported or resolved arrays alive
  int64_t *room;   // for the starts or integers of every list still to come
} fo_call;

// These return false with a Python exception set.
bool fo_unpack_init(void);
bool fo_unpack(const fo_signature *signature, PyObject *const *objects, fo_call *call, void *args);
bool fo_hold(fo_call *call, PyObject *object);  // takes over `object`, which may be NULL

void fo_release(fo_call *call);
