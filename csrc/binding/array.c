#include "binding/array.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

// What is particular to each array library; see fusedops/arrays/dlpack.py.
static PyObject *describe_type, *export_array;
static PyObject *described;  // type -> describe_type(type)
enum { EXCHANGE_CAPSULE, LAZINESS_TESTS, RESOLVE };
enum { MOST_DESCRIBED = 256 };  // bounded, or types created at run time would never be freed

bool fo_array_init(void) {
  return _import_array() >= 0 && (described = PyDict_New()) != NULL;
}

PyObject *fo_use_producers(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *describe = NULL, *export = NULL;
  if (!PyArg_ParseTuple(arguments, "OO", &describe, &export)) return NULL;
  // Earlier ones are kept alive, since another thread may be calling them.
  describe_type = Py_NewRef(describe), export_array = Py_NewRef(export);
  return Py_NewRef(Py_None);
}

// Refuses with `format`, whose three %s are `name`, `detail` and str(text). Takes over `text`, which may be NULL.
#define REFUSE_WITH_TEXT(refuse, error, format, name, detail, text)           \
  do {                                                                        \
    PyObject *string = (text) ? PyObject_Str(text) : NULL;                    \
    const char *utf8 = string ? PyUnicode_AsUTF8AndSize(string, NULL) : NULL; \
    if (utf8) refuse(error, format, name, detail, utf8);                      \
    Py_XDECREF(string);                                                       \
    Py_XDECREF(text);                                                         \
  } while (0)

bool fo_refuse_object(const char *name, PyObject *object, const char *expected, fo_error *error) {
  PyObject *type_name = PyObject_GetAttrString((PyObject *)Py_TYPE(object), "__name__");
  REFUSE_WITH_TEXT(fo_refuse_type, error, "%s must be %s, not %s", name, expected, type_name);
  return false;
}

bool fo_is_refusal(void) {
  return PyErr_ExceptionMatches(PyExc_Exception) && !PyErr_ExceptionMatches(PyExc_MemoryError);
}

// Puts the argument's name on the exception that its producer raised.
static bool refuse_unreadable(const char *name, fo_error *error) {
  if (!PyErr_Occurred()) return fo_refuse(error, "%s cannot be read through DLPack", name);
  if (!fo_is_refusal()) return false;
  bool wrong_type = PyErr_ExceptionMatches(PyExc_TypeError);
  PyObject *type = NULL, *value = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  REFUSE_WITH_TEXT(fo_refuse, error, "%s %s: %s", name, "cannot be read through DLPack", value);
  if (!PyErr_Occurred()) error->message[strcspn(error->message, "\n")] = '\0';  // torch goes on with a C++ stack trace
  error->exception = wrong_type ? FO_TYPE_ERROR : FO_VALUE_ERROR;
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return false;
}

// NumPy has no bfloat16 of its own: it comes from ml_dtypes, with a type number that varies.
static bool is_bfloat16(PyArrayObject *array) {
  PyObject *name = PyObject_GetAttrString((PyObject *)PyArray_DESCR(array)->typeobj, "__name__");
  bool matches = name && PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, "bfloat16") == 0;
  Py_XDECREF(name);
  PyErr_Clear();
  return matches && PyArray_ITEMSIZE(array) == 2;
}

static bool read_numpy(const char *name, PyArrayObject *object, fo_array *array, fo_error *error) {
  int64_t item_size = PyArray_ITEMSIZE(object);
  DLDataType dtype = {.bits = (uint8_t)(8 * item_size), .lanes = 1};
  int number = PyArray_TYPE(object);
  if (PyTypeNum_ISFLOAT(number)) {
    dtype.code = DL_FLOAT;
  } else if (PyTypeNum_ISSIGNED(number)) {
    dtype.code = DL_INT;
  } else if (number == NPY_UINT8) {
    dtype.code = DL_UINT;
  } else if (number == NPY_BOOL) {
    dtype.code = DL_BOOL;
  } else if (is_bfloat16(object)) {
    dtype.code = DL_BFLOAT;
  } else {
    PyObject *descriptor = Py_NewRef((PyObject *)PyArray_DESCR(object));
    REFUSE_WITH_TEXT(fo_refuse_type, error, "%s %s %s", name, "has the unsupported dtype", descriptor);
    return false;
  }
  if (PyArray_ISBYTESWAPPED(object)) return fo_refuse_type(error, "%s has a dtype of foreign byte order", name);
  int rank = PyArray_NDIM(object);
  for (int dim = 0; dim < rank && dim < FO_MAX_RANK; dim++) {
    array->shape[dim] = PyArray_DIM(object, dim);
    array->strides[dim] = PyArray_STRIDE(object, dim) / item_size;
    if (array->shape[dim] > 1 && PyArray_STRIDE(object, dim) % item_size != 0) {
      return fo_refuse(error, "%s has strides that are not aligned to the size of its elements", name);
    }
  }
  array->view.tensor = (DLTensor){PyArray_DATA(object), {DL_CPU, 0}, rank, dtype, array->shape, array->strides, 0};
  array->view.read_only = !PyArray_ISWRITEABLE(object);
  return true;
}

// The capsule is never marked as consumed, so dropping it after the call runs the producer's deleter.
static bool read_exported(const char *name, PyObject *object, fo_call *call, fo_view *view, fo_error *error) {
  PyObject *stream = call->has_stream ? PyLong_FromVoidPtr(call->stream) : Py_NewRef(Py_None);
  PyObject *exported = stream ? PyObject_CallFunctionObjArgs(export_array, object, stream, NULL) : NULL;
  Py_XDECREF(stream);
  if (!exported) return refuse_unreadable(name, error);
  if (!fo_hold(call, exported)) return false;
  PyObject *capsule = PyTuple_GetItem(exported, 0);
  call->stream = PyLong_AsVoidPtr(PyTuple_GetItem(exported, 1));
  call->has_stream = true;
  if (PyErr_Occurred()) return refuse_unreadable(name, error);
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    view->tensor = ((DLManagedTensor *)PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
    return true;
  }
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    return fo_refuse_type(error, "%s gave no DLPack capsule from __dlpack__", name);
  }
  const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
  if (managed->version.major != DL_MAJOR_VERSION) {
    return fo_refuse(error, "%s uses DLPack version %u but only version 1 is known", name, managed->version.major);
  }
  view->tensor = managed->dl_tensor;
  view->read_only = (managed->flags & (DL_READ_ONLY | DL_IS_COPIED)) != 0;  // writes to a copy would be lost
  return true;
}

// Returns a new reference: another thread may replace or drop the kept one.
static PyObject *description_of(PyObject *object) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  PyObject *description = PyDict_GetItemWithError(described, type);
  if (description || PyErr_Occurred()) return Py_XNewRef(description);
  if (PyDict_Size(described) >= MOST_DESCRIBED) PyDict_Clear(described);
  description = PyObject_CallFunctionObjArgs(describe_type, type, NULL);
  if (description && PyDict_SetItem(described, type, description) < 0) Py_CLEAR(description);
  return description;
}

static const DLPackExchangeAPI *usable_exchange(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
  const DLPackExchangeAPIHeader *header = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  while (header && header->version.major != DL_MAJOR_VERSION) {
    header = header->prev_api && header->prev_api->version.major < header->version.major ? header->prev_api : NULL;
  }
  const DLPackExchangeAPI *exchange = (const DLPackExchangeAPI *)header;
  return exchange && exchange->dltensor_from_py_object_no_sync && exchange->current_work_stream ? exchange : NULL;
}

static bool read_described(const char *name, PyObject *object, PyObject *description, bool written, fo_call *call,
                           fo_array *array, fo_error *error) {
  if (description == Py_None) return fo_refuse_object(name, object, "an array", error);
  if (PyArray_Check(object)) return read_numpy(name, (PyArrayObject *)object, array, error);
  array->exchange = usable_exchange(PyTuple_GetItem(description, EXCHANGE_CAPSULE));
  if (!array->exchange) return read_exported(name, object, call, &array->view, error);

  PyObject *tests = PyTuple_GetItem(description, LAZINESS_TESTS);
  for (Py_ssize_t test = PyTuple_Size(tests); test-- > 0 && !array->view.read_only;) {
    PyObject *lazy = PyObject_CallFunctionObjArgs(PyTuple_GetItem(tests, test), object, NULL);
    if (!lazy) return refuse_unreadable(name, error);
    array->view.read_only = lazy == Py_True;
    Py_DECREF(lazy);
  }
  if (array->view.read_only && !written) {
    object = PyObject_CallFunctionObjArgs(PyTuple_GetItem(description, RESOLVE), object, NULL);
    if (!fo_hold(call, object)) return false;
  }
  return array->exchange->dltensor_from_py_object_no_sync(object, &array->view.tensor) == 0 ||
         refuse_unreadable(name, error);
}

bool fo_read_array(const char *name, PyObject *object, bool written, fo_call *call, fo_array *array, fo_error *error) {
  array->exchange = NULL;
  array->view.read_only = false;
  PyObject *description = description_of(object);
  if (!description) return refuse_unreadable(name, error);
  bool readable = read_described(name, object, description, written, call, array, error);
  Py_DECREF(description);
  return readable;
}

bool fo_split_rows(const char *name, int64_t batch, bool transposed, fo_array *array, fo_error *error) {
  DLTensor *tensor = &array->view.tensor;
  int rank = tensor->ndim;
  if (rank < 1 + transposed || rank > 2 || !tensor->shape) {
    return fo_refuse(error, "%s has an array of %d dimensions, which cannot be split into groups", name, rank);
  }
  int64_t rows = tensor->shape[0] / batch, columns = rank == 2 ? tensor->shape[1] : 1, group_stride = 0;
  int64_t row_stride = tensor->strides ? tensor->strides[0] : columns;
  int64_t column_stride = tensor->strides && rank == 2 ? tensor->strides[1] : 1;
  if (tensor->shape[0] % batch != 0 || __builtin_mul_overflow(rows, row_stride, &group_stride)) {
    return fo_refuse(error, "%s has an array of %lld rows, which cannot be split into %lld groups", name,
                     (long long)tensor->shape[0], (long long)batch);
  }
  array->shape[0] = batch, array->strides[0] = group_stride;
  array->shape[1 + transposed] = rows, array->strides[1 + transposed] = row_stride;
  array->shape[2 - transposed] = columns, array->strides[2 - transposed] = column_stride;
  tensor->ndim = rank + 1, tensor->shape = array->shape, tensor->strides = array->strides;
  return true;
}

bool fo_cut_window(const char *name, PyObject *const *slices, bool transposed, fo_array *array, fo_error *error) {
  DLTensor *tensor = &array->view.tensor;
  int rank = tensor->ndim;
  if (rank < 2 || rank > FO_MAX_DIMS || !tensor->shape) {
    return fo_refuse(error, "%s is a window on an array of %d dimensions", name, rank);
  }
  int64_t shape[FO_MAX_DIMS], strides[FO_MAX_DIMS], elements = 1;
  bool possible = true;
  for (int dim = rank - 1; dim >= 0; dim--) {
    shape[dim] = tensor->shape[dim], strides[dim] = tensor->strides ? tensor->strides[dim] : elements;
    possible &= shape[dim] >= 0 && !__builtin_mul_overflow(elements, shape[dim], &elements);
  }
  if (!possible) return fo_refuse(error, "%s reports an impossible shape", name);
  uint64_t skipped = 0;  // Unsigned, as strides are yet to be checked.
  for (int dim = 0; dim < rank; dim++) {
    int side = dim - (rank - 2), to = side >= 0 && transposed ? rank - 1 - side : dim;
    Py_ssize_t start = 0, stop = shape[dim], step = 1;
    if (side >= 0 && PySlice_Unpack(slices[side], &start, &stop, &step) < 0) return false;
    if (step != 1) return fo_refuse(error, "%s is a window whose slices must have no step", name);
    array->shape[to] = PySlice_AdjustIndices(shape[dim], &start, &stop, step), array->strides[to] = strides[dim];
    skipped += (uint64_t)start * (uint64_t)strides[dim];
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (tensor->data) tensor->data = (void *)((uintptr_t)tensor->data + skipped * (tensor->dtype.bits / 8u));
  tensor->shape = array->shape, tensor->strides = array->strides;
  return true;
}
