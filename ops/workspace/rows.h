// Strided copies between [batch, heads, tokens, size] tensors whose last dimension is dense.
// Such a copy appends to a KV cache, and splits heads. It moves bytes, so it serves every dtype.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OPBUILD_EVERYWHERE __device__ __forceinline__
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
};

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

// Each row takes `read` bytes from its source, and zeros up to `written` bytes.
struct Copy {
  Rows from, to;
  int64_t batch, heads, tokens, read, written;

  OPBUILD_EVERYWHERE int64_t rows() const { return batch * heads * tokens; }
};

// The copies of one launch. The default place is row 0.
struct Copies {
  Copy items[3];
  int count;
  Place place;
};

}  // namespace opbuild::workspace
