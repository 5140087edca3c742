#include "binding/unpack.h"

#include "binding/array.h"

bool fo_unpack_init(void) {
  return fo_array_init();
}

bool fo_hold(fo_call *call, PyObject *object) {
  if (object && !call->held) call->held = PyList_New(0);
  bool held = object && call->held && PyList_Append(call->held, object) == 0;
  Py_XDECREF(object);
  return held;
}

static bool read_array(const fo_argument *argument, PyObject *object, fo_call *call, fo_array *array, fo_error *error) {
  if (!fo_read_array(argument->name, object, fo_is_written(argument->role), call, array, error)) return false;
  // A mix would lose the ordering of streams, and torch's gradients.
  if (call->agreed.device_by && array->exchange != call->exchange) {
    return fo_refuse_type(error, "%s and %s are arrays of different libraries", argument->name, call->agreed.device_by);
  }
  call->exchange = array->exchange;
  return true;
}

// Replaces the exception of a failed conversion with one that names the argument.
static bool converted(const char *name, PyObject *object, const char *expected, fo_error *error) {
  if (!PyErr_Occurred()) return true;
  if (!fo_is_refusal()) return false;
  bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  PyErr_Clear();
  return too_large ? fo_refuse(error, "%s is too large", name) : fo_refuse_object(name, object, expected, error);
}

static bool is_list(PyObject *object) {
  return PyList_Check(object) || PyTuple_Check(object);
}

// A borrowed tuple, which no other thread can change, or NULL.
static PyObject *held_items(const char *name, PyObject *list, fo_call *call, fo_error *error) {
  PyObject *items = PySequence_Tuple(list);
  if (!fo_hold(call, items)) return NULL;
  if (PyTuple_Size(items) <= FO_MAX_LISTED_GROUPS) return items;
  fo_refuse(error, "%s has %zd items but may have at most %d", name, PyTuple_Size(items), FO_MAX_LISTED_GROUPS);
  return NULL;
}

// Makes `tensor` of all the groups. Evenly spaced ones need no list, if their stride suits the fast kernels.
static void join_groups(fo_tensor *tensor, int64_t groups, fo_call *call) {
  const int64_t *starts = call->room;
  tensor->shape[0] = groups;
  if (groups < 2) return;
  bool even = starts[1] > 0 && starts[1] < INT64_C(1) << 30;
  for (int64_t group = 2; even && group < groups; group++) even = starts[group] == group * starts[1];
  tensor->strides[0] = even ? starts[1] : 0;
  if (even) return;
  tensor->listed = starts;
  call->room += groups;
}

// How to view each array of a list. A batch of 0 leaves it as it is.
typedef struct {
  int64_t batch;
  bool transposed;
} part_view;

static bool read_part_view(const char *name, PyObject *batch, PyObject *transposed, part_view *how, fo_error *error) {
  how->batch = PyLong_AsLongLong(batch);
  if (!converted(name, batch, "split by an integer", error)) return false;
  if (how->batch < 1) return fo_refuse(error, "%s must have a positive batch", name);
  how->transposed = PyObject_IsTrue(transposed) > 0;
  return converted(name, transposed, "transposed by a bool", error);
}

static bool read_part(const fo_argument *argument, PyObject *object, part_view how, fo_call *call, fo_array *array,
                      fo_error *error) {
  if (!read_array(argument, object, call, array, error)) return false;
  return how.batch == 0 || fo_split_rows(argument->name, how.batch, how.transposed, array, error);
}

static bool unpack_list(const fo_signature *signature, int index, PyObject *list, fo_call *call, fo_tensor *tensor,
                        fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  part_view how = {0};
  if (PyTuple_Check(list) && PyTuple_Size(list) == 3 && is_list(PyTuple_GetItem(list, 0))) {
    if (!read_part_view(argument->name, PyTuple_GetItem(list, 1), PyTuple_GetItem(list, 2), &how, error)) return false;
    list = PyTuple_GetItem(list, 0);
  }
  PyObject *parts = held_items(argument->name, list, call, error);
  if (!parts) return false;
  Py_ssize_t count = PyTuple_Size(parts);
  if (count == 0) return fo_is_optional(argument->role) || fo_refuse(error, "%s is an empty list", argument->name);
  fo_array array;
  if (!read_part(argument, PyTuple_GetItem(parts, 0), how, call, &array, error) ||
      !fo_validate(signature, index, &array.view, count, &call->agreed, tensor, error)) {
    return false;
  }
  if (count == 1) return true;
  int64_t batch = tensor->shape[0];
  if (batch > FO_MAX_LISTED_GROUPS / count) {
    return fo_refuse(error, "%s lists %zd arrays of %lld groups but may list at most %d groups", argument->name, count,
                     (long long)batch, FO_MAX_LISTED_GROUPS);
  }
  for (Py_ssize_t part = 0; part < count; part++) {
    int64_t start = 0;
    if (part > 0 && !(read_part(argument, PyTuple_GetItem(parts, part), how, call, &array, error) &&
                      fo_validate_part(signature, index, &array.view, part, tensor, &call->agreed, &start, error))) {
      return false;
    }
    for (int64_t i = 0; i < batch; i++) call->room[part * batch + i] = start + i * tensor->strides[0];
  }
  join_groups(tensor, count * batch, call);
  return true;
}

static bool is_window(PyObject *object) {
  return PyTuple_CheckExact(object) && PyTuple_Size(object) == 4 && PySlice_Check(PyTuple_GetItem(object, 1)) &&
         PySlice_Check(PyTuple_GetItem(object, 2)) && PyBool_Check(PyTuple_GetItem(object, 3));
}

static bool read_window(const fo_argument *argument, PyObject *window, fo_call *call, fo_array *array,
                        fo_error *error) {
  PyObject *slices[] = {PyTuple_GetItem(window, 1), PyTuple_GetItem(window, 2)};
  return read_array(argument, PyTuple_GetItem(window, 0), call, array, error) &&
         fo_cut_window(argument->name, slices, PyTuple_GetItem(window, 3) == Py_True, array, error);
}

static bool unpack_array(const fo_signature *signature, int index, PyObject *object, fo_call *call, fo_tensor *tensor,
                         fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  if (object == Py_None && fo_is_optional(argument->role)) return true;
  bool windowed = is_window(object);
  if (fo_is_list(argument->role) && is_list(object) && !windowed) {
    return unpack_list(signature, index, object, call, tensor, error);
  }
  fo_array array;
  return (windowed ? read_window : read_array)(argument, object, call, &array, error) &&
         fo_validate(signature, index, &array.view, 1, &call->agreed, tensor, error);
}

static bool unpack_choice(const fo_argument *argument, PyObject *object, int *choice, fo_error *error) {
  if (!PyUnicode_Check(object)) return fo_refuse_object(argument->name, object, "a string", error);
  Py_ssize_t length = 0;
  const char *given = PyUnicode_AsUTF8AndSize(object, &length);
  if (!given) return converted(argument->name, object, "text that UTF-8 can encode", error);
  const char *rest = argument->dims;
  for (fo_word word = fo_next_word(&rest); word.length > 0; word = fo_next_word(&rest), ++*choice) {
    if (word.length == length && memcmp(word.text, given, (size_t)length) == 0) return true;
  }
  return fo_refuse(error, "%s is '%.60s' but must be one of: %s", argument->name, given, argument->dims);
}

static bool unpack_integers(const char *name, PyObject *list, fo_call *call, fo_integers *integers, fo_error *error) {
  if (!is_list(list)) return fo_refuse_object(name, list, "a list of integers", error);
  PyObject *items = held_items(name, list, call, error);
  if (!items) return false;
  *integers = (fo_integers){call->room, PyTuple_Size(items)};
  for (int64_t i = 0; i < integers->count; i++) {
    PyObject *item = PyTuple_GetItem(items, i);
    *call->room++ = PyLong_AsLongLong(item);
    if (!converted(name, item, "made of integers", error)) return false;
  }
  return true;
}

static bool unpack_one(const fo_signature *signature, int index, PyObject *object, fo_call *call, void *args,
                       fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  void *field = (char *)args + argument->offset;
  switch (argument->role) {
    case FO_REAL:
      *(float *)field = (float)PyFloat_AsDouble(object);
      return converted(argument->name, object, "a number", error);
    case FO_INTEGER:
      *(int64_t *)field = PyLong_AsLongLong(object);
      return converted(argument->name, object, "an integer", error);
    case FO_INTEGERS: return unpack_integers(argument->name, object, call, field, error);
    case FO_FLAG:
      *(bool *)field = PyObject_IsTrue(object) > 0;
      return converted(argument->name, object, "a bool", error);
    case FO_CHOICE: *(int *)field = 0; return unpack_choice(argument, object, field, error);
    default: *(fo_tensor *)field = (fo_tensor){0}; return unpack_array(signature, index, object, call, field, error);
  }
}

// Arrays that came by `__dlpack__` have settled the stream already.
static bool find_stream(fo_call *call, fo_error *error) {
  DLDevice device = call->agreed.device;
  return device.device_type != DL_CUDA || !call->exchange ||
         call->exchange->current_work_stream(device.device_type, device.device_id, &call->stream) == 0 ||
         fo_refuse(error, "the library of %s gave no stream for cuda:%d", call->agreed.device_by, device.device_id);
}

// On a GPU the values are left to the kernel, since reading them here would wait for it.
static bool check_host_values(const fo_kernel *kernel, const fo_call *call, const void *args, fo_error *error) {
  return !kernel->check_values || call->agreed.device.device_type == DL_CUDA || kernel->check_values(args, error);
}

bool fo_unpack(const fo_signature *signature, PyObject *const *objects, fo_call *call, void *args) {
  const fo_kernel *kernel = signature->kernel;
  fo_error error;
  bool valid = true;
  for (int i = 0; valid && i < kernel->argument_count; i++) {
    valid = unpack_one(signature, i, objects[i], call, args, &error);
  }
  valid = valid && kernel->check(args, &error) && check_host_values(kernel, call, args, &error);
  if (valid && find_stream(call, &error)) return true;
  if (!PyErr_Occurred()) {
    PyObject *const exceptions[] = {
        [FO_VALUE_ERROR] = PyExc_ValueError, [FO_TYPE_ERROR] = PyExc_TypeError, [FO_INDEX_ERROR] = PyExc_IndexError};
    // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript): a failure sets `error` or a Python exception
    PyErr_Format(exceptions[error.exception], "%s: %s", kernel->op, error.message);
  }
  return false;
}

void fo_release(fo_call *call) {
  if (!call->held) return;
  // A producer's deleter may run Python code, which must not see a pending exception.
  PyObject *type = NULL, *value = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &value, &traceback);
  Py_CLEAR(call->held);
  PyErr_Restore(type, value, traceback);
}
