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

static bool run(const fo_kernel *kernel, const void *args, const fo_call *call) {
  if (!call->agreed.writes) return true;  // an empty array's other dimensions may be too long to loop over
  fo_error error = {.message = FO_NO_CUDA_BUILD};
  bool done = false;
  if (call->agreed.device.device_type == DL_CUDA) {
#ifdef FO_WITH_CUDA
    fo_gpu gpu = {.stream = call->stream, .portable = portable};
    PyThreadState *thread = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    done = fo_cuda_run(kernel, args, call->agreed.device.device_id, &gpu, &error);
    PyEval_RestoreThread(thread);
#endif
  } else {
    PyThreadState *thread = PyEval_SaveThread();
    kernel->cpu(args);
    PyEval_RestoreThread(thread);
    return !PyErr_Occurred();  // see blas.h
  }
  if (!done) PyErr_Format(PyExc_RuntimeError, "%s: %s", kernel->op, error.message);
  return done;
}

static PyObject *call_kernel(PyObject *capsule, PyObject *const *objects, Py_ssize_t count) {
  const fo_signature *signature = PyCapsule_GetPointer(capsule, NULL);
  const fo_kernel *kernel = signature->kernel;
  if (count != kernel->argument_count) {
    return PyErr_Format(PyExc_TypeError, "%s takes %d arguments but got %zd", kernel->name, kernel->argument_count,
                        count);
  }
  _Alignas(max_align_t) char args[FO_MAX_ARGS_BYTES];
  int64_t room[FO_MAX_LISTS * FO_MAX_LISTED_GROUPS];
  fo_call call = {.room = room};
  bool done = fo_unpack(signature, objects, &call, args) && run(kernel, args, &call);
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
