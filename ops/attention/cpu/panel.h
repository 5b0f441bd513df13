// A panel: a few vectors of rows, one row in each lane. Its arrays are all [index][row], so that
// softmax never looks across lanes.
#pragma once

#include "task.h"

namespace attention {

// The widest panel whose register tile fits the processor.
constexpr int kPanelVectors = kLanes == 4 ? 2 : 3;
constexpr int kPanelRows = kPanelVectors * kLanes;

struct Panel {
  const Row* rows;
  int row_count;
  int width;  // Rows, rounded up to whole vectors.
  int slot;   // The row at which its part of a task's arrays begins.
  bool started;
};

// Memory that will be needed soon. The GEMMs ask for a little of it before each tile: all at
// once, it would fill the processor's queue of misses and stall them.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0; }
  void add(const void* data, int bytes) {
    const char* begin = static_cast<const char*>(data);
    spans_[count_++] = {begin, begin + bytes};
  }
  void spread_over(int tiles) { rate_ = ceil_div(count_, tiles); }

  INLINE void fetch_some() {
    for (const int end = std::min(next_ + rate_, count_); next_ < end; ++next_) {
      const Span span = spans_[next_];
      for (const char* at = span.begin - uintptr_t(span.begin) % 64; at < span.end; at += 64) {
        __builtin_prefetch(at, 0, 2);
      }
    }
  }

 private:
  struct Span {
    const char *begin, *end;
  };
  Span spans_[4 * kPanelRows];
  int count_ = 0, next_ = 0, rate_ = 0;
};

// Turns scores into weights and updates `peak` and `total`; `decay` rescales the earlier sums.
template <int Vectors>
__attribute__((noinline)) void soften(float* scores, int key_count, float* peak, float* total,
                                      float* decay) {
  constexpr int kWidth = Vectors * kLanes;
  float* const end = scores + key_count * kWidth;
  Vec offset[Vectors], sum[Vectors] = {};
  UNROLL for (int c = 0; c < Vectors; ++c) offset[c] = load(peak + c * kLanes);
  for (const float* line = scores; line != end; line += kWidth) {
    UNROLL for (int c = 0; c < Vectors; ++c) offset[c] = larger(load(line + c * kLanes), offset[c]);
  }
  UNROLL for (int c = 0; c < Vectors; ++c) {
    const Vec before = load(peak + c * kLanes);
    store(peak + c * kLanes, offset[c]);
    offset[c] = offset_for(offset[c]);
    store(decay + c * kLanes, exp_nonpositive(before - offset[c]));
  }
  for (float* line = scores; line != end; line += kWidth) {
    UNROLL for (int c = 0; c < Vectors; ++c) {
      const Vec weight = exp_nonpositive(load(line + c * kLanes) - offset[c]);
      store(line + c * kLanes, weight);
      sum[c] += weight;
    }
  }
  UNROLL for (int c = 0; c < Vectors; ++c) {
    store(total + c * kLanes,
          multiply_add(load(total + c * kLanes), load(decay + c * kLanes), sum[c]));
  }
}

// to[e][r] = factor * (rows[r].*field)[first + e], for e below `length` rounded up to a vector.
template <class T>
void pack_columns(const Row* rows, int width, const char* Row::* field, int64_t step, int64_t first,
                  int length, float factor, float* to) {
  for (int r = 0; r < width; r += kLanes) {
    for (int e = 0; e < length; e += kLanes) {
      Vec x[kLanes];
      if (step == 1 && e + kLanes <= length) {
        UNROLL for (int i = 0; i < kLanes; ++i) {
          x[i] = load(reinterpret_cast<const T*>(rows[r + i].*field) + first + e);
        }
      } else {
        Vec few[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const T* row = reinterpret_cast<const T*>(rows[r + i].*field);
          few[i] = gather(row + (first + e) * step, step, length - e);
        }
        UNROLL for (int i = 0; i < kLanes; ++i) x[i] = few[i];
      }
      transpose(x);
      UNROLL for (int i = 0; i < kLanes; ++i) store(to + (e + i) * width + r, x[i] * factor);
    }
  }
}

// scores[key][row] = the mask, for `keys` keys from `first` on.
__attribute__((noinline)) inline void write_bias(const View& view, const Row* rows, int width,
                                                 int64_t first, int keys, float* scores) {
  const auto differs = [&](const Row& row) { return row.mask != rows[0].mask; };
  const bool uniform = std::none_of(rows, rows + width, differs);
  with_mask_type(view.dtype, [&](auto type) {
    using T = decltype(type);
    if (!uniform) {
      return pack_columns<T>(rows, width, &Row::mask, view.step, first, keys, 1.0f, scores);
    }
    const T* mask = reinterpret_cast<const T*>(rows[0].mask) + first * view.step;
    for (int j = 0; j < keys; ++j) {
      const Vec bias = splat(mask[j * view.step]);
      for (int r = 0; r < width; r += kLanes) store(scores + j * width + r, bias);
    }
  });
}

// Sets to -inf the scores of keys outside each row's band.
__attribute__((noinline)) inline void hide_outside_band(const Row* rows, int width, int64_t first,
                                                        int keys, float* scores) {
  for (int r = 0; r < width; r += kLanes) {
    if (rows[r + kLanes - 1].key_begin <= first && first + keys <= rows[r].key_end) continue;
    Vec begins = {}, ends = {};
    for (int i = 0; i < kLanes; ++i) {
      begins[i] = std::clamp<int64_t>(rows[r + i].key_begin - first, 0, keys);
      ends[i] = std::clamp<int64_t>(rows[r + i].key_end - first, 0, keys);
    }
    const int early = begins[kLanes - 1];
    for (int j = 0; j < early; ++j) {
      float* line = scores + j * width + r;
      store(line, splat(j) >= begins ? load(line) : splat(-kInfinity));
    }
    for (int j = ends[0]; j < keys; ++j) {
      float* line = scores + j * width + r;
      store(line, splat(j) < ends ? load(line) : splat(-kInfinity));
    }
  }
}

// Calls `visit(index, row, factor)` with dropout's factor for each vector of [key][row].
template <class Visit>
INLINE void for_dropout(const Problem& p, const Row* rows, int width, int64_t first, int keys,
                        Visit visit) {
  for (int r = 0; r < width; r += kLanes) {
    Bits counter = {}, salt = {};
    for (int i = 0; i < kLanes; ++i) counter[i] = rows[r + i].counter, salt[i] = rows[r + i].salt;
    counter += uint32_t(first) * DropoutBits::kKeyStep;
    for (int j = 0; j < keys; ++j, counter += DropoutBits::kKeyStep) {
      visit(j * width + r, r, dropout_factor(p, counter, salt));
    }
  }
}

// rows[r].out[e] = sums[e][r] / total[r].
template <class T>
void unpack_columns(const float* sums, const float* total, int width, int length, const Row* rows,
                    int row_count) {
  for (int r = 0; r < width; r += kLanes) {
    const Vec factor = normaliser(load(total + r));
    for (int e = 0; e < length; e += kLanes) {
      Vec x[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) x[i] = load(sums + (e + i) * width + r) * factor;
      transpose(x);
      if (r + kLanes <= row_count && e + kLanes <= length) {
        UNROLL for (int i = 0; i < kLanes; ++i)
            store(reinterpret_cast<T*>(rows[r + i].out) + e, x[i]);
        continue;
      }
      Vec few[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) few[i] = x[i];
      for (int i = 0; i < std::min(kLanes, row_count - r); ++i) {
        store_part(reinterpret_cast<T*>(rows[r + i].out), e, length, few[i]);
      }
    }
  }
}

}  // namespace attention
