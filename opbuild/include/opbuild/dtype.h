// Torch's dtypes, the C++ types of their elements, and dispatch from the one to the other.
#pragma once

#include <cstdint>
#include <type_traits>

#include "error.h"

#ifdef __CUDACC__
#define OPBUILD_HOST_DEVICE __host__ __device__
#else
#define OPBUILD_HOST_DEVICE
#endif

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8_e8m0;

namespace opbuild {

// The numbers are fixed, since sources may have stored them. No tensor is `Other` in torch 2.13.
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
  Other,
  UInt16,
  UInt32,
  UInt64,
  Complex32,
  Complex64,
  Complex128,
  Float8_e4m3fn,
  Float8_e4m3fnuz,
  Float8_e5m2,
  Float8_e5m2fnuz,
  Float8_e8m0fnu,
  Float4_e2m1fn_x2,
};

// Its name in torch.
inline const char* dtype_name(DType dtype) {
  static const char names[][17] = {"bool",
                                   "uint8",
                                   "int8",
                                   "int16",
                                   "int32",
                                   "int64",
                                   "float16",
                                   "bfloat16",
                                   "float32",
                                   "float64",
                                   "another dtype",
                                   "uint16",
                                   "uint32",
                                   "uint64",
                                   "complex32",
                                   "complex64",
                                   "complex128",
                                   "float8_e4m3fn",
                                   "float8_e4m3fnuz",
                                   "float8_e5m2",
                                   "float8_e5m2fnuz",
                                   "float8_e8m0fnu",
                                   "float4_e2m1fn_x2"};
  return names[static_cast<int>(dtype)];
}

namespace detail {

inline constexpr int kDTypes = static_cast<int>(DType::Float4_e2m1fn_x2) + 1;

template <class To, class From>
OPBUILD_HOST_DEVICE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace detail

// Arithmetic on a narrow float is done in float. Only assigning to one rounds, to nearest even.
#define OPBUILD_ASSIGNMENTS_(Type)                                                   \
  OPBUILD_HOST_DEVICE Type& operator+=(float x) { return *this = float(*this) + x; } \
  OPBUILD_HOST_DEVICE Type& operator-=(float x) { return *this = float(*this) - x; } \
  OPBUILD_HOST_DEVICE Type& operator*=(float x) { return *this = float(*this) * x; } \
  OPBUILD_HOST_DEVICE Type& operator/=(float x) { return *this = float(*this) / x; }

// The 16-bit floats serve host and device code alike. They spell single instructions themselves,
// because <immintrin.h> and <cuda_fp16.h> each take longer to compile than the whole binding.
struct BFloat16 {
  static constexpr DType dtype = DType::BFloat16;
  uint16_t bits;

  BFloat16() = default;
  OPBUILD_HOST_DEVICE BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = detail::same_bits<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits = is_nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  OPBUILD_HOST_DEVICE operator float() const {
    return detail::same_bits<float>(uint32_t{bits} << 16);
  }
  OPBUILD_ASSIGNMENTS_(BFloat16)
};

struct Half {
  static constexpr DType dtype = DType::Float16;
  uint16_t bits;

  Half() = default;
  OPBUILD_HOST_DEVICE Half(float value) {
#if defined(__CUDA_ARCH__)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__F16C__)
    asm("vcvtps2ph $0, %0, %0" : "+x"(value));
    bits = static_cast<uint16_t>(detail::same_bits<uint32_t>(value));
#else
    const uint32_t word = detail::same_bits<uint32_t>(value), size = word & 0x7fffffff;
    // Adding 0.5, whose last place is 2^-24, rounds a small value to a multiple of that.
    const uint32_t small = detail::same_bits<uint32_t>(detail::same_bits<float>(size) + 0.5f);
    const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    bits = (word >> 16 & 0x8000) | (size > 0x7f800000    ? 0x7e00
                                    : size >= 0x47800000 ? 0x7c00
                                    : size >= 0x38800000 ? normal
                                                         : small - 0x3f000000);
#endif
  }
  OPBUILD_HOST_DEVICE operator float() const {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__F16C__)
    float value = detail::same_bits<float>(uint32_t{bits});
    asm("vcvtph2ps %0, %0" : "+x"(value));
    return value;
#else
    const uint32_t size = bits & 0x7fff;
    const uint32_t word = size >= 0x7c00  ? size << 13 | 0x7f800000
                          : size >= 0x400 ? (size << 13) + kRebias
                                          : detail::same_bits<uint32_t>(size * 0x1p-24f);
    return detail::same_bits<float>(word | uint32_t{bits} >> 15 << 31);
#endif
  }
  OPBUILD_ASSIGNMENTS_(Half)

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

namespace detail {

// Complex types are known by their members, so that no op has to compile <complex>.
template <class T, class = void>
inline constexpr bool is_complex = false;
template <class T>
inline constexpr bool is_complex<T, std::void_t<decltype(T().imag())>> = true;

template <class T, class = void>
inline constexpr bool names_its_dtype = false;
template <class T>
inline constexpr bool names_its_dtype<T, std::void_t<decltype(T::dtype)>> = true;

}  // namespace detail

// The dtype of tensors that hold T. A type of your own says so in `static constexpr DType dtype`.
template <class T>
constexpr DType dtype_of() {
  using std::is_same_v;
  if constexpr (is_same_v<T, bool>) return DType::Bool;
  else if constexpr (is_same_v<T, float>) return DType::Float32;
  else if constexpr (is_same_v<T, double>) return DType::Float64;
  else if constexpr (is_same_v<T, __half>) return DType::Float16;
  else if constexpr (is_same_v<T, __nv_bfloat16>) return DType::BFloat16;
  else if constexpr (is_same_v<T, __nv_fp8_e4m3>) return DType::Float8_e4m3fn;
  else if constexpr (is_same_v<T, __nv_fp8_e5m2>) return DType::Float8_e5m2;
  else if constexpr (is_same_v<T, __nv_fp8_e8m0>) return DType::Float8_e8m0fnu;
  else if constexpr (detail::names_its_dtype<T>) return T::dtype;
  else if constexpr (detail::is_complex<T> && (sizeof(T) == 8 || sizeof(T) == 16))
    return sizeof(T) == 8 ? DType::Complex64 : DType::Complex128;
  else {
    static_assert(std::is_integral_v<T> && sizeof(T) <= 8,
                  "no torch dtype is known for this type: cast data_ptr() instead");
    constexpr bool sign = std::is_signed_v<T>;
    return sizeof(T) == 1   ? (sign ? DType::Int8 : DType::UInt8)
           : sizeof(T) == 2 ? (sign ? DType::Int16 : DType::UInt16)
           : sizeof(T) == 4 ? (sign ? DType::Int32 : DType::UInt32)
                            : (sign ? DType::Int64 : DType::UInt64);
  }
}

namespace detail {

[[noreturn]] OPBUILD_COLD_ inline void unserved(DType given, const DType* served, int count) {
  char list[400] = "";
  for (int i = 0, at = 0; i < count && at < static_cast<int>(sizeof list); ++i) {
    const char* joint = i == 0 ? "" : i + 1 < count ? ", " : " or ";
    at += snprintf(list + at, sizeof list - at, "%s%s", joint, dtype_name(served[i]));
  }
  Error::raise("InputError", "takes %s, not %s. Convert the tensor with .to().", list,
               dtype_name(given));
}

template <class T, class... Rest, class Body>
decltype(auto) call_with(DType dtype, Body& body) {
  if constexpr (sizeof...(Rest) > 0)
    if (dtype != dtype_of<T>()) return call_with<Rest...>(dtype, body);
  return body(T{});
}

}  // namespace detail

// Calls body(T{}) for the listed T that `dtype` stands for, and returns what that returns.
// Raises InputError for any other dtype.
template <class T, class... Rest, class Body>
decltype(auto) dispatch(DType dtype, Body&& body) {
  if (((dtype != dtype_of<T>()) && ... && (dtype != dtype_of<Rest>()))) {
    const DType served[] = {dtype_of<T>(), dtype_of<Rest>()...};
    detail::unserved(dtype, served, 1 + sizeof...(Rest));
  }
  return detail::call_with<T, Rest...>(dtype, body);
}

}  // namespace opbuild
