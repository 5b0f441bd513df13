// A position in a ring of buffers whose mbarriers change parity with each lap.
#pragma once

#include "../device/math.cuh"

namespace opbuild::sm90 {

template <int Stages>
struct Ring {
  static constexpr bool kWraps = (Stages & (Stages - 1)) == 0;  // A counter's bits will do.
  uint32_t position = 0, lap = 0;

  OPBUILD_DEVICE int stage() const { return kWraps ? position % Stages : position; }
  OPBUILD_DEVICE uint32_t parity() const { return kWraps ? position / Stages % 2 : lap; }
  OPBUILD_DEVICE void advance() {
    if (++position == Stages && !kWraps) position = 0, lap ^= 1;
  }
};

}  // namespace opbuild::sm90
