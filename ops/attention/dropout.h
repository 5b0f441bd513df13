// Which weights dropout keeps, for the CPU and for NVRTC. dropout.py defines it.
#pragma once

#include <cstdint>

namespace opbuild::attention {

// The random bits of one head. A weight is kept if they are at least Problem.dropout_threshold.
struct DropoutBits {
  static constexpr uint32_t kHeadStep = 0x9E3779B9u;
  static constexpr uint32_t kQueryStep = 0xC13FA9A9u;
  static constexpr uint32_t kKeyStep = 0x91E10DA5u;

  uint32_t start, salt;

  // `head` is batch * heads + head.
  static DropoutBits of(const int32_t* seed, uint32_t head) {
    return {mix(mix(uint32_t(seed[0]) + head * kHeadStep, 0), 0),
            mix(mix(uint32_t(seed[1]) + head * kHeadStep, 0), 0)};
  }

  // It is linear, so a neighbour's counter is one addition of a constant away.
  uint32_t counter(uint32_t query, uint32_t key) const {
    return start + query * kQueryStep + key * kKeyStep;
  }

  uint32_t operator()(uint32_t counter) const { return mix(counter, salt); }

  // Each is uint32_t, or a vector of them.
  template <class Word, class Salt>
  static Word mix(Word x, Salt salt) {
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    return (x ^ (x >> 15) ^ salt) * 0x846CA68Bu;
  }
};

}  // namespace opbuild::attention
