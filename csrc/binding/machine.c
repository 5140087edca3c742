#include "binding/machine.h"

#include "system/cublas_lt.h"
#include "system/device.h"
#include "system/driver.h"

static PyObject *cuda_versions(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
#ifdef FO_WITH_CUDA
  return Py_BuildValue("(ii)", fo_cuda_runtime_version(), fo_driver_version());
#else
  return Py_NewRef(Py_None);
#endif
}

static PyObject *cuda_devices(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
#ifdef FO_WITH_CUDA
  fo_error error;
  int count = 0;
  if (!fo_cuda_count(&count, &error)) return PyErr_Format(PyExc_RuntimeError, "%s", error.message);
  PyObject *devices = PyList_New(count);
  for (int device = 0; devices && device < count; device++) {
    fo_device_info info;
    PyObject *row =
        fo_cuda_device_info(device, &info, &error)
            ? Py_BuildValue("(siiL)", info.name, info.capability, info.multiprocessors, (long long)info.memory)
            : PyErr_Format(PyExc_RuntimeError, "%s", error.message);
    if (!row || PyList_SetItem(devices, device, row) < 0) Py_CLEAR(devices);
  }
  return devices;
#else
  return PyList_New(0);
#endif
}

static PyObject *cuda_refusal(PyObject *module, PyObject *number) {
  (void)module;
  int device = 0;
  if (!PyArg_Parse(number, "i", &device)) return NULL;
  fo_error error = {.message = FO_NO_CUDA_BUILD};
#ifdef FO_WITH_CUDA
  fo_device_info info;
  if (fo_cuda_device_info(device, &info, &error) && fo_cuda_can_run(&info, &error)) return Py_NewRef(Py_None);
#endif
  return PyUnicode_FromString(error.message);
}

static PyObject *cublas_lt_search(PyObject *module, PyObject *bytes) {
  (void)module;
  const char *folders = PyBytes_AsString(bytes);
  if (!folders) return NULL;
  return fo_cublas_lt_search(folders) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *cublas_lt(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  const fo_cublas_lt *library = fo_cublas_lt_open();
  if (!library) return Py_NewRef(Py_None);
  return Py_BuildValue("(nN)", (Py_ssize_t)library->version(), PyUnicode_DecodeFSDefault(library->path));
}

PyMethodDef fo_machine_methods[] = {
    {"cuda_versions", cuda_versions, METH_NOARGS, "(runtime, driver), or None in a build without CUDA."},
    {"cuda_devices", cuda_devices, METH_NOARGS, "(name, capability, multiprocessors, bytes) for each GPU."},
    {"cuda_refusal", cuda_refusal, METH_O, "Why the GPU of this number cannot run the kernels, or None."},
    {"cublas_lt_search", cublas_lt_search, METH_O, "Sets the folders where cuBLASLt is looked for."},
    {"cublas_lt", cublas_lt, METH_NOARGS, "Opens cuBLASLt, and returns its (version, path) or None."},
    {NULL, NULL, 0, NULL},
};
