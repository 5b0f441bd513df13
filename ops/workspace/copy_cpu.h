// Row copies on torch's threads.
#pragma once

#include <opbuild/op.h>
#include <opbuild/parallel.h>

#include <cstring>

#include "rows.h"

namespace opbuild::workspace {

// Below this many bytes a thread costs more than it saves.
constexpr int64_t kBytesPerThread = 1 << 16;

// The rows of a tensor's last four dimensions, at index `plane` of the one before them.
inline Rows rows_of(const Tensor& x, int64_t plane = 0) {
  OPBUILD_CHECK(x.stride(-1) == 1 || x.size(-1) < 2 || x.numel() == 0,
                "a tensor's last dimension has gaps. Call .contiguous() on it.");
  const int64_t item = x.element_size();
  const auto bytes = [&](int axis) { return x.size(axis) > 1 ? x.stride(axis) * item : 0; };
  char* data = static_cast<char*>(const_cast<void*>(x.data_ptr()));
  return {plane ? data + plane * bytes(-5) : data, bytes(-4), bytes(-3), bytes(-2)};
}

inline Place place_in(const Tensor& block, int64_t tokens, int64_t end,
                      const std::optional<Tensor>& counter) {
  OPBUILD_CHECK(block.dim() == 5 && block.size(0) == 2,
                "a cache block must be [2, batch, heads, tokens, head size].");
  OPBUILD_CHECK(!counter || counter->numel() == 1, "the counter must hold one integer.");
  const Place place{end, tokens, block.size(3), counter ? counter->data<int64_t>() : nullptr};
  OPBUILD_CHECK(counter || place.first_row() >= 0, "the tokens do not fit in the cache block.");
  return place;
}

inline Copy copy_between(const Tensor& from, const Tensor& to, int64_t plane = 0) {
  OPBUILD_CHECK(from.dim() == 4 && from.size(0) <= to.size(-4) && from.size(1) == to.size(-3) &&
                    from.size(3) <= to.size(-1) && from.dtype() == to.dtype() &&
                    from.element_size() == to.element_size(),
                "the source must be [batch, heads, tokens, size], and match its destination.");
  const int64_t item = from.element_size();
  return {rows_of(from), rows_of(to, plane),  from.size(0),      from.size(1),
          from.size(2),  from.size(3) * item, to.size(-1) * item};
}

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

inline void append(MutableTensor block, Tensor key, Tensor value, int64_t end,
                   std::optional<Tensor> counter) {
  const Place place = place_in(block, key.size(2), end, counter);
  OPBUILD_CHECK(value.size(2) == key.size(2), "key and value must have the same tokens.");
  run({{copy_between(key, block, 0), copy_between(value, block, 1)}, 2, place});
}

}  // namespace opbuild::workspace
