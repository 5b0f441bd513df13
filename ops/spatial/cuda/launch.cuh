// The host's side of a launch: tensors to pointers, and the attributes that overlap.cuh relies on.
#pragma once

#include <cuda_runtime.h>
#include <opbuild/op.h>

#include "element.cuh"
#include "overlap.cuh"

namespace spatial {

using MaybeTensor = std::optional<opbuild::Tensor>;

inline Element* elements(const opbuild::Tensor& tensor) { return const_cast<Element*>(tensor.data<Element>()); }
inline Element* elements(const opbuild::MutableTensor& tensor) { return tensor.data<Element>(); }

template <class AnyTensor>
Element* elements(const std::optional<AnyTensor>& tensor) {
  return tensor ? elements(*tensor) : nullptr;
}

struct Grid {
  int64_t blocks;
  int threads;
  int cluster = 1;
  int shared_bytes = 0;
};

// Asks of the code that will run, not of the device: PTX built for an older GPU has no wait in it.
template <auto Kernel>
bool has_hopper_code() {
  static int versions[64];
  int device = 0;
  OPBUILD_CUDA_CHECK(cudaGetDevice(&device));
  if (device < 64 && versions[device]) return versions[device] >= 90;
  cudaFuncAttributes attributes;
  OPBUILD_CUDA_CHECK(cudaFuncGetAttributes(&attributes, Kernel));
  if (device < 64) versions[device] = attributes.ptxVersion;
  return attributes.ptxVersion >= 90;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), bool overlap, const Grid& grid, const Arguments&... arguments) {
  OPBUILD_CHECK(grid.blocks <= INT32_MAX, "the tensor is too large for one launch");
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = opbuild::current_stream();
  config.attrs = attributes;
  config.numAttrs = grid.cluster > 1 ? 2 : overlap;
  OPBUILD_CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <auto Kernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  launch(Kernel, has_hopper_code<Kernel>(), grid, arguments...);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace spatial
