// One call from Python (arguments, device, GIL, errors), and the module that lists the exports.
#pragma once

#include <utility>
#ifdef OPBUILD_CUDA
#include <dlfcn.h>
#endif

#include "arguments.h"

namespace opbuild::detail {

OPBUILD_LOCAL inline thread_local Call* current_call = nullptr;
// Set by parallel.h, so that only the ops that use threads pay for asking torch.
OPBUILD_LOCAL inline bool wants_threads = false;

#ifdef OPBUILD_CUDA
// Makes a device current. It restores the context, not the device number: cudaSetDevice(0) on
// the way out would create a context on a GPU that the process may never use.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Call& call) {
    if (call.device_type != kDLCUDA || call.device_index < 0) return;
    int current = 0;
    OPBUILD_CUDA_CHECK(cudaGetDevice(&current));
    if (current == call.device_index) return;
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    static const auto get = reinterpret_cast<int (*)(void**)>(dlsym(driver, "cuCtxGetCurrent"));
    static const auto set = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"));
    get(&context_);
    OPBUILD_CUDA_CHECK(cudaSetDevice(call.device_index));
    restore_ = set;
  }
  ~DeviceGuard() {
    if (restore_) restore_(context_);
  }

 private:
  void* context_ = nullptr;
  int (*restore_)(void*) = nullptr;
};
#endif

// The surroundings of the user's function. Host work runs without the GIL; a launch is too short
// for releasing it to pay.
class Scope {
 public:
  explicit Scope(Call& call) : call_(call), outer_(current_call) {
    if (call.device_type == kDLCPU) {
      if (wants_threads)
        call.threads = PyLong_AsLong(Ref(PyObject_CallNoArgs(torch().get_num_threads)).object);
      thread_ = PyEval_SaveThread();
    }
    current_call = &call;
  }
  ~Scope() noexcept(false) {  // At interpreter exit, taking the GIL back unwinds a daemon thread.
    current_call = outer_;
#ifdef OPBUILD_CUDA
    // An exception must not leave its CUDA error for the next call to find.
    if (!finished_ && on_gpu()) cudaGetLastError();
#endif
    if (thread_) PyEval_RestoreThread(thread_);
  }
  void finish() {
    finished_ = true;
#ifdef OPBUILD_CUDA
    if (const cudaError_t status = on_gpu() ? cudaGetLastError() : cudaSuccess)
      throw Error("KernelError", "the launch failed: %s (%s).", cudaGetErrorString(status),
                  cudaGetErrorName(status));
#endif
  }

 private:
  bool on_gpu() const {
    return call_.device_type == kDLCUDA && (call_.device_index >= 0 || call_.used_stream);
  }

  Call& call_;
  Call* outer_;
#ifdef OPBUILD_CUDA
  DeviceGuard guard_{call_};
#endif
  PyThreadState* thread_ = nullptr;
  bool finished_ = false;
};

inline PyObject* raise(const char* kind, const char* function, const char* message) {
  PyObject* errors = PyImport_ImportModule("opbuild.errors");
  PyObject* type = errors ? PyObject_GetAttrString(errors, kind) : nullptr;
  PyErr_Clear();
  PyErr_Format(type ? type : PyExc_RuntimeError, "%s(): %s", function, message);
  Py_DecRef(type);
  Py_DecRef(errors);
  return nullptr;
}

// A tuple that compiles quickly. Braces evaluate its items in order.
template <size_t, class T>
struct Slot {
  T value;
};
template <class... Slots>
struct Values : Slots... {};

template <class Result, class... Args, size_t... I>
PyObject* run(DLDeviceType device, Result (*function)(Args...),
              [[maybe_unused]] PyObject* const* arguments, std::index_sequence<I...>) {
  Call call{device};
  [[maybe_unused]] Values<Slot<I, std::decay_t<Args>>...> values{
      {(call.position = I + 1, from_python<std::decay_t<Args>>(call, arguments[I]))}...};
  if constexpr (std::is_void_v<Result>) {
    {
      Scope scope(call);
      function(static_cast<Slot<I, std::decay_t<Args>>&>(values).value...);
      scope.finish();
    }
    return none();
  } else {
    std::decay_t<Result> result{};
    {
      Scope scope(call);
      result = function(static_cast<Slot<I, std::decay_t<Args>>&>(values).value...);
      scope.finish();
    }
    return to_python(result);
  }
}

template <class Result, class... Args>
PyObject* call(const char* name, DLDeviceType device, Result (*function)(Args...),
               PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != sizeof...(Args))
      throw Error("ArgumentTypeError", "takes %zu arguments, but got %zd.", sizeof...(Args), count);
    return run(device, function, arguments, std::index_sequence_for<Args...>{});
  } catch (const PythonError&) {
    return nullptr;
  } catch (const Error& error) {
    return raise(error.kind(), name, error.what());
  } catch (const std::exception& error) {
    return raise("KernelError", name, error.what());
  } catch (...) {
    if (!std::current_exception()) throw;  // Not a C++ exception: the thread is being ended.
    return raise("KernelError", name, "threw a value that is not a std::exception.");
  }
}

struct Export;
OPBUILD_LOCAL inline Export* exports = nullptr;

struct Export {
  Export(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t))
      : methods{{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
                 METH_FASTCALL, nullptr},
                {}},
        next(exports) {
    exports = this;
  }
  PyMethodDef methods[2];
  Export* next;
};

inline int add_exports(PyObject* module) {
  for (Export* item = exports; item; item = item->next)
    if (PyModule_AddFunctions(module, item->methods) < 0) return -1;
  return 0;
}

}  // namespace opbuild::detail

namespace opbuild {

// Torch's current stream on the device of the call's tensors.
inline Stream current_stream() {
  detail::Call* call = detail::current_call;
  if (!call || call->device_type == kDLCPU)
    throw Error("KernelError", "current_stream() needs a call from Python to a device function.");
  call->used_stream = true;
  int device = call->device_index;
#ifdef OPBUILD_CUDA
  if (device < 0) OPBUILD_CUDA_CHECK(cudaGetDevice(&device));
#endif
  void* stream = nullptr;
  if (detail::torch().exchange->current_work_stream(call->device_type, device, &stream) != 0)
    throw detail::PythonError{};
  return static_cast<Stream>(stream);
}

}  // namespace opbuild

#ifndef OPBUILD_MODULE_NAME
#define OPBUILD_MODULE_NAME opbuild_op
#endif

// Weak, so that every source of an op can include this header.
extern "C" __attribute__((weak, visibility("default"))) PyObject* OPBUILD_JOIN(
    PyInit_, OPBUILD_MODULE_NAME)() {
  static PyModuleDef_Slot slots[] = {
      {Py_mod_exec, reinterpret_cast<void*>(&opbuild::detail::add_exports)}, {0, nullptr}};
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "opbuild_op", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};
  return PyModuleDef_Init(&module);
}
