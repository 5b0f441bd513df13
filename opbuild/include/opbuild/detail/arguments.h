// Python objects to C++ arguments and back, with the checks that torch's dispatcher would make.
#pragma once

// Two ops in one process must not share state, whatever flags they were built with.
#define OPBUILD_LOCAL __attribute__((visibility("hidden")))

namespace opbuild::detail {

// Thrown when a Python error is already set.
struct PythonError {};

// An owned reference. Py_DecRef, not the macro, whose meaning depends on the headers' version.
struct Ref {
  explicit Ref(PyObject* object) : object(object) {
    if (!object) throw PythonError{};
  }
  Ref(const Ref&) = delete;
  ~Ref() { Py_DecRef(object); }
  PyObject* keep() const { return Py_IncRef(object), object; }
  PyObject* object;
};

struct Torch {
  const DLPackExchangeAPI* exchange;
  PyTypeObject *tensor, *parameter;
  PyObject *is_neg, *is_conj, *plain_dispatch, *get_num_threads;
};

OPBUILD_LOCAL inline Torch torch_state{};

inline const Torch& torch() {
  if (torch_state.exchange) return torch_state;
  const auto get = [](const Ref& from, const char* name) {
    return Ref(PyObject_GetAttrString(from.object, name));
  };
  const Ref module(PyImport_ImportModule("torch"));
  const Ref tensor = get(module, "Tensor");
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(get(tensor, "__dlpack_c_exchange_api__").object, "dlpack_exchange_api"));
  if (!header) throw PythonError{};
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header)
    throw Error("BuildError", "this torch lacks DLPack %d. Rebuild the op.", DLPACK_MAJOR_VERSION);
  torch_state = {reinterpret_cast<const DLPackExchangeAPI*>(header),
                 reinterpret_cast<PyTypeObject*>(tensor.keep()),
                 reinterpret_cast<PyTypeObject*>(get(get(module, "nn"), "Parameter").keep()),
                 get(tensor, "is_neg").keep(),
                 get(tensor, "is_conj").keep(),
                 get(tensor, "__torch_dispatch__").keep(),
                 get(module, "get_num_threads").keep()};
  return torch_state;
}

// What one call has learnt from its arguments so far.
struct Call {
  DLDeviceType device_type;
  int device_index = -1;
  int position = 0;
  int threads = 1;
  bool used_stream = false;
};

[[noreturn]] inline void wrong_type(const Call& call, PyObject* value, const char* wanted) {
  PyErr_Clear();
  const Ref name(PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(value)), "__name__"));
  throw Error("ArgumentTypeError", "argument %d must be %s, not %s.", call.position, wanted,
              PyUnicode_AsUTF8AndSize(name.object, nullptr));
}

inline const char* device_name(DLDeviceType type) {
  return type == kDLCPU ? "cpu" : type == kDLCUDA ? "cuda" : "another device";
}

inline bool holds(PyObject* method, PyObject* tensor) {
  return Ref(PyObject_CallFunctionObjArgs(method, tensor, nullptr)).object == Py_True;
}

// A view of a freed storage points at its offset from null, so a low address needs a second look.
inline bool has_storage(PyObject* tensor, const void* data) {
  if (reinterpret_cast<uintptr_t>(data) >> 40) return true;
  if (!data) return false;
  const Ref storage(PyObject_CallMethod(tensor, "untyped_storage", nullptr));
  return PyObject_IsTrue(Ref(PyObject_CallMethod(storage.object, "data_ptr", nullptr)).object);
}

inline DLTensor read_tensor(Call& call, PyObject* value) {
  const Torch& api = torch();
  PyTypeObject* type = Py_TYPE(value);
  bool real = true;
  if (type != api.tensor && type != api.parameter) {
    if (!PyType_IsSubtype(type, api.tensor)) wrong_type(call, value, "a tensor");
    // A subclass that intercepts dispatch gives its storage, if any, a meaning of its own.
    const Ref dispatch(
        PyObject_GetAttrString(reinterpret_cast<PyObject*>(type), "__torch_dispatch__"));
    real = dispatch.object == api.plain_dispatch;
  }
  DLTensor raw{};
  real = real && api.exchange->dltensor_from_py_object_no_sync(value, &raw) == 0;
  if (!real) PyErr_Clear();
  OPBUILD_CHECK(real && (Tensor(raw).numel() == 0 || has_storage(value, raw.data)),
                "argument %d has no dense storage (it is a meta, fake, sparse, freed or wrapped "
                "tensor). Pass a plain tensor; to trace the call, wrap it in a torch.library op.",
                call.position);
  OPBUILD_CHECK(
      !holds(api.is_neg, value) && !(raw.dtype.code == kDLComplex && holds(api.is_conj, value)),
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
  return raw;
}

template <class T>
T read_integer(const Call& call, PyObject* value) {
  if (!PyIndex_Check(value)) wrong_type(call, value, "an integer");
  const Ref number(PyNumber_Index(value));
  const auto wide = [&] {
    if constexpr (std::is_signed_v<T>) return PyLong_AsLongLong(number.object);
    else return PyLong_AsUnsignedLongLong(number.object);
  }();
  const bool overflowed = wide == static_cast<decltype(wide)>(-1) && PyErr_Occurred();
  if (overflowed) PyErr_Clear();
  OPBUILD_CHECK(!overflowed && static_cast<T>(wide) == wide,
                "argument %d does not fit %s %d-bit integer.", call.position,
                std::is_signed_v<T> ? "a signed" : "an unsigned", static_cast<int>(8 * sizeof(T)));
  return static_cast<T>(wide);
}

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
T from_python(Call& call, PyObject* value) {
  if constexpr (is_optional<T>) {
    return value == Py_None ? T() : T(from_python<typename T::value_type>(call, value));
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return T(read_tensor(call, value), call.position);
  } else if constexpr (std::is_same_v<T, MutableTensor>) {
    const T tensor(read_tensor(call, value), call.position);
    for (int i = 0; i < tensor.dim(); ++i)
      OPBUILD_CHECK(tensor.stride(i) != 0 || tensor.size(i) < 2 || tensor.numel() == 0,
                    "argument %d is written, but is an expanded view whose elements share memory. "
                    "Call .contiguous() on it.",
                    call.position);
    return tensor;
  } else if constexpr (std::is_same_v<T, bool>) {
    if (value != Py_True && value != Py_False) wrong_type(call, value, "a bool");
    return value == Py_True;
  } else if constexpr (std::is_integral_v<T>) {
    return read_integer<T>(call, value);
  } else if constexpr (std::is_floating_point_v<T>) {
    const double number = PyFloat_AsDouble(value);
    if (number == -1.0 && PyErr_Occurred()) wrong_type(call, value, "a number");
    return static_cast<T>(number);
  } else {
    static_assert(std::is_same_v<T, const char*>,
                  "an exported function takes Tensor, MutableTensor, bool, integers, floats, "
                  "const char*, and std::optional of these");
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &length);
    if (!text) wrong_type(call, value, "a str");
    OPBUILD_CHECK(__builtin_strlen(text) == static_cast<size_t>(length),
                  "argument %d holds a NUL character, which would cut it short.", call.position);
    return text;
  }
}

inline PyObject* none() { return Py_IncRef(Py_None), Py_None; }

template <class T>
PyObject* to_python(const T& value) {
  if constexpr (is_optional<T>) return value ? to_python(*value) : none();
  else if constexpr (std::is_same_v<T, bool>) return PyBool_FromLong(value);
  else if constexpr (std::is_floating_point_v<T>) return PyFloat_FromDouble(value);
  else if constexpr (std::is_unsigned_v<T>) return PyLong_FromUnsignedLongLong(value);
  else if constexpr (std::is_integral_v<T>) return PyLong_FromLongLong(value);
  else {
    static_assert(std::is_same_v<T, const char*>,
                  "an exported function returns void, bool, a number or const char*; "
                  "allocate result tensors in Python and take them as MutableTensor");
    return value ? PyUnicode_FromString(value) : none();
  }
}

}  // namespace opbuild::detail
