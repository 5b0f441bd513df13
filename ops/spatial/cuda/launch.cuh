// The host's side of a launch: tensors to pointers, and whether a kernel may overlap the one ahead.
#pragma once

#include <opbuild/device/launch.cuh>

#include <atomic>

#include "element.cuh"

namespace spatial {

using opbuild::device::launch;
using MaybeTensor = std::optional<opbuild::Tensor>;

inline Element* elements(const opbuild::Tensor& tensor) { return const_cast<Element*>(tensor.data<Element>()); }
inline Element* elements(const opbuild::MutableTensor& tensor) { return tensor.data<Element>(); }

template <class AnyTensor>
Element* elements(const std::optional<AnyTensor>& tensor) {
  return tensor ? elements(*tensor) : nullptr;
}

// Asks of the code that will run, not of the device: PTX built for an older GPU has no wait in it.
template <auto Kernel>
bool has_hopper_code() {
  static std::atomic<int> versions[64];
  int device = 0;
  OPBUILD_CUDA_CHECK(cudaGetDevice(&device));
  if (device < 64 && versions[device]) return versions[device] >= 90;
  cudaFuncAttributes attributes;
  OPBUILD_CUDA_CHECK(cudaFuncGetAttributes(&attributes, Kernel));
  if (device < 64) versions[device] = attributes.ptxVersion;
  return attributes.ptxVersion >= 90;
}

template <auto Kernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  launch(Kernel, has_hopper_code<Kernel>(), grid, arguments...);
}

}  // namespace spatial
