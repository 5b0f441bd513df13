// Python objects to C++ arguments, results back to Python, and the names of their types.
#pragma once

#include <utility>

#include "torch.h"

#pragma GCC visibility push(hidden)
namespace opbuild::detail {

// Containers are known by their members, so that only an op that uses one compiles its header.
template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;
template <class T, class = void>
inline constexpr bool is_string = false;
template <class T>
inline constexpr bool is_string<T, std::void_t<decltype(T("", 0).compare(""))>> = true;
template <class T, class = void>
inline constexpr bool is_list = false;
template <class T>
inline constexpr bool is_list<T, std::void_t<decltype(T().reserve(0), T().pop_back())>> = true;
template <class T, class = void>
inline constexpr bool is_tuple = false;
template <class T>
inline constexpr bool is_tuple<T, std::void_t<decltype(std::tuple_size<T>::value)>> = true;

template <class T>
using Indices = std::make_index_sequence<std::tuple_size<T>::value>;

// Text that is put together at compile time. With nowhere to write, it measures.
struct Text {
  char* chars = nullptr;
  size_t size = 0;
  bool result = false;  // Whether the types are those of a result.
  bool known = true;    // Whether the binding can convert them all.

  constexpr Text& add(const char* more) {
    for (; *more; ++more, ++size)
      if (chars) chars[size] = *more;
    return *this;
  }
};

template <class T>
constexpr void name_type(Text& text);

template <class... T>
constexpr void name_types(Text& text) {
  [[maybe_unused]] int i = 0;
  ((text.add(i++ ? ", " : ""), name_type<std::decay_t<T>>(text)), ...);
}

template <class T, size_t... I>
constexpr void name_items(Text& text, std::index_sequence<I...>) {
  name_types<std::tuple_element_t<I, T>...>(text);
}

// A type as Python would annotate it.
template <class T>
constexpr void name_type(Text& text) {
  using std::is_same_v;
  if constexpr (is_same_v<T, void>) text.add("None");
  else if constexpr (is_same_v<T, Tensor>) text.add("Tensor");
  else if constexpr (is_same_v<T, MutableTensor>)
    text.add(text.result ? "Tensor" : "MutableTensor");
  else if constexpr (is_same_v<T, NewTensor>) text.add("Tensor").known &= text.result;
  else if constexpr (is_same_v<T, DType>) text.add("dtype");
  else if constexpr (is_same_v<T, bool>) text.add("bool");
  else if constexpr (std::is_integral_v<T>) text.add("int");
  else if constexpr (std::is_floating_point_v<T>) text.add("float");
  else if constexpr (is_same_v<T, const char*> || is_string<T>) text.add("str");
  else if constexpr (is_optional<T>) name_type<typename T::value_type>(text), text.add(" | None");
  else if constexpr (is_list<T>)
    name_type<typename T::value_type>(text.add("list[")), text.add("]");
  else if constexpr (is_tuple<T>) name_items<T>(text.add("tuple["), Indices<T>{}), text.add("]");
  else text.known = false;
}

template <class... T>
constexpr bool are_known(bool result) {
  Text text{nullptr, 0, result};
  return name_types<T...>(text), text.known;
}

template <class Result, class... Args>
constexpr bool takes_known_types(Result (*)(Args...)) {
  return are_known<Args...>(false);
}

template <class Result, class... Args>
constexpr bool returns_known_type(Result (*)(Args...)) {
  return are_known<Result>(true);
}

// "(Tensor, float) -> Tensor"
template <class Result, class... Args>
struct Types {
  static constexpr size_t write(char* chars) {
    Text text{chars};
    name_types<Args...>(text.add("("));
    text.add(") -> ").result = true;
    return name_types<Result>(text), text.size;
  }
  constexpr Types() { write(chars); }
  char chars[write(nullptr) + 1] = {};
};

template <class T>
T read_integer(Call& call, PyObject* value) {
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

inline DType read_dtype(Call& call, PyObject* value) {
  const Torch& api = torch();
  for (int i = 0; i < kDTypes; ++i)
    if (api.dtypes[i] == value) return static_cast<DType>(i);
  if (Py_TYPE(value) != Py_TYPE(api.dtypes[0])) wrong_type(call, value, "a torch.dtype");
  Error::raise("InputError", "argument %d is %s, which has no opbuild::DType.", call.position,
               PyUnicode_AsUTF8AndSize(call.own(PyObject_Str(value)), nullptr));
}

// The items of a list or a tuple, held by the call: another thread may change the list meanwhile.
inline PyObject* read_items(Call& call, PyObject* value) {
  if (!PyList_Check(value) && !PyTuple_Check(value)) wrong_type(call, value, "a list or a tuple");
  return call.own(PySequence_Tuple(value));
}

template <class T>
T from_python(Call& call, PyObject* value);

template <class T, size_t... I>
T read_tuple(Call& call, PyObject* items, std::index_sequence<I...>) {
  if (PyTuple_Size(items) != sizeof...(I))
    Error::raise("ArgumentTypeError", "argument %d needs %zu items, but has %zd.", call.position,
                 sizeof...(I), PyTuple_Size(items));
  return T{from_python<std::tuple_element_t<I, T>>(call, PyTuple_GetItem(items, I))...};
}

template <class T>
T from_python(Call& call, PyObject* value) {
  if constexpr (is_optional<T>) {
    return value == Py_None ? T() : T(from_python<typename T::value_type>(call, value));
  } else if constexpr (std::is_base_of_v<Tensor, T>) {
    return T(read_tensor(call, value, std::is_same_v<T, MutableTensor>), call.position, value);
  } else if constexpr (std::is_same_v<T, DType>) {
    return read_dtype(call, value);
  } else if constexpr (std::is_same_v<T, bool>) {
    if (value != Py_True && value != Py_False) wrong_type(call, value, "a bool");
    return value == Py_True;
  } else if constexpr (std::is_integral_v<T>) {
    return read_integer<T>(call, value);
  } else if constexpr (std::is_floating_point_v<T>) {
    const double number = PyFloat_AsDouble(value);
    if (number == -1.0 && PyErr_Occurred()) wrong_type(call, value, "a number");
    return static_cast<T>(number);
  } else if constexpr (std::is_same_v<T, const char*> || is_string<T>) {
    Py_ssize_t length = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &length);
    if (!text) wrong_type(call, value, "a str");
    if constexpr (is_string<T>) {
      return T(text, length);
    } else {
      OPBUILD_CHECK(__builtin_strlen(text) == static_cast<size_t>(length),
                    "argument %d holds a NUL character, which would cut it short.", call.position);
      return text;
    }
  } else {
    PyObject* items = read_items(call, value);
    T result{};
    ++call.depth;
    if constexpr (is_list<T>) {
      const Py_ssize_t count = PyTuple_Size(items);
      result.reserve(count);
      for (Py_ssize_t i = 0; i < count; ++i)
        result.push_back(from_python<typename T::value_type>(call, PyTuple_GetItem(items, i)));
    } else {
      result = read_tuple<T>(call, items, Indices<T>{});
    }
    --call.depth;
    return result;
  }
}

// These give a new reference.
template <class T>
PyObject* to_python(Call& call, const T& value);

template <class T, size_t... I>
PyObject* write_tuple(Call& call, [[maybe_unused]] const T& value, std::index_sequence<I...>) {
  using std::get;
  PyObject* tuple = call.own(PyTuple_New(sizeof...(I)));
  (PyTuple_SetItem(tuple, I, to_python(call, get<I>(value))), ...);
  return share(tuple);
}

template <class T>
PyObject* to_python([[maybe_unused]] Call& call, const T& value) {
  if constexpr (is_optional<T>) {
    return value ? to_python(call, *value) : share(Py_None);
  } else if constexpr (std::is_base_of_v<Tensor, T>) {
    if (!python_object(value))
      Error::raise("KernelError",
                   "it returned a tensor that is neither an argument nor from "
                   "empty(). For None, return a std::optional.");
    return share(static_cast<PyObject*>(python_object(value)));
  } else if constexpr (std::is_same_v<T, DType>) {
    return share(dtype_object(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    return PyBool_FromLong(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    return checked(PyFloat_FromDouble(value));
  } else if constexpr (std::is_unsigned_v<T>) {
    return checked(PyLong_FromUnsignedLongLong(value));
  } else if constexpr (std::is_integral_v<T>) {
    return checked(PyLong_FromLongLong(value));
  } else if constexpr (std::is_same_v<T, const char*>) {
    return value ? checked(PyUnicode_FromString(value)) : share(Py_None);
  } else if constexpr (is_string<T>) {
    return checked(PyUnicode_FromStringAndSize(value.data(), value.size()));
  } else if constexpr (is_list<T>) {
    PyObject* list = call.own(PyList_New(value.size()));
    for (size_t i = 0; i < value.size(); ++i)
      PyList_SetItem(list, i, to_python<typename T::value_type>(call, value[i]));
    return share(list);
  } else {
    return write_tuple(call, value, Indices<T>{});
  }
}

}  // namespace opbuild::detail
#pragma GCC visibility pop
