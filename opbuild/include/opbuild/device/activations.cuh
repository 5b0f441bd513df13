// Activations in fp32, from the special function unit's exponential and reciprocal.
#pragma once

#include "math.cuh"

namespace opbuild::device {

// SiLU at slope 1, CLIP's quick GELU at 1.702.
OPBUILD_DEVICE float swish(float x, float slope = 1.f) {
  return x * rcp(1.f + ex2(-1.4426950408889634f * slope * x));
}

// 0.5 x (1 + tanh(u)) is x sigmoid(2u), which keeps its precision in the negative tail.
OPBUILD_DEVICE float gelu_tanh(float x) {
  return x * rcp(1.f + ex2(x * (-2.3022081986f - 0.1029432397f * x * x)));
}

}  // namespace opbuild::device
