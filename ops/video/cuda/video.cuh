// What the video kernels share.
#pragma once

#include "../../spatial/cuda/element.cuh"

namespace video {

using namespace opbuild::device;
using spatial::Element;
using spatial::kWide;
using Wide = spatial::Vec<kWide>;

// [batch, frame, y, x, channel], of which each frame is dense.
struct Frames {
  const Element* data;
  int64_t batch_stride, frame_stride;

  __device__ const Element* at(int batch, int frame) const {
    return data + batch * batch_stride + frame * frame_stride;
  }
};

// What brings a pixel to a root mean square of 1. The floor is that of F.normalize.
__device__ inline float inverse_rms(float squares, int channels) {
  return sqrtf(channels) * rsqrtf(fmaxf(squares, 1e-24f));
}

}  // namespace video
