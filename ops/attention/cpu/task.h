// A call of attention, and the piece of it that one thread does at a time.
//
// The query heads that share a key head are taken together. Their queries are the *rows* of that
// key head, ordered by position and then by head, so neighbouring rows end at the same causal
// limit.
#pragma once

#include <vector>

#include "../dropout.h"
#include "elements.h"

namespace attention {

using opbuild::attention::DropoutBits;

constexpr int kMaxHeadDim = 512;
constexpr int64_t kUnbounded = int64_t(1) << 60;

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

// protocol.py says what the options mean. A packed sequence is a problem of its own.
struct Problem {
  View q, k, v, mask, out, lse;  // The data of the mask and of lse may be null.
  int64_t batch, kv_heads, group, q_len, kv_len;
  int head_dim, value_dim;
  float scale;
  bool lower_right = false;
  int64_t left = kUnbounded, right = kUnbounded;
  float softcap = 0;  // Zero for none.
  const float* sinks = nullptr;
  const int32_t* seed = nullptr;
  uint32_t dropout_threshold = 0;
  float dropout_scale = 1;
  int64_t sequence = 0, first_query = 0, first_key = 0;  // Its place among packed ones.

  int64_t rows() const { return group * q_len; }
  int64_t shift() const { return lower_right ? kv_len - q_len : 0; }
  // Whether late rows see many more keys than early ones.
  bool triangular() const { return right == 0 && left >= q_len && shift() < q_len; }
  // How many keys its queries see between them, at most.
  int64_t reach() const {
    return std::min(kv_len, q_len + std::min(left, lower_right ? kv_len : 0) + right);
  }
};

struct Row {
  const char* query;
  const char* mask;  // At key 0.
  char* out;
  int64_t key_begin, key_end;  // Other keys are outside its band. Neither falls from row to row.
  uint32_t counter, salt;      // For dropout, at key 0.
};

// Calls `visit(r, head, position)` for `count` rows of a key head from `first` on.
template <class Visit>
INLINE void for_rows(const Problem& p, int64_t kv_head, int64_t first, int count, Visit visit) {
  int64_t position = first / p.group, member = first % p.group;
  for (int r = 0; r < count; ++r) {
    visit(r, kv_head * p.group + member, position);
    if (++member == p.group) member = 0, ++position;
  }
}

// Describes those rows, and pads them to whole vectors with copies of the last.
inline void fill_rows(const Problem& p, int64_t b, int64_t kv_head, int64_t first, int count,
                      Row* rows) {
  const int64_t shift = p.shift();
  for_rows(p, kv_head, first, count, [&](int r, int64_t h, int64_t i) {
    rows[r] = {p.q.at(b, h, i),
               p.mask.at(b, h, i),
               p.out.at(b, h, i),
               std::clamp<int64_t>(i + shift - p.left, 0, p.kv_len),
               std::clamp<int64_t>(i + shift + p.right + 1, 0, p.kv_len),
               0,
               0};
    if (!p.seed) return;
    const auto bits = DropoutBits::of(p.seed, (p.sequence + b) * p.kv_heads * p.group + h);
    rows[r].counter = bits.counter(i, 0), rows[r].salt = bits.salt;
  });
  std::fill(rows + count, rows + round_up(count, kLanes), rows[count - 1]);
}

// What dropout multiplies weights by.
INLINE Vec dropout_factor(const Problem& p, Bits counter, Bits salt) {
  return DropoutBits::mix(counter, salt) >= p.dropout_threshold ? splat(p.dropout_scale) : Vec{};
}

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
  Weight* weights;  // One a row: from its sink, or empty, and then after this task's keys.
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

  float* take(int64_t floats) {
    float* piece = lines_[used_].floats;
    used_ += ceil_div<int64_t>(floats, 16);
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
