// Failing from native code. What is thrown here reaches Python as an opbuild error.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>

namespace opbuild {

class Error : public std::exception {
 public:
  // `kind` names a class in opbuild.errors.
  __attribute__((format(printf, 3, 4))) Error(const char* kind, const char* format, ...)
      : kind_(kind) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message_, sizeof message_, format, arguments);
    va_end(arguments);
  }
  const char* kind() const noexcept { return kind_; }
  const char* what() const noexcept override { return message_; }

 private:
  const char* kind_;
  char message_[512];
};

}  // namespace opbuild

// Raises InputError with a printf-style message unless the condition holds.
#define OPBUILD_CHECK(condition, ...)                                    \
  do {                                                                   \
    if (!(condition)) throw ::opbuild::Error("InputError", __VA_ARGS__); \
  } while (0)

// Raises KernelError unless a CUDA runtime call succeeds. It also clears the error, which the
// next launch check would otherwise report again.
#define OPBUILD_CUDA_CHECK(...)                                                                  \
  do {                                                                                           \
    if (const cudaError_t opbuild_status = (__VA_ARGS__)) {                                      \
      cudaGetLastError();                                                                        \
      throw ::opbuild::Error("KernelError", "%s (%s) in %s", cudaGetErrorString(opbuild_status), \
                             cudaGetErrorName(opbuild_status), #__VA_ARGS__);                    \
    }                                                                                            \
  } while (0)
