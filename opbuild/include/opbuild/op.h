// The light binding: exports plain C++ functions to Python without torch's headers.
//
//   void scale(opbuild::Tensor x, opbuild::MutableTensor out, double by) { ... }
//   OPBUILD_EXPORT(scale);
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

namespace opbuild {

#ifdef OPBUILD_CUDA
using Stream = cudaStream_t;
#else
using Stream = void*;
#endif

}  // namespace opbuild

#define OPBUILD_JOIN_(a, b) a##b
#define OPBUILD_JOIN(a, b) OPBUILD_JOIN_(a, b)

#ifdef __CUDA_ARCH__
// nvcc's device passes skip the binding, but must instantiate the templates that it names.
namespace opbuild {
Stream current_stream();
}  // namespace opbuild
#define OPBUILD_EXPORT_ON(device, name, ...) \
  [[maybe_unused]] static const auto OPBUILD_JOIN(opbuild_export_, name) = &__VA_ARGS__
#else
#include "detail/module.h"
#define OPBUILD_EXPORT_ON(device, name, ...)                                                  \
  static ::opbuild::detail::Export OPBUILD_JOIN(opbuild_export_, name)(                       \
      #name, [](PyObject*, PyObject* const* opbuild_args, Py_ssize_t opbuild_n) {             \
        return ::opbuild::detail::call(#name, device, &__VA_ARGS__, opbuild_args, opbuild_n); \
      })
#endif

// Exports a function under its own name.
#define OPBUILD_EXPORT(function) OPBUILD_EXPORT_ON(OPBUILD_DEVICE_TYPE, function, function)
// Exports a qualified name or a template's instance: OPBUILD_EXPORT_AS(scale_f32, scale<float>).
#define OPBUILD_EXPORT_AS(name, ...) OPBUILD_EXPORT_ON(OPBUILD_DEVICE_TYPE, name, __VA_ARGS__)
// Exports a function of CPU tensors from an op for another device.
#define OPBUILD_EXPORT_HOST(function) OPBUILD_EXPORT_ON(kDLCPU, function, function)
