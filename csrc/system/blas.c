// A failure is left as the thread's Python exception, which outlasts the release of the GIL.
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>
#include <stdlib.h>

#include "system/blas.h"

static PyObject *matmul, *matmul_in_fp64;
// A contextvars.Context in which NumPy does not warn of infinities and NaNs: to us they are data like any other.
// Entering an `errstate` at every call would run Python code instead.
static PyObject *quiet;

// Takes over a call's result.
static bool succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

// functools.partial(function, dtype="float64")
static PyObject *with_fp64_sums(PyObject *function) {
  PyObject *functools = PyImport_ImportModule("functools");
  PyObject *partial = functools ? PyObject_GetAttrString(functools, "partial") : NULL;
  PyObject *arguments = partial ? PyTuple_Pack(1, function) : NULL;
  PyObject *keywords = arguments ? Py_BuildValue("{ss}", "dtype", "float64") : NULL;
  PyObject *result = keywords ? PyObject_Call(partial, arguments, keywords) : NULL;
  Py_XDECREF(keywords);
  Py_XDECREF(arguments);
  Py_XDECREF(partial);
  Py_XDECREF(functools);
  return result;
}

bool fo_blas_init(void) {
  if (_import_array() < 0) return false;
  PyObject *numpy = PyImport_ImportModule("numpy");
  PyObject *contextvars = numpy ? PyImport_ImportModule("contextvars") : NULL;
  matmul = contextvars ? PyObject_GetAttrString(numpy, "matmul") : NULL;
  matmul_in_fp64 = matmul ? with_fp64_sums(matmul) : NULL;
  quiet = matmul_in_fp64 ? PyObject_CallMethod(contextvars, "Context", NULL) : NULL;
  PyObject *seterr = quiet ? PyObject_GetAttrString(numpy, "seterr") : NULL;
  bool ready = seterr && succeeded(PyObject_CallMethod(quiet, "run", "Os", seterr, "ignore"));
  Py_XDECREF(seterr);
  Py_XDECREF(contextvars);
  Py_XDECREF(numpy);
  return ready;
}

float *fo_borrow_scratch(int64_t floats) {
  float *scratch = malloc((size_t)floats * sizeof(float));
  if (!scratch) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyErr_NoMemory();
    PyGILState_Release(state);
  }
  return scratch;
}

void fo_return_scratch(float *scratch) {
  free(scratch);
}

static PyObject *array_of(fo_block block) {
  npy_intp shape[2] = {block.rows, block.columns};
  int flags = block.column_major ? NPY_ARRAY_FARRAY : NPY_ARRAY_CARRAY;
  return PyArray_New(&PyArray_Type, 2, shape, NPY_FLOAT32, NULL, block.data, 0, flags, NULL);
}

bool fo_sgemm(fo_block a, fo_block b, fo_block c, bool in_fp64) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *left = array_of(a);
  PyObject *right = left ? array_of(b) : NULL;
  PyObject *out = right ? array_of(c) : NULL;
  PyObject *context = out ? PyObject_CallMethod(quiet, "copy", NULL) : NULL;  // Two threads cannot be in one.
  PyObject *function = in_fp64 ? matmul_in_fp64 : matmul;
  bool done = context && succeeded(PyObject_CallMethod(context, "run", "OOOO", function, left, right, out));
  Py_XDECREF(context);
  Py_XDECREF(out);
  Py_XDECREF(right);
  Py_XDECREF(left);
  PyGILState_Release(state);
  return done;
}
