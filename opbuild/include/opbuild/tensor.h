// Borrowed views of a call's tensors. They are valid on the host, until the call returns.
#pragma once

#include <ATen/dlpack.h>

#include <cstdint>
#include <type_traits>

#include "error.h"

struct __half;
struct __nv_bfloat16;

namespace opbuild {

struct Half;
struct BFloat16;

enum class DType {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Other
};

inline const char* dtype_name(DType dtype) {
  const char* const names[] = {"bool",    "uint8",    "int8",    "int16",   "int32",        "int64",
                               "float16", "bfloat16", "float32", "float64", "another dtype"};
  return names[static_cast<int>(dtype)];
}

template <class T>
constexpr DType dtype_of() {
  using std::is_same_v;
  constexpr bool is_int = std::is_integral_v<T> && std::is_signed_v<T>;
  if constexpr (is_same_v<T, bool>) return DType::Bool;
  else if constexpr (is_same_v<T, uint8_t>) return DType::UInt8;
  else if constexpr (is_same_v<T, Half> || is_same_v<T, __half>) return DType::Float16;
  else if constexpr (is_same_v<T, BFloat16> || is_same_v<T, __nv_bfloat16>) return DType::BFloat16;
  else if constexpr (is_same_v<T, float>) return DType::Float32;
  else if constexpr (is_same_v<T, double>) return DType::Float64;
  else {
    static_assert(is_int, "no torch dtype is known for this type: cast data_ptr() instead");
    return sizeof(T) == 1   ? DType::Int8
           : sizeof(T) == 2 ? DType::Int16
           : sizeof(T) == 4 ? DType::Int32
                            : DType::Int64;
  }
}

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const DLTensor& raw, int position = 0) : raw_(raw), position_(position) {}

  int dim() const { return raw_.ndim; }
  // A negative axis counts from the end. Strides are in elements.
  int64_t size(int axis) const { return raw_.shape[checked(axis)]; }
  int64_t stride(int axis) const { return raw_.strides[checked(axis)]; }
  int64_t element_size() const { return (raw_.dtype.bits * raw_.dtype.lanes + 7) / 8; }
  int device_index() const { return raw_.device.device_id; }
  const DLTensor& dlpack() const { return raw_; }

  int64_t numel() const {
    int64_t count = 1;
    for (int i = 0; i < raw_.ndim; ++i) count *= raw_.shape[i];
    return count;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int i = raw_.ndim - 1; i >= 0; --i) {
      if (raw_.shape[i] != 1 && raw_.strides[i] != expected) return numel() == 0;
      expected *= raw_.shape[i];
    }
    return true;
  }

  DType dtype() const {
    switch (raw_.dtype.code << 8 | raw_.dtype.bits) {
      case kDLBool << 8 | 8: return DType::Bool;
      case kDLUInt << 8 | 8: return DType::UInt8;
      case kDLInt << 8 | 8: return DType::Int8;
      case kDLInt << 8 | 16: return DType::Int16;
      case kDLInt << 8 | 32: return DType::Int32;
      case kDLInt << 8 | 64: return DType::Int64;
      case kDLFloat << 8 | 16: return DType::Float16;
      case kDLBfloat << 8 | 16: return DType::BFloat16;
      case kDLFloat << 8 | 32: return DType::Float32;
      case kDLFloat << 8 | 64: return DType::Float64;
      default: return DType::Other;
    }
  }

  const void* data_ptr() const { return static_cast<const char*>(raw_.data) + raw_.byte_offset; }

  // The first element. Raises InputError unless the tensor holds T.
  template <class T>
  const T* data() const {
    constexpr DType wanted = dtype_of<std::remove_const_t<T>>();
    OPBUILD_CHECK(dtype() == wanted, "argument %d must be %s, but is %s. Convert it with .to().",
                  position_, dtype_name(wanted), dtype_name(dtype()));
    return static_cast<const T*>(data_ptr());
  }

 private:
  int checked(int axis) const {
    OPBUILD_CHECK(axis >= -raw_.ndim && axis < raw_.ndim,
                  "argument %d has %d dimensions, too few for axis %d.", position_, raw_.ndim,
                  axis);
    return axis < 0 ? axis + raw_.ndim : axis;
  }

  DLTensor raw_{};
  int position_ = 0;
};

// A tensor that the function writes.
class MutableTensor : public Tensor {
 public:
  using Tensor::Tensor;
  void* data_ptr() const { return const_cast<void*>(Tensor::data_ptr()); }
  template <class T>
  T* data() const {
    return const_cast<T*>(Tensor::data<T>());
  }
};

}  // namespace opbuild
