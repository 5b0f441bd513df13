// The workspace's kernels on CUDA, and its watch on the graphs that record a block's address.
#include <mutex>
#include <vector>

#include "copy_cuda.cuh"

using namespace opbuild;

namespace {

struct Captures {
  std::mutex lock;
  std::vector<uint64_t> finished;
};

// Never destroyed: the driver may report a graph while the process exits.
Captures& captures = *new Captures;

// Runs on a thread of the driver's, where neither CUDA nor Python may be called.
void CUDART_CB on_graphs_destroyed(void* capture) {
  const std::lock_guard<std::mutex> guard(captures.lock);
  captures.finished.push_back(reinterpret_cast<uintptr_t>(capture));
}

}  // namespace

// Gives the graph being captured a user object. Its clones and executables share that object, and
// CUDA destroys it once they are all destroyed and their last launches have finished.
std::optional<uint64_t> watch_capture(Tensor) {
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  OPBUILD_CUDA_CHECK(cudaStreamGetCaptureInfo(current_stream(), &status, &capture, &graph));
  OPBUILD_CHECK(status == cudaStreamCaptureStatusActive,
                "this device's stream is not being captured, or its capture has failed. Capture "
                "on the device that holds the cache.");
  // One object is enough, though a second one would do no harm.
  static thread_local std::optional<uint64_t> watched;
  if (watched == capture) return capture;
  cudaUserObject_t object;
  OPBUILD_CUDA_CHECK(cudaUserObjectCreate(&object, reinterpret_cast<void*>(capture),
                                          on_graphs_destroyed, 1, cudaUserObjectNoDestructorSync));
  OPBUILD_CUDA_CHECK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  return watched = capture;
}

std::optional<uint64_t> pop_finished_capture() {
  const std::lock_guard<std::mutex> guard(captures.lock);
  if (captures.finished.empty()) return {};
  const uint64_t capture = captures.finished.back();
  captures.finished.pop_back();
  return capture;
}

OPBUILD_EXPORT_AS(append, workspace::append);
OPBUILD_EXPORT(watch_capture);
OPBUILD_EXPORT(pop_finished_capture);
