// An exported function, from Python's arguments to its result or error, and the module of them all.
#pragma once

#include "arguments.h"

#pragma GCC visibility push(hidden)
namespace opbuild::detail {

// Set by parallel.h, so that only the ops that use threads pay for asking torch.
inline bool wants_threads = false;

// A tuple that compiles quickly. Braces evaluate its items in order.
template <size_t, class T>
struct Slot {
  T value;
};
template <class... Slots>
struct Values : Slots... {};

// The part of a call that does not depend on its types, and so is compiled once.
OPBUILD_NOINLINE_ inline void enter(Call& call, void (*body)(void*), void* closure) {
  call.position = 0;
  if (call.written.count) bump_versions(call);
  if (wants_threads && call.device_type == kDLCPU)
    call.threads = PyLong_AsLong(call.own(PyObject_CallNoArgs(torch().get_num_threads)));
  Scope scope(call);
  body(closure);
  scope.finish();
}

template <class Body>
void enter(Call& call, Body body) {
  enter(call, [](void* closure) { (*static_cast<Body*>(closure))(); }, &body);
}

template <class Function, class Indices>
struct Runner;

template <class Result, class... Args, size_t... I>
struct Runner<Result(Args...), std::index_sequence<I...>> {
  static constexpr Types<Result, Args...> types{};

  static PyObject* run(Call& call, void (*erased)(), [[maybe_unused]] PyObject* const* arguments) {
    const auto function = reinterpret_cast<Result (*)(Args...)>(erased);
    [[maybe_unused]] Values<Slot<I, std::decay_t<Args>>...> values{
        {(call.position = I + 1, from_python<std::decay_t<Args>>(call, arguments[I]))}...};
    const auto invoke = [&]() -> Result {
      return function(
          static_cast<Args&&>(static_cast<Slot<I, std::decay_t<Args>>&>(values).value)...);
    };
    if constexpr (std::is_void_v<Result>) {
      return enter(call, invoke), share(Py_None);
    } else {
      std::decay_t<Result> result{};
      enter(call, [&] { result = invoke(); });
      return to_python(call, result);
    }
  }
};

struct Export;
inline Export* exports = nullptr;

struct Export {
  using Entry = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

  template <class Result, class... Args>
  Export(const char* name, const char* file, int line, DLDeviceType device, Entry entry,
         Result (*function)(Args...), const char* signature = nullptr, const char* doc = nullptr)
      : methods{{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                 METH_FASTCALL | METH_KEYWORDS, nullptr},
                {}},
        file(file),
        signature(signature),
        doc(doc ? doc : ""),
        line(line),
        device(device),
        count(sizeof...(Args)),
        function(reinterpret_cast<void (*)()>(function)) {
    // Otherwise the macro's assertion is the only error.
    if constexpr (are_known<Args...>(false) && are_known<Result>(true)) {
      using Typed = Runner<Result(Args...), std::index_sequence_for<Args...>>;
      run = &Typed::run, types = Typed::types.chars;
    }
    exports = this;
  }

  PyMethodDef methods[2];
  const char *file, *signature, *doc, *types = nullptr;
  int line;
  DLDeviceType device;
  Py_ssize_t count;
  void (*function)();
  PyObject* (*run)(Call&, void (*)(), PyObject* const*) = nullptr;
  Export* next = exports;
  // From _binding.declare. Among the defaults, `names` itself marks a parameter that has none.
  PyObject *names = nullptr, *defaults = nullptr;
  Py_ssize_t positional_only = count, positional = count;
};

inline const char* parameter_name(const Export& item, Py_ssize_t i) {
  return PyUnicode_AsUTF8AndSize(PyTuple_GetItem(item.names, i), nullptr);
}

// Puts keywords and defaults in their places.
OPBUILD_COLD_ inline PyObject* const* arrange(const Export& item, Buffer<PyObject*>& slots,
                                              PyObject* const* values, Py_ssize_t count,
                                              PyObject* keywords) {
  const char* const kind = "ArgumentTypeError";
  if (!item.names && keywords && PyTuple_Size(keywords))
    Error::raise(kind,
                 "takes no keywords. To name its arguments, give OPBUILD_EXPORT a signature.");
  if (count > item.positional || (!item.names && count < item.count))
    Error::raise(kind, "takes %zd arguments%s, but got %zd.", item.positional,
                 item.positional < item.count ? " by position" : "", count);
  slots.resize(item.count);
  for (Py_ssize_t i = 0; i < item.count; ++i) slots.items[i] = i < count ? values[i] : nullptr;
  for (Py_ssize_t k = 0, given = keywords ? PyTuple_Size(keywords) : 0; k < given; ++k) {
    PyObject* keyword = PyTuple_GetItem(keywords, k);
    Py_ssize_t i = item.positional_only;
    while (i < item.count && PyUnicode_Compare(keyword, PyTuple_GetItem(item.names, i)) != 0) ++i;
    if (i == item.count || slots.items[i])
      Error::raise(kind, "got %s '%s'. It takes (%s).",
                   i == item.count ? "the unexpected keyword" : "two values for",
                   PyUnicode_AsUTF8AndSize(keyword, nullptr), item.signature);
    slots.items[i] = values[count + k];
  }
  for (Py_ssize_t i = count; i < item.count; ++i)
    if (!slots.items[i] && (slots.items[i] = PyTuple_GetItem(item.defaults, i)) == item.names)
      Error::raise(kind, "got no value for '%s'. It takes (%s).", parameter_name(item, i),
                   item.signature);
  return slots.items;
}

// Raises the C++ exception that is being handled in Python, unless it stands for one that is set.
OPBUILD_COLD_ inline PyObject* raise_in_python(const Export& item) {
  const char *kind = "KernelError", *message = "threw a value that is not a std::exception.";
  if (!std::current_exception()) throw;  // Not a C++ exception: the thread is being ended.
  try {
    throw;
  } catch (const PythonError&) {
    return nullptr;
  } catch (const Error& error) {
    kind = error.kind(), message = error.what();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
  }
  PyErr_Clear();
  PyObject* errors = PyImport_ImportModule("opbuild.errors");
  PyObject* type = errors ? PyObject_GetAttrString(errors, kind) : nullptr;
  PyErr_Clear();
  PyObject* raised = type ? type : PyExc_RuntimeError;
  // A tensor knows its position alone, which keeps it cheap. The name is added here.
  const char* name = item.methods[0].ml_name;
  int position = -1, rest = 0;
  sscanf(message, "argument %d%n", &position, &rest);
  if (position == 0) PyErr_Format(raised, "%s(): a new tensor%s", name, message + rest);
  else if (item.names && position > 0 && position <= item.count)
    PyErr_Format(raised, "%s(): argument %d (%s)%s", name, position,
                 parameter_name(item, position - 1), message + rest);
  else PyErr_Format(raised, "%s(): %s", name, message);
  Py_DecRef(type);
  Py_DecRef(errors);
  return nullptr;
}

OPBUILD_NOINLINE_ inline PyObject* call(const Export& item, PyObject* const* values,
                                        Py_ssize_t count, PyObject* keywords) {
  try {
    Call call(item.device);
    Buffer<PyObject*> slots;
    if (keywords || count != item.count || count != item.positional)
      values = arrange(item, slots, values, count, keywords);
    return item.run(call, item.function, values);
  } catch (...) {
    return raise_in_python(item);
  }
}

// Gives an export its names and defaults, and the text that help() and inspect.signature read.
OPBUILD_COLD_ inline void declare(Call& call, Export& item) {
  const char* name = item.methods[0].ml_name;
  PyObject* text = nullptr;
  if (item.signature) {
    PyObject* helper = call.own(PyImport_ImportModule("opbuild._binding"));
    PyObject* declared = checked(
        PyObject_CallMethod(helper, "declare", "ssss", name, item.types, item.signature, item.doc));
    if (!PyArg_ParseTuple(declared, "OOOnn", &text, &item.names, &item.defaults,
                          &item.positional_only, &item.positional))
      python_failed();
  } else {
    PyObject* list = call.own(PyUnicode_FromString(item.count ? "/" : ""));
    for (Py_ssize_t i = item.count; i > 0; --i)
      list = call.own(PyUnicode_FromFormat("arg%zd, %U", i, list));
    text = checked(PyUnicode_FromFormat("%s(%U)\n--\n\n%s%s%s%s", name, list, name, item.types,
                                        *item.doc ? "\n\n" : "", item.doc));
  }
  item.methods[0].ml_doc = PyUnicode_AsUTF8AndSize(text, nullptr);
}

OPBUILD_COLD_ inline int add_exports(PyObject* module) {
  Export* item = exports;
  try {
    Call call(kDLCPU);
    // For opbuild.authoring.exports. A later release may add to the end of a row.
    PyObject* table = call.own(PyDict_New());
    for (; item; item = item->next) {
      const char* name = item->methods[0].ml_name;
      for (const Export* other = item->next; other; other = other->next)
        if (!__builtin_strcmp(name, other->methods[0].ml_name) && item->function != other->function)
          Error::raise("BuildError",
                       "it is exported twice, at %s:%d and at %s:%d. Remove one, or rename it with "
                       "OPBUILD_EXPORT_AS.",
                       other->file, other->line, item->file, item->line);
      if (!item->methods[0].ml_doc) declare(call, *item);
      PyObject* row = call.own(Py_BuildValue("(szss)", item->types, item->signature, item->doc,
                                             device_name(item->device)));
      if (PyDict_SetItemString(table, name, row) < 0 ||
          PyModule_AddFunctions(module, item->methods) < 0)
        return -1;
    }
    return PyObject_SetAttrString(module, "__opbuild_exports__", table);
  } catch (...) {
    return item ? (raise_in_python(*item), -1) : -1;
  }
}

}  // namespace opbuild::detail
#pragma GCC visibility pop

#ifndef OPBUILD_MODULE_NAME
#define OPBUILD_MODULE_NAME opbuild_op
#endif

// Weak, so that every source of an op can include this header.
extern "C" __attribute__((weak, visibility("default"))) PyObject* OPBUILD_JOIN(
    PyInit_, OPBUILD_MODULE_NAME)() {
  static PyModuleDef_Slot slots[] = {
      {Py_mod_exec, reinterpret_cast<void*>(&opbuild::detail::add_exports)},
#ifdef Py_GIL_DISABLED
      {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
      {0, nullptr}};
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "opbuild_op", nullptr, 0, nullptr, slots, nullptr, nullptr, nullptr};
  return PyModuleDef_Init(&module);
}
