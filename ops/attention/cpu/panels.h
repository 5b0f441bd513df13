// Attention for many rows. Bound by the processor's multiply-add units.
//
// Each lane of a vector belongs to one row, and a *panel* is up to kPanelVectors vectors of rows.
// All of a panel's arrays are [index][row of the panel], so for each block of keys
//
//     scores[key]   = Σ keys[key][d] * queries[d]
//     sums[d]      += Σ values[key][d] * exp(scores[key] - peak)
//
// are the same register tile (kTile broadcast scalars by a panel), softmax never looks across
// lanes, and neither the head size nor the number of keys is padded to a vector. A block of keys
// and values is converted to floats once and stays in L2 for all the panels of a task; one panel's
// queries and scores stay in L1.
#pragma once

#include "task.h"

namespace attention {

#ifndef TILE
#define TILE (kLanes == 16 ? 8 : 4)
#define PANEL_VECTORS (kLanes == 4 ? 2 : 3)
#endif
#ifndef BLOCK
#define BLOCK 128
#endif
constexpr int kTile = TILE;
constexpr int kPanelVectors = PANEL_VECTORS;
constexpr int kPanelRows = kPanelVectors * kLanes;
// Wider heads are multiplied in pieces of this depth, so that the queries in use fit L1.
constexpr int kMaxDepth = 128;

// Memory that will be needed soon. The products ask for a little of it before each tile: all at
// once, it would fill the processor's queue of misses and stall them.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0; }
  void add(const char* data, int bytes) { spans_[count_++] = {data, data + bytes}; }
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
  Span spans_[3 * kPanelRows];
  int count_ = 0, next_ = 0, rate_ = 0;
};

// scores[key][panel] (+)= Σ_d keys[key][d] * queries[d][panel], for whole tiles of keys.
template <int Vectors>
__attribute__((noinline)) void score(const float* keys, int key_step, int key_count,
                                     const float* queries, int depth, bool add, float* scores,
 Lookahead& ahead) {
  constexpr int kWidth = Vectors * kLanes;
  for (int j = 0; j < key_count; j += kTile, keys += kTile * key_step) {
    ahead.fetch_some();
    Vec sums[kTile][Vectors];
    multiply(keys, key_step, 1, queries, kWidth, depth, sums);
    UNROLL for (int r = 0; r < kTile; ++r) {
      UNROLL for (int c = 0; c < Vectors; ++c, scores += kLanes) {
        store(scores, add ? sums[r][c] + load(scores) : sums[r][c]);
      }
    }
  }
}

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

// sums[d][panel] = sums[d][panel] * decay + Σ_key values[key][d] * weights[key][panel].
// The values lie in slabs of 16 elements by all keys. A null `decay` means that there are no sums yet.
template <int Vectors>
__attribute__((noinline)) void weigh(const float* values, int slab_step, int value_dim,
                                     const float* weights, int key_count, const float* decay,
                                     float* out, Lookahead& ahead) {
  for (int d = 0; d < value_dim; d += kTile) {
    ahead.fetch_some();
    Vec sums[kTile][Vectors];
    multiply(values + d / 16 * slab_step + d % 16, 1, 16, weights, Vectors * kLanes, key_count, sums);
    UNROLL for (int r = 0; r < kTile; ++r) {
      UNROLL for (int c = 0; c < Vectors; ++c, out += kLanes) {
        store(out, decay ? multiply_add(load(out), load(decay + c * kLanes), sums[r][c]) : sums[r][c]);
      }
    }
  }
}

// to[e][r] = factor * (rows[r].*field)[first + e], for e below `length` rounded up to a vector.
template <class T>
void pack_columns(const Row* rows, int width, const char* Row::*field, int64_t step, int64_t first,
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
        UNROLL for (int i = 0; i < kLanes; ++i) store(reinterpret_cast<T*>(rows[r + i].out) + e, x[i]);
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

class PanelKernel {
 public:
  // The most rows in a task: enough that converting the keys and values costs little.
  static constexpr int kMaxRows = 768;

  PanelKernel(const Problem& problem, const Task& task, Scratch& scratch)
      : p_(problem),
        task_(task),
        head_room_(round_up(p_.head_dim, kLanes)),
        value_room_(round_up(p_.value_dim, kLanes)),
        // Rows that lie a multiple of 512 bytes apart would compete for a few sets of L1.
        key_step_(head_room_ % 128 ? head_room_ : head_room_ + 16) {
    const int64_t keys = task.key_end - task.key_begin;
    const int most = head_room_ + value_room_ > 512 ? BLOCK / 2 : BLOCK;
    block_ = round_up(ceil_div(keys, ceil_div<int64_t>(keys, most)), 16);
    slab_step_ = (block_ + 1) * 16;
    // With one block, a panel is finished before the next begins, and they share their arrays.
    shared_ = keys <= block_;
    const int rows = shared_ ? kPanelRows : round_up(task.row_count, kLanes);
    const int slabs = ceil_div(p_.value_dim, 16);
    scratch.reset(block_ * (key_step_ + kPanelRows) + slabs * slab_step_ +
                  rows * (head_room_ + value_room_ + 2));
    keys_ = scratch.take(block_ * key_step_);
    values_ = scratch.take(slabs * slab_step_);
    scores_ = scratch.take(block_ * kPanelRows);
    queries_ = scratch.take(rows * head_room_);
    sums_ = scratch.take(rows * value_room_);
    peak_ = scratch.take(rows);
    total_ = scratch.take(rows);
  }

  void run() {
    // Panels differ by at most one vector, since a narrow one uses the registers badly.
    const int vectors = ceil_div(task_.row_count, kLanes);
    const int count = ceil_div(vectors, kPanelVectors);
    Panel panels[kMaxRows / kPanelRows];
    for (int i = 0; i < count; ++i) {
      const int first = vectors * i / count * kLanes, last = vectors * (i + 1) / count * kLanes;
      panels[i] = {task_.rows + first, std::min(last, task_.row_count) - first, last - first,
                   shared_ ? 0 : first, false};
    }
    for (int64_t key = task_.key_begin; key < task_.key_end; key += block_) {
      const int keys = std::min<int64_t>(block_, task_.key_end - key);
      bool packed = false;
      for (Panel* panel = panels; panel != panels + count; ++panel) {
        const Visible seen = visible_to(*panel, key, keys);
        if (seen.keys) {
          if (!std::exchange(packed, true)) pack_block(key, keys);
          look_ahead(panels, count, panel - panels, key, keys);
          ahead_.spread_over(ceil_div(seen.keys + p_.value_dim, kTile));
          attend<kPanelVectors>(*panel, key, seen);
        }
        if (key + keys == task_.key_end) finish(*panel);
      }
    }
  }

 private:
  struct Panel {
    const Row* rows;
    int row_count;
    int width;  // Rows, rounded up to whole vectors.
    int slot;   // The row at which its part of the arrays begins.
    bool started;
  };

  Visible visible_to(const Panel& panel, int64_t key, int keys) const {
    const int64_t before_end = panel.rows[panel.row_count - 1].key_end - key;
    if (before_end <= 0) return {0, false};
    return visible_keys(p_.mask, panel.rows, panel.row_count, key, std::min<int64_t>(keys, before_end));
  }

  void pack_block(int64_t key, int keys) {
    pack_rows(p_.k, task_.keys + key * p_.k.position, keys, p_.head_dim, keys_, key_step_, 16);
    std::fill(keys_ + keys * key_step_, keys_ + round_up(keys, kTile) * key_step_, 0.0f);
    pack_rows(p_.v, task_.values + key * p_.v.position, keys, p_.value_dim, values_, 16, slab_step_);
  }

  // Lists what follows panel `i` of this block: its results, and the next panel's queries and mask.
  void look_ahead(const Panel* panels, int count, int i, int64_t key, int keys) {
    ahead_.clear();
    const bool last_block = key + keys == task_.key_end, wraps = i + 1 == count;
    if (!(wraps && last_block)) {
      const Panel& next = panels[wraps ? 0 : i + 1];
      const int64_t next_key = wraps ? key + keys : key;
      for (const Row* row = next.rows; row != next.rows + next.row_count; ++row) {
        if (!next.started) ahead_.add(row->query, p_.head_dim * p_.q.element_size);
        if (row == next.rows ? p_.mask.data != nullptr : row->mask != row[-1].mask) {
          ahead_.add(row->mask + next_key * p_.mask.element_size, keys * p_.mask.element_size);
        }
      }
    }
    for (int r = 0; last_block && r < panels[i].row_count; ++r) {
      ahead_.add(panels[i].rows[r].out, p_.value_dim * p_.out.element_size);
    }
  }

  void start(const Panel& panel) {
    with_float_type(p_.q.dtype, [&](auto type) {
      pack_columns<decltype(type)>(panel.rows, panel.width, &Row::query, p_.q.step, 0, p_.head_dim,
                                   p_.scale, queries_ + panel.slot * head_room_);
    });
    std::fill_n(peak_ + panel.slot, panel.width, -kInfinity);
    std::fill_n(total_ + panel.slot, panel.width, 0.0f);
  }

  template <int Vectors>
  void attend(Panel& panel, int64_t key, Visible seen) {
    if constexpr (Vectors > 1) {
      if (panel.width < Vectors * kLanes) return attend<Vectors - 1>(panel, key, seen);
    }
    const bool started = std::exchange(panel.started, true);
    if (!started) start(panel);
    if (seen.biased) write_bias(panel, key, seen.keys);
    const float* queries = queries_ + panel.slot * head_room_;
    const int depth = ceil_div(p_.head_dim, ceil_div(p_.head_dim, kMaxDepth));
    for (int d = 0; d < p_.head_dim; d += depth) {
      score<Vectors>(keys_ + d, key_step_, seen.keys, queries + d * panel.width,
                     std::min(depth, p_.head_dim - d), d || seen.biased, scores_, ahead_);
    }
    if (panel.rows[0].key_end < key + seen.keys) hide_future(panel, key, seen.keys);
    alignas(64) float decay[kPanelRows];
    soften<Vectors>(scores_, seen.keys, peak_ + panel.slot, total_ + panel.slot, decay);
    weigh<Vectors>(values_, slab_step_, p_.value_dim, scores_, seen.keys, started ? decay : nullptr,
                   sums_ + panel.slot * value_room_, ahead_);
  }

  void write_bias(const Panel& panel, int64_t key, int keys) {
    const auto differs = [&](const Row& row) { return row.mask != panel.rows[0].mask; };
    const bool uniform = std::none_of(panel.rows, panel.rows + panel.row_count, differs);
    with_mask_type(p_.mask.dtype, [&](auto type) {
      using T = decltype(type);
      if (!uniform) {
        return pack_columns<T>(panel.rows, panel.width, &Row::mask, p_.mask.step, key, keys, 1.0f, scores_);
      }
      const T* mask = reinterpret_cast<const T*>(panel.rows[0].mask) + key * p_.mask.step;
      for (int j = 0; j < keys; ++j) {
        const Vec bias = splat(mask[j * p_.mask.step]);
        for (int r = 0; r < panel.width; r += kLanes) store(scores_ + j * panel.width + r, bias);
      }
    });
  }

  void hide_future(const Panel& panel, int64_t key, int keys) {
    for (int r = 0; r < panel.width; r += kLanes) {
      alignas(64) float ends[kLanes];
      for (int i = 0; i < kLanes; ++i) ends[i] = std::clamp<int64_t>(panel.rows[r + i].key_end - key, 0, keys);
      for (int j = ends[0]; j < keys; ++j) {
        float* line = scores_ + j * panel.width + r;
        store(line, splat(j) < load(ends) ? load(line) : splat(-kInfinity));
      }
    }
  }

  void finish(const Panel& panel) {
    float* sums = sums_ + panel.slot * value_room_;
    if (!panel.started) {
      start(panel);
      std::fill_n(sums, panel.width * value_room_, 0.0f);
    }
    with_float_type(task_.out_dtype, [&](auto type) {
      unpack_columns<decltype(type)>(sums, total_ + panel.slot, panel.width, p_.value_dim,
                                     panel.rows, panel.row_count);
    });
    for (int r = 0; task_.weights && r < panel.row_count; ++r) {
      task_.weights[panel.rows - task_.rows + r] = {peak_[panel.slot + r], total_[panel.slot + r]};
    }
  }

  const Problem& p_;
  const Task& task_;
  const int head_room_, value_room_, key_step_;
  int block_, slab_step_;
  bool shared_;
  Lookahead ahead_;
  float *keys_, *values_, *scores_, *queries_, *sums_, *peak_, *total_;
};

}  // namespace attention
