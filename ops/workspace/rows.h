// Strided copies between [batch, heads, tokens, size] tensors whose last dimension is dense.
// Such a copy appends to a KV cache, and splits heads. It moves bytes, so it serves every dtype.
#pragma once

#include <opbuild/op.h>

#ifdef __CUDACC__
#define OPBUILD_EVERYWHERE __host__ __device__ __forceinline__
#else
#define OPBUILD_EVERYWHERE inline
#endif

namespace opbuild::workspace {

// Where the rows lie. Strides are in bytes.
struct Rows {
  char* data;
  int64_t batch, head, token;

  OPBUILD_EVERYWHERE char* at(int64_t b, int64_t h, int64_t t) const {
    return data + b * batch + h * head + t * token;
  }
  // A power of two divides every row's address if it divides this.
  uint64_t address_bits() const { return reinterpret_cast<uintptr_t>(data) | batch | head | token; }
};

// The rows of a tensor's last four dimensions, at index `plane` of the one before them.
inline Rows rows_of(const Tensor& x, int64_t plane = 0) {
  OPBUILD_CHECK(x.stride(-1) == 1 || x.size(-1) < 2 || x.numel() == 0,
                "a tensor's last dimension has gaps. Call .contiguous() on it.");
  const int64_t item = x.element_size();
  const auto bytes = [&](int axis) { return x.size(axis) > 1 ? x.stride(axis) * item : 0; };
  char* data = static_cast<char*>(const_cast<void*>(x.data_ptr()));
  return {plane ? data + plane * bytes(-5) : data, bytes(-4), bytes(-3), bytes(-2)};
}

// Where new tokens go: just before row `end`, which a counter on the device overrides.
struct Place {
  int64_t end, tokens, capacity;
  const int64_t* counter;

  // Negative if they do not fit. A replayed graph cannot raise, so the kernel must look.
  OPBUILD_EVERYWHERE int64_t first_row() const {
    const int64_t last = counter ? *counter : end;
    return last < tokens || last > capacity ? -1 : last - tokens;
  }
};

inline Place place_in(const Tensor& block, int64_t tokens, int64_t end,
                      const std::optional<Tensor>& counter) {
  OPBUILD_CHECK(block.dim() == 5 && block.size(0) == 2,
                "a cache block must be [2, batch, heads, tokens, head size].");
  OPBUILD_CHECK(!counter || counter->numel() == 1, "the counter must hold one integer.");
  const Place place{end, tokens, block.size(3), counter ? counter->data<int64_t>() : nullptr};
  OPBUILD_CHECK(counter || place.first_row() >= 0, "the tokens do not fit in the cache block.");
  return place;
}

// Each row takes `read` bytes from its source, and zeros up to `written` bytes.
struct Copy {
  Rows from, to;
  int64_t batch, heads, tokens, read, written;

  OPBUILD_EVERYWHERE int64_t rows() const { return batch * heads * tokens; }
};

inline Copy copy_between(const Tensor& from, const Tensor& to, int64_t plane = 0) {
  OPBUILD_CHECK(from.dim() == 4 && from.size(0) <= to.size(-4) && from.size(1) == to.size(-3) &&
                    from.size(3) <= to.size(-1) && from.dtype() == to.dtype() &&
                    from.element_size() == to.element_size(),
                "the source must be [batch, heads, tokens, size], and match its destination.");
  const int64_t item = from.element_size();
  return {rows_of(from), rows_of(to, plane),  from.size(0),      from.size(1),
          from.size(2),  from.size(3) * item, to.size(-1) * item};
}

// The copies of one launch. The default place is row 0.
struct Copies {
  Copy items[3];
  int count;
  Place place{};
};

// Each device defines this.
inline void run(const Copies& copies);

inline void append(MutableTensor block, Tensor key, Tensor value, int64_t end,
                   std::optional<Tensor> counter) {
  const Place place = place_in(block, key.size(2), end, counter);
  OPBUILD_CHECK(value.size(2) == key.size(2), "key and value must have the same tokens.");
  run({{copy_between(key, block, 0), copy_between(value, block, 1)}, 2, place});
}

}  // namespace opbuild::workspace
