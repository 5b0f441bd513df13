// The host's side of a launch with clusters and programmatic dependent launch (PDL).
#pragma once

#include <cuda_runtime.h>

#include "../op.h"

namespace opbuild::device {

struct Grid {
  int64_t blocks;
  int threads;
  int cluster = 1;
  int shared_bytes = 0;
};

// With `pdl`, which a cluster implies, the kernel may start before the one ahead of it has ended,
// and must run griddepcontrol.wait before it touches global memory.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), bool pdl, const Grid& grid,
            const Arguments&... arguments) {
  OPBUILD_CHECK(grid.blocks <= INT32_MAX, "the tensor is too large for one launch");
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
      current_stream(),  attributes,         grid.cluster > 1 ? 2u : pdl};
  OPBUILD_CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace opbuild::device
