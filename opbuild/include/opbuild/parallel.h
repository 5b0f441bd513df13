// CPU loops on torch's OpenMP threads. Without OpenMP they run on the calling thread.
#pragma once

#include "op.h"
#ifdef _OPENMP
#include <omp.h>
#endif

namespace opbuild {

#ifdef __CUDA_ARCH__
int num_threads();
#else
namespace detail {
[[maybe_unused]] static const bool threads_requested = (wants_threads = true);
}

// torch.get_num_threads() as it was when the call began; 1 inside a parallel loop.
inline int num_threads() {
#ifdef _OPENMP
  if (detail::current_call && !omp_in_parallel()) return detail::current_call->threads;
#endif
  return 1;
}
#endif

// Calls body(begin, end) on disjoint ranges that cover [0, count), at most one for each thread
// and for each `grain` items. An exception from any of them reaches the caller.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const int64_t most = grain > 1 ? (count + grain - 1) / grain : count;
  const int threads = num_threads();
  if (most == 1 || threads == 1) return static_cast<void>(body(int64_t{0}, count));
#ifdef _OPENMP
  std::exception_ptr failure;
  // Always the whole team: libgomp ends and restarts threads when its size changes.
#pragma omp parallel num_threads(threads)
  {
    const int64_t team = omp_get_num_threads(), parts = most < team ? most : team;
    const int64_t i = omp_get_thread_num(), size = count / parts, longer = count % parts;
    const int64_t begin = i * size + (i < longer ? i : longer);
    try {
      if (i < parts) body(begin, begin + size + (i < longer));
    } catch (...) {
#pragma omp critical(opbuild_failure)
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
#endif
}

}  // namespace opbuild
