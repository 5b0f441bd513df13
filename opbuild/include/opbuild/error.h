// Failing from native code. What is thrown here reaches Python as an opbuild error.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>

// For code that runs once or seldom. Every op compiles it, so it is not worth optimising.
#ifdef __clang__
#define OPBUILD_COLD_ __attribute__((noinline, optnone))
#else
#define OPBUILD_COLD_ __attribute__((noinline, optimize("O0")))
#endif
#define OPBUILD_NOINLINE_ __attribute__((noinline))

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

  // Throws one, with less code at the call than a `throw` would make.
  [[noreturn]] OPBUILD_COLD_ __attribute__((format(printf, 2, 3))) static void raise(
      const char* kind, const char* format, ...) {
    Error error;
    error.kind_ = kind;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message_, sizeof error.message_, format, arguments);
    va_end(arguments);
    throw error;
  }

 private:
  Error() = default;

  const char* kind_;
  char message_[512];
};

}  // namespace opbuild

// Raises InputError with a printf-style message unless the condition holds.
#define OPBUILD_CHECK(condition, ...)                                     \
  do {                                                                    \
    if (!(condition)) ::opbuild::Error::raise("InputError", __VA_ARGS__); \
  } while (0)

// Raises KernelError unless a CUDA runtime call succeeds. It also clears the error, which the
// next launch check would otherwise report again.
#define OPBUILD_CUDA_CHECK(...)                                                                   \
  do {                                                                                            \
    if (const cudaError_t opbuild_status = (__VA_ARGS__)) {                                       \
      cudaGetLastError();                                                                         \
      ::opbuild::Error::raise("KernelError", "%s (%s) in %s", cudaGetErrorString(opbuild_status), \
                              cudaGetErrorName(opbuild_status), #__VA_ARGS__);                    \
    }                                                                                             \
  } while (0)
