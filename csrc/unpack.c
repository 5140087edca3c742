#include "unpack.h"

#include "array.h"

bool fo_unpack_init(void) {
  return fo_array_init();
}

static bool unpack_array(const fo_signature *signature, int index, PyObject *object, fo_call *call, fo_tensor *tensor,
                         fo_error *error) {
  const fo_argument *argument = &signature->kernel->arguments[index];
  if (object == Py_None && (argument->role == FO_OPTIONAL_IN || argument->role == FO_OPTIONAL_OUT)) return true;
  fo_array array;
  bool written = argument->role == FO_OUT || argument->role == FO_OPTIONAL_OUT;
  if (!fo_read_array(argument->name, object, written, call, &array, error)) return false;
  // A mix would lose the ordering of streams, and torch's gradients.
  if (call->agreed.device_by && array.exchange != call->exchange) {
    return fo_refuse_type(error, "%s and %s are arrays of different libraries", argument->name, call->agreed.device_by);
  }
  call->exchange = array.exchange;
  return fo_validate(signature, index, &array.view, &call->agreed, tensor, error);
}

static bool unpack_choice(const fo_argument *argument, PyObject *object, int *choice, fo_error *error) {
  if (!PyUnicode_Check(object)) return fo_refuse_object(argument->name, object, "a string", error);
  Py_ssize_t length = 0;
  const char *given = PyUnicode_AsUTF8AndSize(object, &length);
  if (!given) return false;
  const char *rest = argument->dims;
  for (fo_word word = fo_next_word(&rest); word.length > 0; word = fo_next_word(&rest), ++*choice) {
    if (word.length == length && memcmp(word.text, given, (size_t)length) == 0) return true;
  }
  return fo_refuse(error, "%s is '%.60s' but must be one of: %s", argument->name, given, argument->dims);
}

// Replaces the exception of a failed conversion with one that names the argument.
static bool converted(const char *name, PyObject *object, const char *expected, fo_error *error) {
  if (!PyErr_Occurred()) return true;
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
  bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
  PyErr_Clear();
  return too_large ? fo_refuse(error, "%s is too large", name) : fo_refuse_object(name, object, expected, error);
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
    case FO_FLAG:
      *(bool *)field = PyObject_IsTrue(object) > 0;
      return converted(argument->name, object, "a bool", error);
    case FO_CHOICE: *(int *)field = 0; return unpack_choice(argument, object, field, error);
    default: *(fo_tensor *)field = (fo_tensor){0}; return unpack_array(signature, index, object, call, field, error);
  }
}

bool fo_unpack(const fo_signature *signature, PyObject *const *objects, fo_call *call, void *args) {
  const fo_kernel *kernel = signature->kernel;
  fo_error error;
  bool valid = true;
  for (int i = 0; valid && i < kernel->argument_count; i++) {
    valid = unpack_one(signature, i, objects[i], call, args, &error);
  }
  if (!valid || !kernel->check(args, &error)) {
    if (!PyErr_Occurred()) {
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Branch): a failure sets `error` or a Python exception
      PyErr_Format(error.wrong_type ? PyExc_TypeError : PyExc_ValueError, "%s: %s", kernel->op, error.message);
    }
    return false;
  }
  DLDevice device = call->agreed.device;
  if (device.device_type != DL_CUDA || !call->exchange) return true;
  return call->exchange->current_work_stream(device.device_type, device.device_id, &call->stream) == 0;
}

void fo_release(fo_call *call) {
  if (call->held_count == 0) return;
  // A producer's deleter may run Python code, which must not see a pending exception.
  PyObject *type = NULL, *value = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &value, &traceback);
  while (call->held_count > 0) Py_DECREF(call->held[--call->held_count]);
  PyErr_Restore(type, value, traceback);
}
