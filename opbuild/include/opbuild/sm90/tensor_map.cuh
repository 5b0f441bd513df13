// The host's side of TMA: tensor maps, without linking to the driver.
#pragma once

#include <cuda.h>

#include "../op.h"

namespace opbuild::sm90 {

// A tiled map of 16-bit elements, which reads zeros outside the tensor. Sizes run innermost first
// and strides are in bytes. A box's rows are 32, 64 or 128 bytes, and are swizzled by that span.
template <int kRank>
CUtensorMap tensor_map(const void* base, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank],
                       const cuuint32_t (&steps)[kRank], CUtensorMapL2promotion promotion) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION < 12050
    OPBUILD_CUDA_CHECK(
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#else
    OPBUILD_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                        cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const auto swizzle = box[0] == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(base), sizes,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // This is the thread's first use of the GPU.
    int device = 0;
    OPBUILD_CUDA_CHECK(cudaGetDevice(&device));
    OPBUILD_CUDA_CHECK(cudaSetDevice(device));
    result = attempt();
  }
  OPBUILD_CHECK(result == CUDA_SUCCESS,
                "TMA cannot address this tensor (driver error %d); make it contiguous",
                int(result));
  return map;
}

}  // namespace opbuild::sm90
