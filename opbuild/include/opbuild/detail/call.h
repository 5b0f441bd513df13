// One call from Python: what it owns, and the device, thread and GIL that the function runs with.
#pragma once

#ifdef OPBUILD_CUDA
#include <dlfcn.h>
#endif

#pragma GCC visibility push(hidden)
namespace opbuild::detail {

// Thrown when a Python error is already set.
struct PythonError {};

[[noreturn]] OPBUILD_COLD_ inline void python_failed() { throw PythonError{}; }

inline PyObject* checked(PyObject* object) {
  if (!object) python_failed();
  return object;
}

// Functions, not the macros, whose meaning depends on the version of Python's headers.
inline PyObject* share(PyObject* object) { return Py_IncRef(object), object; }

// An owned reference.
struct Ref {
  explicit Ref(PyObject* object) : object(checked(object)) {}
  Ref(const Ref&) = delete;
  ~Ref() { Py_DecRef(object); }
  PyObject* object;
};

// An array whose length is known at run time, and which seldom needs the heap.
template <class T>
class Buffer {
 public:
  Buffer() {}
  explicit Buffer(size_t size) { resize(size); }
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (items != few_) free(items);
  }
  void resize(size_t size) {
    if (size > capacity_) grow(2 * size);
    count = size;
  }
  void add(T item) { resize(count + 1), items[count - 1] = item; }

  T* items = few_;
  size_t count = 0;

 private:
  OPBUILD_COLD_ void grow(size_t capacity) {
    void* larger = malloc(capacity * sizeof(T));
    if (!larger) Error::raise("KernelError", "the host is out of memory.");
    __builtin_memcpy(larger, items, count * sizeof(T));
    if (items != few_) free(items);
    items = static_cast<T*>(larger), capacity_ = capacity;
  }

  T few_[16];
  size_t capacity_ = 16;
};

struct Call {
  explicit Call(DLDeviceType device_type) : device_type(device_type) {}
  ~Call() {
    for (size_t i = 0; i < owned.count; ++i) Py_DecRef(owned.items[i]);
  }
  // Keeps a new reference until the call returns.
  OPBUILD_NOINLINE_ PyObject* own(PyObject* object) { return owned.add(checked(object)), object; }

  DLDeviceType device_type;
  int device_index = -1;
  int position = 0;  // Of the argument that is being read, from 1. It is 0 for a new tensor.
  int depth = 0;     // Of lists within that argument.
  int threads = 1;
  bool used_stream = false;
  PyObject* first_tensor = nullptr;
  PyThreadState* thread = nullptr;  // Set while the function runs without the GIL.
  Buffer<PyObject*> owned, written;
};

inline thread_local Call* current_call = nullptr;

#ifdef OPBUILD_CUDA
// Makes a device current. It restores the context, not the device number: cudaSetDevice(0) on
// the way out would create a context on a GPU that the process may never use.
class DeviceGuard {
 public:
  explicit DeviceGuard(const Call& call) {
    if (call.device_type != kDLCUDA || call.device_index < 0) return;
    int current = -1;
    if (cudaGetDevice(&current) != cudaSuccess || current != call.device_index)
      change_to(call.device_index);
  }
  ~DeviceGuard() {
    if (restore_) restore_(context_);
  }

 private:
  OPBUILD_COLD_ void change_to(int device) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    static const auto get = reinterpret_cast<int (*)(void**)>(dlsym(driver, "cuCtxGetCurrent"));
    static const auto set = reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"));
    get(&context_);
    OPBUILD_CUDA_CHECK(cudaSetDevice(device));
    restore_ = set;
  }

  void* context_ = nullptr;
  int (*restore_)(void*) = nullptr;
};
#endif

// The surroundings of the user's function. Host work runs without the GIL; a launch is too short
// for releasing it to pay.
class Scope {
 public:
  explicit Scope(Call& call) : call_(call), outer_(current_call) {
    if (call.device_type == kDLCPU) call.thread = PyEval_SaveThread();
    current_call = &call;
  }
  ~Scope() noexcept(false) {  // At interpreter exit, taking the GIL back unwinds a daemon thread.
    current_call = outer_;
#ifdef OPBUILD_CUDA
    // An exception must not leave its CUDA error for the next call to find.
    if (!finished_ && on_gpu()) cudaGetLastError();
#endif
    if (call_.thread) take_gil(call_);
  }
  void finish() {
    finished_ = true;
#ifdef OPBUILD_CUDA
    if (const cudaError_t status = on_gpu() ? cudaGetLastError() : cudaSuccess)
      Error::raise("KernelError", "the launch failed: %s (%s).", cudaGetErrorString(status),
                   cudaGetErrorName(status));
#endif
  }

  static void take_gil(Call& call) {
    PyThreadState* thread = call.thread;
    // A thread that is ended here never has the GIL again, so it must leave these alone.
    const size_t owned = call.owned.count;
    call.thread = nullptr, call.owned.count = 0;
    PyEval_RestoreThread(thread);
    call.owned.count = owned;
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
  bool finished_ = false;
};

[[noreturn]] OPBUILD_COLD_ inline void wrong_type(Call& call, PyObject* value, const char* wanted) {
  PyErr_Clear();
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  const char* name =
      PyUnicode_AsUTF8AndSize(call.own(PyObject_GetAttrString(type, "__name__")), nullptr);
  Error::raise("ArgumentTypeError", "argument %d %smust be %s, not %s.", call.position,
               call.depth ? "has an item that " : "", wanted, name);
}

}  // namespace opbuild::detail
#pragma GCC visibility pop
