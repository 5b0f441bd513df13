// Launches that overlap the end of the kernel before them (programmatic dependent launch).
//
// A UNet step is several hundred kernels of a few microseconds, so the gaps between them count.
// Every kernel started by launch() must call await_inputs() before it touches global memory.
#pragma once

#include <cuda_runtime.h>
#include <opbuild/op.h>

#ifndef SPATIAL_EARLY
#define SPATIAL_EARLY 0
#endif
#ifndef SPATIAL_PREFETCH
#define SPATIAL_PREFETCH 4
#endif

namespace spatial {

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
#if SPATIAL_EARLY
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  asm volatile("griddepcontrol.wait;" ::: "memory");
#if !SPATIAL_EARLY
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
}

// Safe before await_inputs(): L2 is coherent, so a later write to the line is still seen.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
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

template <auto Kernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  OPBUILD_CHECK(grid.blocks <= INT32_MAX, "the tensor is too large for one launch");
  if (grid.blocks == 0) return;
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
  config.numAttrs = grid.cluster > 1 ? 2 : has_hopper_code<Kernel>() ? 1 : 0;
  OPBUILD_CUDA_CHECK(cudaLaunchKernelEx(&config, Kernel, arguments...));
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace spatial
