// Borrowed views of a call's tensors. They are valid on the host, until the call returns.
#pragma once

#include <ATen/dlpack.h>

#include <initializer_list>

#include "dtype.h"

namespace opbuild {

// A view of sizes or strides: a tensor's, a list in braces, or a container of int64_t.
class Sizes {
 public:
  Sizes() = default;
  Sizes(const int64_t* first, size_t count) : first_(first), count_(count) {}
  Sizes(std::initializer_list<int64_t> list) : Sizes(list.begin(), list.size()) {}
  template <class Container, class = typename Container::value_type>
  Sizes(const Container& container) : Sizes(container.data(), container.size()) {}

  size_t size() const { return count_; }
  const int64_t* begin() const { return first_; }
  const int64_t* end() const { return first_ + count_; }
  int64_t operator[](size_t i) const { return first_[i]; }
  bool operator==(const Sizes& other) const {
    for (size_t i = 0; i < count_ && i < other.count_; ++i)
      if (first_[i] != other[i]) return false;
    return count_ == other.count_;
  }
  bool operator!=(const Sizes& other) const { return !(*this == other); }

 private:
  const int64_t* first_ = nullptr;
  size_t count_ = 0;
};

namespace detail {

inline DType dtype_from(DLDataType type) {
  // In the order of DType. The last is the only one with two values in an element.
  static const uint8_t known[kDTypes][2] = {{kDLBool, 8},
                                            {kDLUInt, 8},
                                            {kDLInt, 8},
                                            {kDLInt, 16},
                                            {kDLInt, 32},
                                            {kDLInt, 64},
                                            {kDLFloat, 16},
                                            {kDLBfloat, 16},
                                            {kDLFloat, 32},
                                            {kDLFloat, 64},
                                            {},
                                            {kDLUInt, 16},
                                            {kDLUInt, 32},
                                            {kDLUInt, 64},
                                            {kDLComplex, 32},
                                            {kDLComplex, 64},
                                            {kDLComplex, 128},
                                            {kDLFloat8_e4m3fn, 8},
                                            {kDLFloat8_e4m3fnuz, 8},
                                            {kDLFloat8_e5m2, 8},
                                            {kDLFloat8_e5m2fnuz, 8},
                                            {kDLFloat8_e8m0fnu, 8},
                                            {kDLFloat4_e2m1fn, 4}};
  for (int i = 0; i < kDTypes; ++i)
    if (known[i][0] == type.code && known[i][1] == type.bits) return static_cast<DType>(i);
  return DType::Other;
}

}  // namespace detail

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const DLTensor& raw, int position = 0, void* object = nullptr)
      : raw_(raw), position_(position), dtype_(detail::dtype_from(raw.dtype)), object_(object) {}

  int dim() const { return raw_.ndim; }
  // A negative axis counts from the end. Strides are in elements.
  int64_t size(int axis) const { return raw_.shape[checked(axis)]; }
  int64_t stride(int axis) const { return raw_.strides[checked(axis)]; }
  Sizes sizes() const { return Sizes(raw_.shape, raw_.ndim); }
  Sizes strides() const { return Sizes(raw_.strides, raw_.ndim); }
  DType dtype() const { return dtype_; }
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

  const void* data_ptr() const { return static_cast<const char*>(raw_.data) + raw_.byte_offset; }

  // The first element. Raises InputError unless the tensor holds T.
  template <class T>
  const T* data() const {
    constexpr DType wanted = dtype_of<std::remove_const_t<T>>();
    if (dtype_ != wanted) wrong_dtype(wanted);
    return static_cast<const T*>(data_ptr());
  }

  // The torch.Tensor that this is a view of, as a borrowed PyObject*.
  friend void* python_object(const Tensor& tensor) { return tensor.object_; }

 private:
  [[noreturn]] OPBUILD_COLD_ void wrong_dtype(DType wanted) const {
    Error::raise("InputError", "argument %d must be %s, but is %s.%s", position_,
                 dtype_name(wanted), dtype_name(dtype_),
                 position_ ? " Convert it with .to()." : "");
  }

  int checked(int axis) const {
    OPBUILD_CHECK(axis >= -raw_.ndim && axis < raw_.ndim,
                  "argument %d has %d dimensions, too few for axis %d.", position_, raw_.ndim,
                  axis);
    return axis < 0 ? axis + raw_.ndim : axis;
  }

  DLTensor raw_{};
  int position_ = 0;
  DType dtype_ = DType::Other;
  void* object_ = nullptr;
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

// A tensor that the function allocated. The call owns it, and frees it unless it is returned.
class NewTensor : public MutableTensor {
 public:
  using MutableTensor::MutableTensor;
};

}  // namespace opbuild
