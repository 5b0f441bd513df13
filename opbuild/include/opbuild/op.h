// The light binding: exports plain C++ functions to Python without torch's headers.
//
//   opbuild::NewTensor scale(opbuild::Tensor x, double by) { auto out = opbuild::empty_like(x); ...
//   } OPBUILD_EXPORT(scale, "x, by=2.0", "Multiplies x by a number.");
//
// It uses CPython's limited API and reads tensors through DLPack's C exchange table, so one
// binary serves every supported Python and torch.
#pragma once

#if defined(__CUDACC__) && !defined(OPBUILD_CUDA)
#define OPBUILD_CUDA 1
#endif

// The DLPack device type that exported functions accept. Another back end defines its own.
#ifndef OPBUILD_DEVICE_TYPE
#ifdef OPBUILD_CUDA
#define OPBUILD_DEVICE_TYPE kDLCUDA
#else
#define OPBUILD_DEVICE_TYPE kDLCPU
#endif
#endif

#ifndef __CUDA_ARCH__
#include <Python.h>
#endif
#ifdef OPBUILD_CUDA
#include <cuda_runtime_api.h>
#endif

#include <optional>

#include "tensor.h"

// Two ops in one process must share neither state nor code, whatever flags they were built with.
#define OPBUILD_LOCAL __attribute__((visibility("hidden")))

// nvcc's device passes skip the binding, and need only the declarations below.
#ifdef __CUDA_ARCH__
#define OPBUILD_HOST_API_
#else
#define OPBUILD_HOST_API_ OPBUILD_LOCAL inline
#endif

namespace opbuild {

#ifdef OPBUILD_CUDA
using Stream = cudaStream_t;
#else
using Stream = void*;
#endif

// Torch's current stream on the device of the call's tensors.
OPBUILD_HOST_API_ Stream current_stream();

// Uninitialised tensors from torch's allocator, on the call's device, laid out as torch's
// functions of the same names would.
OPBUILD_HOST_API_ NewTensor empty(Sizes sizes, DType dtype);
OPBUILD_HOST_API_ NewTensor empty_strided(Sizes sizes, Sizes strides, DType dtype);
OPBUILD_HOST_API_ NewTensor empty_like(const Tensor& like, DType dtype);
inline NewTensor empty_like(const Tensor& like) { return empty_like(like, like.dtype()); }

namespace detail {
// The function among a macro's arguments. The preprocessor cannot tell, since f<A, B> has a comma.
template <class Function>
constexpr Function* exported(Function* function, const char* = nullptr, const char* = nullptr) {
  return function;
}
}  // namespace detail

}  // namespace opbuild

#define OPBUILD_JOIN_(a, b) a##b
#define OPBUILD_JOIN(a, b) OPBUILD_JOIN_(a, b)
#define OPBUILD_FIRST_(first, ...) first

#ifndef __CUDA_ARCH__
#include "detail/module.h"
#endif

// From here on, so that gcc reports an error in one of these macros at the line that uses it.
#pragma GCC system_header

#ifdef __FILE_NAME__
#define OPBUILD_FILE_ __FILE_NAME__
#else
#define OPBUILD_FILE_ __FILE__
#endif

#ifdef __CUDA_ARCH__
// A device pass must instantiate the templates that an export names.
#define OPBUILD_EXPORT_ON(device, name, ...)                                   \
  [[maybe_unused]] static constexpr auto OPBUILD_JOIN(opbuild_export_, name) = \
      ::opbuild::detail::exported(&__VA_ARGS__)
#else
#define OPBUILD_EXPORT_ON(device, name, ...) \
  OPBUILD_DEFINE_EXPORT_(device, name, OPBUILD_JOIN(opbuild_export_, name), __VA_ARGS__)
#define OPBUILD_DEFINE_EXPORT_(device, name, variable, ...)                                        \
  static_assert(::opbuild::detail::takes_known_types(::opbuild::detail::exported(&__VA_ARGS__)),   \
                #name                                                                              \
                "() has a parameter that Python cannot pass. Use opbuild::Tensor, "                \
                "MutableTensor, DType, bool, a number or a string, or a std::optional, "           \
                "vector or tuple of these.");                                                      \
  static_assert(::opbuild::detail::returns_known_type(::opbuild::detail::exported(&__VA_ARGS__)),  \
                #name                                                                              \
                "() has a result that Python cannot take. Return void, a tensor, a DType, "        \
                "bool, a number or a string, or a std::optional, vector or tuple of these.");      \
  static ::opbuild::detail::Export variable(                                                       \
      #name, OPBUILD_FILE_, __LINE__, device,                                                      \
      [](PyObject*, PyObject* const* opbuild_values, Py_ssize_t opbuild_count,                     \
         PyObject* opbuild_keywords) {                                                             \
        return ::opbuild::detail::call(variable, opbuild_values, opbuild_count, opbuild_keywords); \
      },                                                                                           \
      &__VA_ARGS__)
#endif

// Each of these may end with a signature and a docstring: (scale, "x, by=2.0", "Multiplies.").
// Exports a function under its own name.
#define OPBUILD_EXPORT(...) OPBUILD_EXPORT_AS(OPBUILD_FIRST_(__VA_ARGS__, 0), __VA_ARGS__)
// Exports a qualified name or a template's instance: OPBUILD_EXPORT_AS(scale_f32, scale<float>).
#define OPBUILD_EXPORT_AS(name, ...) OPBUILD_EXPORT_ON(OPBUILD_DEVICE_TYPE, name, __VA_ARGS__)
// Exports a function of CPU tensors from an op for another device.
#define OPBUILD_EXPORT_HOST(...) \
  OPBUILD_EXPORT_ON(kDLCPU, OPBUILD_FIRST_(__VA_ARGS__, 0), __VA_ARGS__)
