// Attention for a few rows, as in decoding. Bound by the speed of memory.
//
// Too few rows to fill a vector, so the lanes run along the head instead. Keys and values are read
// once, in place, for all the rows that share them, and are converted in registers. Heads that are
// strided or no whole number of vectors go through a packed copy of each block.
#pragma once

#include "task.h"

namespace attention {

constexpr int kDecodeBlock = 128;

// Rows of a block of keys or of values, each a whole number of vectors.
template <class T>
struct Block {
  const T* data;
  int64_t step;
  int length;
};

// Where the next rows come from: asked for while the current ones are multiplied.
struct Upcoming {
  const char *keys, *values;
  int64_t key_step, value_step;
  int key_bytes, value_bytes;

  INLINE void fetch(int j) const {
    for (int at = 0; at < key_bytes; at += 64) __builtin_prefetch(keys + j * key_step + at);
    for (int at = 0; at < value_bytes; at += 64)
      __builtin_prefetch(values + j * value_step + at, 0, 2);
  }
};

// scores[row][key] = queries[row] · keys[key], for whole vectors of keys.
template <int Rows, class T>
__attribute__((noinline)) void dot(const float* queries, Block<T> keys, int key_count,
                                   const Upcoming* upcoming, float* scores) {
  constexpr int kKeys = Rows == 4 && kLanes < 16 ? 2 : 4;
  for (int first = 0; first < key_count; first += kLanes) {
    Vec products[Rows][kLanes];
    for (int i = 0; i < kLanes; i += kKeys) {
      const T* key[kKeys];
      UNROLL for (int j = 0; j < kKeys; ++j) {
        key[j] = keys.data + std::min(first + i + j, key_count - 1) * keys.step;
        if (upcoming) upcoming->fetch(first + i + j);
      }
      Vec sums[Rows][kKeys] = {};
      for (int d = 0; d < keys.length; d += kLanes) {
        UNROLL for (int j = 0; j < kKeys; ++j) {
          const Vec x = load(key[j] + d);
          UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r][j] = multiply_add(load(queries + r * keys.length + d), x, sums[r][j]);
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int j = 0; j < kKeys; ++j) products[r][i + j] = sums[r][j];
      }
    }
    for (int r = 0; r < Rows; ++r) store(scores + r * kDecodeBlock + first, sum_each(products[r]));
  }
}

// out[row] = out[row] * decay[row] + Σ_key weights[row][key] * values[key], from element `d` on.
template <int Rows, int Vectors, class T>
__attribute__((noinline)) void blend(const float* weights, Block<T> values, int key_count,
                                     const float* decay, int d, float* out) {
  for (; d + Vectors * kLanes <= values.length; d += Vectors * kLanes) {
    Vec sums[Rows][Vectors];
    multiply(weights, kDecodeBlock, 1, values.data + d, values.step, key_count, sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < Vectors; ++c) {
        float* to = out + r * values.length + d + c * kLanes;
        store(to, multiply_add(load(to), splat(decay[r]), sums[r][c]));
      }
    }
  }
  if constexpr (Vectors > 1) {
    if (d < values.length) blend<Rows, Vectors / 2>(weights, values, key_count, decay, d, out);
  }
}

class DecodeKernel {
 public:
  // With more rows than this, panels are faster.
  static constexpr int kMaxRows = kLanes == 16 ? 12 : kLanes;

  DecodeKernel(const Problem& problem, const Task& task, Scratch& scratch)
      : p_(problem),
        task_(task),
        head_room_(round_up(p_.head_dim, kLanes)),
        value_room_(round_up(p_.value_dim, kLanes)),
        in_place_(p_.k.step == 1 && p_.v.step == 1 && head_room_ == p_.head_dim &&
                  value_room_ == p_.value_dim) {
    const int copied = in_place_ ? 0 : kDecodeBlock;
    scratch.reset((head_room_ + value_room_) * (task.row_count + copied) + 4 * kDecodeBlock);
    queries_ = scratch.take(task.row_count * head_room_);
    sums_ = scratch.take(task.row_count * value_room_);
    keys_ = scratch.take(copied * head_room_);
    values_ = scratch.take(copied * value_room_);
    scores_ = scratch.take(4 * kDecodeBlock);
  }

  void run() {
    start();
    for (int64_t key = task_.key_begin; key < task_.key_end; key += kDecodeBlock) {
      const int keys = std::min<int64_t>(kDecodeBlock, task_.key_end - key);
      const Visible seen = visible_keys(p_.mask, task_.rows, task_.row_count, key, keys);
      if (seen.keys) attend_block(key, seen);
    }
    finish();
  }

 private:
  static constexpr int kKeysAhead = 8;

  void start() {
    for (int r = 0; r < task_.row_count; ++r) {
      pack_rows(p_.q, task_.rows[r].query, 1, p_.head_dim, queries_ + r * head_room_, 0, 16);
    }
    for (float* q = queries_; q != queries_ + task_.row_count * head_room_; q += kLanes) {
      store(q, load(q) * p_.scale);
    }
    std::fill_n(sums_, task_.row_count * value_room_, 0.0f);
  }

  void attend_block(int64_t key, Visible seen) {
    const char* keys = task_.keys + key * p_.k.position;
    const char* values = task_.values + key * p_.v.position;
    if (!in_place_) {
      pack_rows(p_.k, keys, seen.keys, p_.head_dim, keys_, head_room_, 16);
      pack_rows(p_.v, values, seen.keys, p_.value_dim, values_, value_room_, 16);
      return attend<4, float>(0, {keys_, head_room_, head_room_},
                              {values_, value_room_, value_room_}, key, seen, nullptr);
    }
    with_float_type(p_.k.dtype, [&](auto type) {
      using T = decltype(type);
      constexpr int kSize = sizeof(T);
      const Upcoming upcoming{keys + kKeysAhead * p_.k.position,
                              values,
                              p_.k.position,
                              p_.v.position,
                              p_.head_dim * kSize,
                              p_.value_dim * kSize};
      attend<4, T>(0, {reinterpret_cast<const T*>(keys), p_.k.position / kSize, head_room_},
                   {reinterpret_cast<const T*>(values), p_.v.position / kSize, value_room_}, key,
                   seen, &upcoming);
    });
  }

  // The rows from `row` on, four, two or one at a time.
  template <int Rows, class T>
  void attend(int row, Block<T> keys, Block<T> values, int64_t key, Visible seen,
              const Upcoming* upcoming) {
    for (; row + Rows <= task_.row_count; row += Rows) {
      dot<Rows>(queries_ + row * head_room_, keys, seen.keys, row ? nullptr : upcoming, scores_);
      float decay[Rows];
      for (int r = 0; r < Rows; ++r)
        decay[r] = soften(row + r, key, seen, scores_ + r * kDecodeBlock);
      constexpr int kVectors = std::min(8, (kLanes == 16 ? 16 : 8) / Rows);
      blend<Rows, kVectors>(scores_, values, seen.keys, decay, 0, sums_ + row * value_room_);
    }
    if constexpr (Rows > 1) attend<Rows / 2>(row, keys, values, key, seen, upcoming);
  }

  // Turns a row's scores into weights, and gives the factor for its earlier sums.
  __attribute__((noinline)) float soften(int r, int64_t key, Visible seen, float* scores) {
    const Row& row = task_.rows[r];
    const int room = round_up(seen.keys, kLanes);
    for (int j = 0; p_.softcap && j < room; j += kLanes) {
      store(scores + j, tanh(load(scores + j) * (1 / p_.softcap)) * p_.softcap);
    }
    if (seen.biased) {
      with_mask_type(p_.mask.dtype, [&](auto type) {
        const auto* mask = reinterpret_cast<const decltype(type)*>(row.mask) + key * p_.mask.step;
        for (int j = 0; j < room; j += kLanes) {
          store(scores + j, load(scores + j) + load_part(mask, p_.mask.step, j, seen.keys));
        }
      });
    }
    std::fill_n(scores, std::clamp<int64_t>(row.key_begin - key, 0, room), -kInfinity);
    std::fill(scores + std::clamp<int64_t>(row.key_end - key, 0, seen.keys), scores + room,
              -kInfinity);
    Weight& weight = task_.weights[r];
    Vec peak = splat(weight.peak), sum = {};
    for (int j = 0; j < room; j += kLanes) peak = larger(load(scores + j), peak);
    peak = across(peak, [](Vec a, Vec b) { return larger(a, b); });
    const Vec offset = offset_for(peak);
    for (int j = 0; j < room; j += kLanes) {
      const Vec x = exp_nonpositive(load(scores + j) - offset);
      store(scores + j, x);
      sum += x;
    }
    if (p_.seed) drop(row, key, room, scores);
    const float decay = exp_nonpositive(weight.peak - offset)[0];
    weight = {peak[0], weight.total * decay + across(sum, [](Vec a, Vec b) { return a + b; })[0]};
    return decay;
  }

  void drop(const Row& row, int64_t key, int room, float* weights) const {
    Bits counter = {};
    for (int i = 0; i < kLanes; ++i) counter[i] = row.counter + (key + i) * DropoutBits::kKeyStep;
    for (int j = 0; j < room; j += kLanes, counter += kLanes * DropoutBits::kKeyStep) {
      store(weights + j, load(weights + j) * dropout_factor(p_, counter, Bits{} + row.salt));
    }
  }

  void finish() {
    with_float_type(task_.out_dtype, [&](auto type) {
      for (int r = 0; r < task_.row_count; ++r) {
        const Vec factor = normaliser(splat(task_.weights[r].total));
        auto* out = reinterpret_cast<decltype(type)*>(task_.rows[r].out);
        for (int d = 0; d < value_room_; d += kLanes) {
          store_part(out, d, p_.value_dim, load(sums_ + r * value_room_ + d) * factor);
        }
      }
    });
  }

  const Problem& p_;
  const Task& task_;
  const int head_room_, value_room_;
  const bool in_place_;
  float *queries_, *sums_, *keys_, *values_, *scores_;
};

}  // namespace attention
