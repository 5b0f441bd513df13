// All that the binding asks of torch: to read a tensor, to allocate one, and to note a write.
//
// Torch's public Python API can do each. Quicker ways come from opbuild/_binding.py, which finds
// them in the running torch, so that no symbol or layout of one release is compiled in.
#pragma once

#include "call.h"

#pragma GCC visibility push(hidden)
namespace opbuild::detail {

struct Torch {
  const DLPackExchangeAPI* exchange;
  PyObject *module, *tensor, *parameter, *plain_dispatch, *get_num_threads, *increment_version;
  PyObject* dtypes[kDTypes];
  // From _binding.shortcuts, or zeros.
  PyObject *empty_cpu, *empty_cuda;
  Py_ssize_t handle_offset, keys_offset;
  unsigned long long lazy_keys, storage_size, storage_offset;
  // The C function behind increment_version, if it is one.
  PyCFunction bump;
  PyObject* bump_self;
};

inline const Torch* torch_state = nullptr;

// Threads may meet here, and each then finds the same. A lock could deadlock with the import's.
OPBUILD_COLD_ inline const Torch* find_torch() {
  const auto get = [](PyObject* from, const char* name) {
    return checked(PyObject_GetAttrString(from, name));
  };
  Torch found{};
  found.module = checked(PyImport_ImportModule("torch"));
  found.tensor = get(found.module, "Tensor");
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(get(found.tensor, "__dlpack_c_exchange_api__"), "dlpack_exchange_api"));
  if (!header) python_failed();
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header)
    Error::raise("BuildError", "this torch lacks DLPack %d. Rebuild the op.", DLPACK_MAJOR_VERSION);
  found.exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  found.parameter = get(get(found.module, "nn"), "Parameter");
  found.plain_dispatch = get(found.tensor, "__torch_dispatch__");
  found.get_num_threads = get(found.module, "get_num_threads");
  found.increment_version = get(get(get(found.module, "autograd"), "graph"), "increment_version");
  for (int i = 0; i < kDTypes; ++i)
    if (i != static_cast<int>(DType::Other))
      found.dtypes[i] = get(found.module, dtype_name(static_cast<DType>(i)));
  if (PyObject* helper = PyImport_ImportModule("opbuild._binding")) {
    if (!PyArg_ParseTuple(checked(PyObject_CallMethod(helper, "shortcuts", nullptr)), "OOOnnKKK",
                          &found.increment_version, &found.empty_cpu, &found.empty_cuda,
                          &found.handle_offset, &found.keys_offset, &found.lazy_keys,
                          &found.storage_size, &found.storage_offset))
      python_failed();
  } else if (!PyErr_ExceptionMatches(PyExc_ImportError)) {
    python_failed();
  }
  PyErr_Clear();  // A module in a wheel may run where opbuild is not installed.
  PyObject* bump = found.increment_version;
  if (Py_TYPE(bump) == &PyCFunction_Type && PyCFunction_GetFlags(bump) == METH_O)
    found.bump = PyCFunction_GetFunction(bump), found.bump_self = PyCFunction_GetSelf(bump);
  const Torch* kept = new Torch(found);
  __atomic_store_n(&torch_state, kept, __ATOMIC_RELEASE);
  return kept;
}

inline const Torch& torch() {
  const Torch* found = __atomic_load_n(&torch_state, __ATOMIC_ACQUIRE);
  return found ? *found : *find_torch();
}

// What DLPack leaves out.
struct Storage {
  int64_t bytes = 0, offset = 0;
  bool lazy = false;  // The values are those in memory, negated or conjugated.
};

OPBUILD_COLD_ inline Storage ask_storage(Call& call, PyObject* tensor) {
  const auto ask = [&](PyObject* of, const char* method) {
    return call.own(PyObject_CallMethod(of, method, nullptr));
  };
  return {PyLong_AsLongLong(ask(ask(tensor, "untyped_storage"), "nbytes")),
          PyLong_AsLongLong(ask(tensor, "storage_offset")),
          ask(tensor, "is_neg") == Py_True || ask(tensor, "is_conj") == Py_True};
}

inline Storage storage_of(Call& call, const Torch& api, PyObject* tensor) {
  using Getter = int32_t (*)(void*, int64_t*);
  char** handle = reinterpret_cast<char**>(reinterpret_cast<char*>(tensor) + api.handle_offset);
  Storage storage;
  if (!api.handle_offset || reinterpret_cast<Getter>(api.storage_size)(handle, &storage.bytes) ||
      reinterpret_cast<Getter>(api.storage_offset)(handle, &storage.offset))
    return ask_storage(call, tensor);
  storage.lazy = *reinterpret_cast<uint64_t*>(*handle + api.keys_offset) & api.lazy_keys;
  return storage;
}

inline const char* device_name(DLDeviceType type) {
  return type == kDLCPU ? "cpu" : type == kDLCUDA ? "cuda" : "another device";
}

[[noreturn]] OPBUILD_COLD_ inline void not_dense(const Call& call) {
  PyErr_Clear();
  Error::raise("InputError",
               "argument %d has no dense storage of plain numbers (it is a meta, fake, sparse, "
               "quantized, bits, freed or wrapped tensor). Pass a plain tensor; to trace the call, "
               "use @opbuild.op.",
               call.position);
}

OPBUILD_COLD_ inline void check_subclass(Call& call, const Torch& api, PyObject* value) {
  if (!PyType_IsSubtype(Py_TYPE(value), reinterpret_cast<PyTypeObject*>(api.tensor)))
    wrong_type(call, value, "a tensor");
  // A subclass that intercepts dispatch gives its storage, if any, a meaning of its own.
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  if (call.own(PyObject_GetAttrString(type, "__torch_dispatch__")) != api.plain_dispatch)
    not_dense(call);
}

// A tensor's description, after the checks that torch's dispatcher and kernels would make.
OPBUILD_NOINLINE_ inline DLTensor read_tensor(Call& call, PyObject* value, bool written) {
  const Torch& api = torch();
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  if (type != api.tensor && type != api.parameter) check_subclass(call, api, value);
  DLTensor raw{};
  if (api.exchange->dltensor_from_py_object_no_sync(value, &raw) != 0) not_dense(call);

  const Storage storage = storage_of(call, api, value);
  const int64_t element = (raw.dtype.bits * raw.dtype.lanes + 7) / 8;
  int64_t end = storage.offset + 1;
  bool is_empty = false, expanded = false;
  for (int i = 0; i < raw.ndim; ++i) {
    end += (raw.shape[i] - 1) * raw.strides[i];
    is_empty |= raw.shape[i] == 0;
    expanded |= raw.strides[i] == 0 && raw.shape[i] > 1;
  }
  if (!is_empty) {
    // A view of no memory points at its offset from null.
    const int64_t address = reinterpret_cast<intptr_t>(raw.data) + raw.byte_offset;
    if (address == 0 || address == storage.offset * element) not_dense(call);
    OPBUILD_CHECK(end * element <= storage.bytes,
                  "argument %d reaches byte %lld of a storage that was shrunk to %lld. Restore it "
                  "with .untyped_storage().resize_().",
                  call.position, static_cast<long long>(end * element),
                  static_cast<long long>(storage.bytes));
    OPBUILD_CHECK(!(written && expanded),
                  "argument %d is written, but is an expanded view whose elements share memory. "
                  "Call .contiguous() on it.",
                  call.position);
  }
  OPBUILD_CHECK(
      !storage.lazy,
      "argument %d is a lazily negated or conjugated view. Call .resolve_conj().resolve_neg().",
      call.position);
  OPBUILD_CHECK(raw.device.device_type == call.device_type,
                "argument %d is on %s, but this function runs on %s. Move it with .to().",
                call.position, device_name(raw.device.device_type), device_name(call.device_type));
  if (call.device_type == kDLCPU) raw.device.device_id = 0;
  OPBUILD_CHECK(call.device_index < 0 || call.device_index == raw.device.device_id,
                "argument %d is on device %d, and an earlier one on device %d. Move them to one.",
                call.position, raw.device.device_id, call.device_index);
  call.device_index = raw.device.device_id;
  if (!call.first_tensor) call.first_tensor = value;
  if (written) call.written.add(value);
  return raw;
}

// Tells autograd of the writes. It comes before them, since a function that fails may have begun.
inline void bump_versions(Call& call) {
  PyObject* tensors = call.own(PyTuple_New(call.written.count));
  for (size_t i = 0; i < call.written.count; ++i)
    PyTuple_SetItem(tensors, i, share(call.written.items[i]));
  const Torch& api = torch();
  call.own(api.bump ? api.bump(api.bump_self, tensors)
                    : PyObject_CallFunctionObjArgs(api.increment_version, tensors, nullptr));
}

inline PyObject* dtype_object(DType dtype) {
  const unsigned index = static_cast<unsigned>(dtype);
  if (index >= kDTypes || dtype == DType::Other)
    Error::raise("KernelError", "DType %u stands for no dtype of torch.", index);
  return torch().dtypes[index];
}

OPBUILD_NOINLINE_ inline PyObject* tuple_of(Call& call, Sizes numbers) {
  PyObject* tuple = call.own(PyTuple_New(numbers.size()));
  for (size_t i = 0; i < numbers.size(); ++i) {
    OPBUILD_CHECK(numbers[i] >= 0, "a new tensor cannot have the size or stride %lld.",
                  static_cast<long long>(numbers[i]));
    PyTuple_SetItem(tuple, i, checked(PyLong_FromLongLong(numbers[i])));
  }
  return tuple;
}

OPBUILD_COLD_ inline PyObject* allocate_in_public(Call& call, PyObject* sizes, PyObject* strides,
                                                  PyObject* dtype) {
  if (!call.first_tensor && call.device_type != kDLCPU && call.device_type != kDLCUDA)
    Error::raise("KernelError", "it takes no tensor, so it has no device to allocate on.");
  PyObject* device =
      call.own(call.first_tensor ? PyObject_GetAttrString(call.first_tensor, "device")
                                 : PyUnicode_FromString(device_name(call.device_type)));
  PyObject* function = call.own(PyObject_GetAttrString(torch().module, "empty_strided"));
  PyObject* shape = call.own(PyTuple_Pack(2, sizes, strides));
  PyObject* options = call.own(Py_BuildValue("{sOsO}", "dtype", dtype, "device", device));
  return call.own(PyObject_Call(function, shape, options));
}

// For a tensor that is not contiguous. Torch keeps the order of the axes in memory. A stride
// of 0 says nothing of that order, so such an axis stays where it is.
OPBUILD_COLD_ inline NewTensor empty_in_order_of(const DLTensor& like, DType dtype) {
  const int64_t *sizes = like.shape, *given = like.strides;
  int64_t* strides = static_cast<int64_t*>(__builtin_alloca(2 * like.ndim * sizeof(int64_t)));
  int64_t* order = strides + like.ndim;  // Innermost first.
  for (int i = 0; i < like.ndim; ++i) {
    const int axis = order[i] = like.ndim - 1 - i;
    for (int at = i, j = i - 1; j >= 0 && given[axis] != 0; --j) {
      const int other = order[j];
      if (given[other] != 0 && given[other] < given[axis]) break;
      if (given[other] > given[axis] || (given[other] == given[axis] && sizes[other] > sizes[axis]))
        order[at] = other, order[at = j] = axis;
    }
  }
  bool dense = true;
  int64_t stride = 1;
  for (int i = 0; i < like.ndim; ++i) {
    strides[order[i]] = stride;
    dense &= sizes[order[i]] == 1 || given[order[i]] == stride;
    stride *= sizes[order[i]];
  }
  return empty_strided(Sizes(sizes, like.ndim), Sizes(dense ? given : strides, like.ndim), dtype);
}

// Gives a host function the GIL back for a while.
class WithGil {
 public:
  explicit WithGil(Call& call) : call_(call), released_(call.thread) {
    if (released_) Scope::take_gil(call);
  }
  ~WithGil() {
    if (released_) call_.thread = PyEval_SaveThread();
  }

 private:
  Call& call_;
  bool released_;
};

}  // namespace opbuild::detail
#pragma GCC visibility pop

namespace opbuild {

inline Stream current_stream() {
  detail::Call* call = detail::current_call;
  if (!call || call->device_type == kDLCPU)
    Error::raise("KernelError", "current_stream() needs a call from Python to a device function.");
  call->used_stream = true;
  int device = call->device_index;
#ifdef OPBUILD_CUDA
  if (device < 0) OPBUILD_CUDA_CHECK(cudaGetDevice(&device));
#endif
  void* stream = nullptr;
  if (detail::torch().exchange->current_work_stream(call->device_type, device, &stream) != 0)
    detail::python_failed();
  return static_cast<Stream>(stream);
}

// Not DLPack's allocator: torch takes its tensors as foreign memory, which cannot be resized and
// which record_stream ignores.
inline NewTensor empty_strided(Sizes sizes, Sizes strides, DType dtype) {
  if (!detail::current_call)
    Error::raise("KernelError",
                 "only the thread that Python called can allocate a tensor. "
                 "Do it before parallel_for.");
  OPBUILD_CHECK(sizes.size() == strides.size(), "a new tensor has %zu sizes, but %zu strides.",
                sizes.size(), strides.size());
  detail::Call& call = *detail::current_call;
  const detail::WithGil gil(call);
  const detail::Torch& api = detail::torch();
  PyObject* shape = detail::tuple_of(call, sizes);
  PyObject* steps = detail::tuple_of(call, strides);
  PyObject* type = detail::dtype_object(dtype);
  const bool on_host = call.device_type == kDLCPU;
  const bool on_gpu = call.device_type == kDLCUDA && call.device_index >= 0;
  PyObject* quick = on_host ? api.empty_cpu : on_gpu ? api.empty_cuda : nullptr;
  if (quick && quick != Py_None) {
    PyObject* tensor = call.own(PyObject_CallFunctionObjArgs(quick, shape, steps, type, nullptr));
    DLTensor raw{};
    if (api.exchange->dltensor_from_py_object_no_sync(tensor, &raw) != 0) detail::python_failed();
    if (on_host) raw.device.device_id = 0;
    // It allocates on torch's current device. That is not the driver's while torch is putting
    // off a change to a device that has no context yet.
    if (on_host || raw.device.device_id == call.device_index) return NewTensor(raw, 0, tensor);
  }
  PyObject* tensor = detail::allocate_in_public(call, shape, steps, type);
  return NewTensor(detail::read_tensor(call, tensor, false), 0, tensor);
}

inline NewTensor empty(Sizes sizes, DType dtype) {
  detail::Buffer<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides.items[i] = stride;
    OPBUILD_CHECK(!__builtin_mul_overflow(stride, sizes[i] > 1 ? sizes[i] : 1, &stride),
                  "a new tensor would have more than 2^63 elements.");
  }
  return empty_strided(sizes, Sizes(strides.items, sizes.size()), dtype);
}

inline NewTensor empty_like(const Tensor& like, DType dtype) {
  return like.is_contiguous() ? empty_strided(like.sizes(), like.strides(), dtype)
                              : detail::empty_in_order_of(like.dlpack(), dtype);
}

}  // namespace opbuild
