// A failure is left as the thread's Python exception, which outlasts the release of the GIL.
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>
#include <stdlib.h>

#include "system/blas.h"

static PyObject *matmul, *errstate, *ignore_all;

bool fo_blas_init(void) {
  if (_import_array() < 0) return false;
  PyObject *numpy = PyImport_ImportModule("numpy");
  matmul = numpy ? PyObject_GetAttrString(numpy, "matmul") : NULL;
  errstate = matmul ? PyObject_GetAttrString(numpy, "errstate") : NULL;
  ignore_all = errstate ? Py_BuildValue("{ss}", "all", "ignore") : NULL;
  Py_XDECREF(numpy);
  return ignore_all != NULL;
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

// Takes over a call's result.
static bool succeeded(PyObject *result) {
  Py_XDECREF(result);
  return result != NULL;
}

static bool multiply(fo_block a, fo_block b, fo_block c) {
  PyObject *left = array_of(a);
  PyObject *right = left ? array_of(b) : NULL;
  PyObject *out = right ? array_of(c) : NULL;
  bool done = out && succeeded(PyObject_CallFunctionObjArgs(matmul, left, right, out, NULL));
  Py_XDECREF(out);
  Py_XDECREF(right);
  Py_XDECREF(left);
  return done;
}

// Keeps any exception from before.
static bool leave(PyObject *context) {
  PyObject *type = NULL, *value = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &value, &traceback);
  bool left = succeeded(PyObject_CallMethod(context, "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (type) PyErr_Restore(type, value, traceback);
  return left;
}

// Infinities and NaNs are data like any other, of which NumPy would warn.
bool fo_sgemm(fo_block a, fo_block b, fo_block c) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *nothing = PyTuple_New(0);
  PyObject *quiet = nothing ? PyObject_Call(errstate, nothing, ignore_all) : NULL;
  bool done = quiet && succeeded(PyObject_CallMethod(quiet, "__enter__", NULL));
  if (done) {
    done = multiply(a, b, c);
    done &= leave(quiet);
  }
  Py_XDECREF(quiet);
  Py_XDECREF(nothing);
  PyGILState_Release(state);
  return done;
}
