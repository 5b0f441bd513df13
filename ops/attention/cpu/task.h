// A call of attention, and the piece of it that one thread does at a time.
//
// The query heads that share a key head are taken together. Their queries are the *rows* of that
// key head, ordered by position and then by head, so neighbouring rows end at the same causal
// limit.
#pragma once

#include <vector>

#include "elements.h"

namespace attention {

// A tensor of [batch, heads, positions, elements].
struct View {
  char* data = nullptr;
  DType dtype = DType::Float32;
  int64_t batch = 0, head = 0, position = 0;  // Strides in bytes.
  int64_t step = 0;                           // The last stride, in elements.
  int64_t element_size = 0;

  char* at(int64_t b, int64_t h, int64_t i) const {
    return data + b * batch + h * head + i * position;
  }
};

struct Problem {
  View q, k, v, mask, out;  // mask.data is null without a mask.
  int64_t batch, kv_heads, group, q_len, kv_len;
  int head_dim, value_dim;
  bool causal;
  float scale;
};

struct Row {
  const char* query;
  const char* mask;  // At key 0.
  char* out;
  int64_t key_end;  // Keys from here on are hidden by the causal rule.
};

// What softmax knows of a row after some keys: the largest score, and the sum of e^(score - peak).
struct Weight {
  float peak, total;
};

struct Task {
  const Row* rows;  // Padded to whole vectors with copies of the last row.
  int row_count;
  const char *keys, *values;  // At key 0.
  int64_t key_begin, key_end;
  DType out_dtype;
  Weight* weights;  // One a row, when other tasks take the rest of the keys; else null.
};

// The most keys that a kernel takes at a time.
constexpr int kMaxBlock = 256;

// How much of a block of keys a mask leaves for some rows.
struct Visible {
  int keys;     // Those after these are hidden from every row.
  bool biased;  // Whether the mask changes any score among them.
};

inline Visible visible_keys(const View& mask, const Row* rows, int row_count, int64_t first,
                            int keys) {
  if (!mask.data || mask.dtype != DType::Bool || mask.step != 1)
    return {keys, mask.data != nullptr};
  uint8_t any[kMaxBlock] = {}, all[kMaxBlock];
  std::memset(all, 1, sizeof all);
  for (int r = 0; r < row_count; ++r) {
    if (r && rows[r].mask == rows[r - 1].mask) continue;
    const uint8_t* flags = reinterpret_cast<const uint8_t*>(rows[r].mask) + first;
    for (int j = 0; j < keys; ++j) any[j] |= flags[j], all[j] = std::min(all[j], flags[j]);
  }
  while (keys && !any[keys - 1]) --keys;
  return {keys, std::memchr(all, 0, keys) != nullptr};
}

// Hands out cache-aligned pieces of memory that a thread keeps between calls.
class Scratch {
 public:
  // Room for `floats` in all, in up to 16 pieces. Earlier pieces become invalid.
  void reset(size_t floats) {
    const size_t lines = floats / 16 + 16;
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    used_ = 0;
  }

  float* take(int floats) {
    float* piece = lines_[used_].floats;
    used_ += ceil_div(floats, 16);
    return piece;
  }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  std::vector<Line> lines_;
  size_t used_ = 0;
};

// Copies rows of a tensor as floats, each padded with zeros to whole vectors.
// Element e of row j goes to `to[j * row_step + e / 16 * slab_step + e % 16]`.
inline void pack_rows(const View& view, const char* first_row, int rows, int length, float* to,
                      int row_step, int slab_step) {
  with_float_type(view.dtype, [=, step = view.step, position = view.position](auto type) {
    for (int j = 0; j < rows; ++j) {
      const auto* row = reinterpret_cast<const decltype(type)*>(first_row + j * position);
      float* slab = to + j * row_step;
      int e = 0;
      for (; step == 1 && e + 16 <= length; e += 16, slab += slab_step) {
        __builtin_prefetch(reinterpret_cast<const char*>(row + e) + 8 * position);
        UNROLL for (int i = 0; i < 16; i += kLanes) store(slab + i, load(row + e + i));
      }
      for (; e < length; e += kLanes) {
        store(to + j * row_step + e / 16 * slab_step + e % 16, load_part(row, step, e, length));
      }
    }
  });
}

// The inner loop of every GEMM: `sums[r][c] = Σ_i a[r * a_row + i * a_step] * b[i * b_step][c]`,
// with the scalars of `a` broadcast and the sums in registers.
template <int Rows, int Columns, class T>
INLINE void multiply(const float* a, int64_t a_row, int64_t a_step, const T* b, int64_t b_step,
                     int depth, Vec (&sums)[Rows][Columns]) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] = Vec{};
  }
  do {
    Vec line[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) line[c] = load(b + c * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(a[r * a_row]);
      UNROLL for (int c = 0; c < Columns; ++c) sums[r][c] =
          multiply_add(factor, line[c], sums[r][c]);
    }
    a += a_step, b += b_step;
  } while (--depth);
}

// What to subtract from scores before `exp`. A row that has seen no key yet must not give NaN.
INLINE Vec offset_for(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }

// What turns a weighted sum into the result. A row that saw no key gives zeros.
INLINE Vec normaliser(Vec total) { return total == 0.0f ? Vec{} : 1.0f / total; }

}  // namespace attention
