// Row copies on torch's threads.
#pragma once

#include <opbuild/parallel.h>

#include <cstring>

#include "rows.h"

namespace opbuild::workspace {

// Below this many bytes a thread costs more than it saves.
constexpr int64_t kBytesPerThread = 1 << 16;

inline void run(const Copies& copies) {
  const int64_t first = copies.place.first_row();
  if (first < 0) return;
  for (int i = 0; i < copies.count; ++i) {
    const Copy& copy = copies.items[i];
    if (copy.written == 0) continue;
    parallel_for(copy.rows(), kBytesPerThread / copy.written, [&](int64_t begin, int64_t end) {
      int64_t t = begin % copy.tokens, h = begin / copy.tokens % copy.heads;
      int64_t b = begin / copy.tokens / copy.heads;
      for (int64_t row = begin; row < end; ++row) {
        char* to = copy.to.at(b, h, first + t);
        if (copy.read) std::memmove(to, copy.from.at(b, h, t), copy.read);
        if (copy.written > copy.read) std::memset(to + copy.read, 0, copy.written - copy.read);
        if (++t < copy.tokens) continue;
        t = 0;
        if (++h == copy.heads) h = 0, ++b;
      }
    });
  }
}

}  // namespace opbuild::workspace
