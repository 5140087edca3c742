// fusedops._C: one Python function for each registered kernel, all through the same call path.
#include "binding/unpack.h"

#include "binding/array.h"
#include "binding/machine.h"
#include "system/blas.h"
#include "system/device.h"

static fo_kernel *kernels;
static fo_constant *constants;
static bool portable;

void fo_register(fo_kernel *kernel) {
  kernel->next = kernels;
  kernels = kernel;
}

void fo_export(fo_constant *constant) {
  constant->next = constants;
  constants = constant;
}

FO_EXPORT(MAX_GROUPS)
FO_EXPORT(MAX_LISTED_GROUPS)

// Takes only calls that write something: an empty array's other dimensions may be too long to loop over.
static bool run(const fo_kernel *kernel, const char *calls, int64_t count, const fo_call *call) {
  if (count == 0) return true;
  fo_error error = {.message = FO_NO_CUDA_BUILD};
  bool done = false;
  if (call->agreed.device.device_type == DL_CUDA) {
#ifdef FO_WITH_CUDA
    fo_gpu gpu = {.stream = call->stream, .portable = portable};
    PyThreadState *thread = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    done = fo_cuda_run(kernel, calls, count, call->agreed.device.device_id, &gpu, &error);
    PyEval_RestoreThread(thread);
#endif
  } else {
    for (int64_t i = 0; i < count && !PyErr_Occurred(); i++) {
      PyThreadState *thread = PyEval_SaveThread();
      kernel->cpu(calls + (size_t)i * kernel->args_bytes);
      PyEval_RestoreThread(thread);
    }
    return !PyErr_Occurred();  // see blas.h
  }
  if (!done) PyErr_Format(PyExc_RuntimeError, "%s: %s", kernel->op, error.message);
  return done;
}

static bool check_count(const fo_kernel *kernel, Py_ssize_t count) {
  if (count == kernel->argument_count) return true;
  PyErr_Format(PyExc_TypeError, "%s takes %d arguments but got %zd", kernel->name, kernel->argument_count, count);
  return false;
}

static PyObject *call_kernel(PyObject *capsule, PyObject *const *objects, Py_ssize_t count) {
  const fo_signature *signature = PyCapsule_GetPointer(capsule, NULL);
  const fo_kernel *kernel = signature->kernel;
  if (!check_count(kernel, count)) return NULL;
  _Alignas(max_align_t) char args[FO_MAX_ARGS_BYTES];
  int64_t room[FO_MAX_LISTS * FO_MAX_LISTED_GROUPS];
  fo_call call = {.room = room};
  bool done = fo_unpack(signature, objects, &call, args) && run(kernel, args, call.agreed.writes, &call);
  fo_release(&call);
  return done ? Py_NewRef(Py_None) : NULL;
}

// Of the earlier calls, a later one must agree only with the device.
static bool unpack_next(const fo_signature *signature, PyObject *arguments, fo_call *call, void *args) {
  if (!PyTuple_Check(arguments)) {
    PyErr_Format(PyExc_TypeError, "%s: each call must be a tuple of arguments", signature->kernel->name);
    return false;
  }
  if (!check_count(signature->kernel, PyTuple_Size(arguments))) return false;
  PyObject *objects[FO_MAX_ARGUMENTS];
  for (int i = 0; i < signature->kernel->argument_count; i++) objects[i] = PyTuple_GetItem(arguments, i);
  call->agreed = (fo_agreed){.device_by = call->agreed.device_by, .device = call->agreed.device};
  return fo_unpack(signature, objects, call, args);
}

static PyObject *launch_each(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *function = NULL, *given = NULL;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyCFunction_Type, &function, &given)) return NULL;
  bool is_kernel = PyCFunction_GetFunction(function) == (PyCFunction)(void (*)(void))call_kernel;
  const fo_signature *signature = is_kernel ? PyCapsule_GetPointer(PyCFunction_GetSelf(function), NULL) : NULL;
  if (!signature || signature->lists > 0 || !signature->kernel->cpu) {
    return PyErr_Format(PyExc_TypeError, "launch_each needs a kernel that takes no lists, not %R", function);
  }
  fo_call call = {0};
  PyObject *calls = PySequence_Tuple(given);
  if (!fo_hold(&call, calls)) return fo_release(&call), NULL;
  size_t bytes = signature->kernel->args_bytes, kept = 0;
  char *unpacked = PyMem_Calloc((size_t)PyTuple_Size(calls), bytes);
  bool done = unpacked || PyErr_NoMemory();
  for (Py_ssize_t i = 0; done && i < PyTuple_Size(calls); i++) {
    done = unpack_next(signature, PyTuple_GetItem(calls, i), &call, unpacked + kept * bytes);
    kept += call.agreed.writes;
  }
  done = done && run(signature->kernel, unpacked, (int64_t)kept, &call);
  PyMem_Free(unpacked);
  fo_release(&call);
  return done ? Py_NewRef(Py_None) : NULL;
}

// ((name, role, dtype, dims), ...)
static PyObject *table_of(const fo_kernel *kernel) {
  static const char *const roles[] = {
      [FO_IN] = "in",
      [FO_OPTIONAL_IN] = "optional_in",
      [FO_OUT] = "out",
      [FO_OPTIONAL_OUT] = "optional_out",
      [FO_IN_OUT] = "in_out",
      [FO_OPTIONAL_IN_OUT] = "optional_in_out",
      [FO_LIST_IN] = "list_in",
      [FO_OPTIONAL_LIST_IN] = "optional_list_in",
      [FO_LIST_OUT] = "list_out",
      [FO_REAL] = "real",
      [FO_INTEGER] = "integer",
      [FO_INTEGERS] = "integers",
      [FO_FLAG] = "flag",
      [FO_CHOICE] = "choice",
  };
  PyObject *table = PyTuple_New(kernel->argument_count);
  for (int i = 0; table && i < kernel->argument_count; i++) {
    const fo_argument *argument = &kernel->arguments[i];
    PyObject *row = Py_BuildValue("(ssss)", argument->name, roles[argument->role], argument->dtype, argument->dims);
    if (!row || PyTuple_SetItem(table, i, row) < 0) Py_CLEAR(table);
  }
  return table;
}

// Lives as long as the process, as the module does.
typedef struct {
  fo_signature signature;
  PyMethodDef method;
} binding;

static bool add_kernel(PyObject *module, PyObject *tables, const fo_kernel *kernel) {
  binding *bound = PyMem_Malloc(sizeof *bound);
  if (!bound) return PyErr_NoMemory() != NULL;
  fo_error error;
  if (!fo_parse_signature(kernel, &bound->signature, &error)) {
    PyMem_Free(bound);
    PyErr_SetString(PyExc_ImportError, error.message);
    return false;
  }
  bound->method = (PyMethodDef){kernel->name, (PyCFunction)(void (*)(void))call_kernel, METH_FASTCALL, NULL};
  PyObject *capsule = PyCapsule_New(&bound->signature, NULL, NULL);
  PyObject *function = capsule ? PyCFunction_NewEx(&bound->method, capsule, NULL) : NULL;
  PyObject *table = function ? table_of(kernel) : NULL;
  bool added = table && PyModule_AddObjectRef(module, kernel->name, function) == 0 &&
               PyDict_SetItemString(tables, kernel->name, table) == 0;
  Py_XDECREF(capsule);
  Py_XDECREF(function);
  Py_XDECREF(table);
  return added;
}

static PyObject *set_portable(PyObject *module, PyObject *flag) {
  (void)module;
  int wanted = PyObject_IsTrue(flag);
  if (wanted < 0) return NULL;
  bool before = portable;
  portable = wanted;
  return PyBool_FromLong(before);
}

static PyObject *get_portable(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  return PyBool_FromLong(portable);
}

static PyMethodDef methods[] = {
    {"launch_each", launch_each, METH_VARARGS, "Run a kernel for each tuple of arguments, in few launches if it can."},
    {"set_portable", set_portable, METH_O, "Force the portable CUDA kernels, or stop. Returns the setting before."},
    {"get_portable", get_portable, METH_NOARGS, "Whether the portable CUDA kernels are forced."},
    {"use_producers", fo_use_producers, METH_VARARGS, "Set the functions that describe and export arrays."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fusedops._C",
    .m_doc = "The raw kernels. Each takes the arguments listed in KERNELS, outputs included, by position.",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__C(void) {
  PyObject *module = fo_unpack_init() && fo_blas_init() ? PyModule_Create(&definition) : NULL;
  PyObject *tables = module ? PyDict_New() : NULL;
  PyObject *checks = tables ? PyDict_New() : NULL;  // declarations with no code to run: see cpu/checks.h
  bool ready = checks && PyModule_AddFunctions(module, fo_machine_methods) == 0 &&
               PyModule_AddObjectRef(module, "KERNELS", tables) == 0 &&
               PyModule_AddObjectRef(module, "CHECKS", checks) == 0 &&
               PyModule_AddStringConstant(module, "ARCHITECTURES", FO_ARCHITECTURES) == 0;
  for (const fo_kernel *kernel = kernels; ready && kernel; kernel = kernel->next) {
    ready = add_kernel(module, kernel->cpu ? tables : checks, kernel);
  }
  for (const fo_constant *constant = constants; ready && constant; constant = constant->next) {
    ready = PyModule_AddIntConstant(module, constant->name, constant->value) == 0;
  }
  Py_XDECREF(tables);
  Py_XDECREF(checks);
  if (!ready) Py_CLEAR(module);
  return module;
}
