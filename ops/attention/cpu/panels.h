// Attention for many rows. Bound by the processor's multiply-add units.
//
// For each block of keys, each panel of a task (panel.h) takes one step of online softmax:
//
//     scores[key] = Σ keys[key][d] * queries[d]
//     sums[d]     = sums[d] * decay + Σ values[key][d] * exp(scores[key] - peak)
//
// A block of keys and values is packed once and stays in L2 for all the panels; one panel's
// queries and scores stay in L1. `Gemm` packs and multiplies: VectorGemm or AmxGemm.
#pragma once

#include "panel.h"

namespace attention {

// The most rows in a task: enough that packing the keys and values costs little.
constexpr int kMaxTaskRows = 768;

template <class Gemm>
class PanelKernel {
 public:
  PanelKernel(const Problem& problem, const Task& task, Scratch& scratch)
      : p_(problem),
        task_(task),
        query_room_(Gemm::query_room(p_)),
        sum_room_(Gemm::sum_room(p_)),
        block_(block_size()),
        shared_(task.key_end - task.key_begin <= block_),
        gemm_(p_, block_) {
    const int rows = shared_ ? kRows : round_up(task.row_count, kLanes);
    // Fetching these arrays ahead gains on a Xeon, and loses on a Zen 3.
    outgrows_l2_ = kLanes == 16 && rows * (query_room_ + sum_room_) * sizeof(float) > 1 << 20;
    scratch.reset(gemm_.scratch_floats() + 2 * block_ * kRows +
                  rows * (query_room_ + sum_room_ + 2));
    gemm_.use(scratch.take(gemm_.scratch_floats()));
    scores_ = scratch.take(block_ * kRows);
    bias_ = p_.softcap ? scratch.take(block_ * kRows) : scores_;
    queries_ = scratch.take(rows * query_room_);
    sums_ = scratch.take(rows * sum_room_);
    peak_ = scratch.take(rows);
    total_ = scratch.take(rows);
  }

  void run() {
    // Panels differ by at most one vector, since a narrow one uses the registers badly.
    const int vectors = ceil_div(task_.row_count, kLanes);
    const int count = ceil_div(vectors, Gemm::kVectors);
    Panel panels[ceil_div(kMaxTaskRows, kRows)];
    for (int i = 0; i < count; ++i) {
      const int first = vectors * i / count * kLanes, last = vectors * (i + 1) / count * kLanes;
      panels[i] = {task_.rows + first, std::min(last, task_.row_count) - first, last - first,
                   shared_ ? 0 : first, false};
    }
    for (int i = 0; task_.key_begin == task_.key_end && i < count; ++i) finish(panels[i]);
    for (int64_t key = task_.key_begin; key < task_.key_end; key += block_) {
      const int keys = std::min<int64_t>(block_, task_.key_end - key);
      bool packed = false;
      for (Panel* panel = panels; panel != panels + count; ++panel) {
        const Visible seen = visible_to(*panel, key, keys);
        if (seen.keys) {
          if (!std::exchange(packed, true)) {
            gemm_.pack_block(task_.keys + key * p_.k.position, task_.values + key * p_.v.position,
                             keys);
          }
          look_ahead(panels, count, panel - panels, key, keys);
          ahead_.spread_over(gemm_.tiles(seen.keys));
          attend<Gemm::kVectors>(*panel, key, seen);
        }
        if (key + keys == task_.key_end) finish(*panel);
      }
    }
  }

 private:
  static constexpr int kRows = Gemm::kVectors * kLanes;

  int block_size() const {
    const int64_t keys = std::max<int64_t>(task_.key_end - task_.key_begin, 1);
    const int64_t most = Gemm::most_keys(p_);
    return round_up(ceil_div(keys, ceil_div(keys, most)), Gemm::kKeyMultiple);
  }

  Visible visible_to(const Panel& panel, int64_t key, int keys) const {
    const int64_t before_end = panel.rows[panel.row_count - 1].key_end - key;
    if (before_end <= 0 || panel.rows[0].key_begin >= key + keys) return {0, false};
    return visible_keys(p_.mask, panel.rows, panel.row_count, key,
                        std::min<int64_t>(keys, before_end));
  }

  // Lists what follows panel `i` of this block: its results, and the next panel's queries, sums and
  // mask.
  void look_ahead(const Panel* panels, int count, int i, int64_t key, int keys) {
    ahead_.clear();
    const bool last_block = key + keys == task_.key_end, wraps = i + 1 == count;
    if (!(wraps && last_block)) {
      const Panel& next = panels[wraps ? 0 : i + 1];
      const int64_t next_key = wraps ? key + keys : key;
      for (const Row* row = next.rows; row != next.rows + next.row_count; ++row) {
        if (!next.started) ahead_.add(row->query, p_.head_dim * p_.q.element_size);
        if (next.started && outgrows_l2_) {
          const int slot = next.slot + (row - next.rows);
          ahead_.add(queries_ + slot * query_room_, query_room_ * sizeof(float));
          ahead_.add(sums_ + slot * sum_room_, sum_room_ * sizeof(float));
        }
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
    const Weight* weights = task_.weights + (panel.rows - task_.rows);
    for (int r = 0; r < panel.width; ++r) {
      peak_[panel.slot + r] = weights[r].peak, total_[panel.slot + r] = weights[r].total;
    }
  }

  template <int Vectors>
  void attend(Panel& panel, int64_t key, Visible seen) {
    if constexpr (Vectors > 1) {
      if (panel.width < Vectors * kLanes) return attend<Vectors - 1>(panel, key, seen);
    }
    float* const queries = queries_ + panel.slot * query_room_;
    const bool started = std::exchange(panel.started, true);
    if (!started) start(panel), gemm_.pack_queries(panel, queries);
    if (seen.biased) write_bias(p_.mask, panel.rows, panel.width, key, seen.keys, bias_);
    gemm_.template score<Vectors>(queries, seen.keys, seen.biased && !p_.softcap, scores_, ahead_);
    if (p_.softcap) cap(seen.keys * panel.width, seen.biased);
    hide_outside_band(panel.rows, panel.width, key, seen.keys, scores_);
    alignas(64) float decay[kRows];
    soften<Vectors>(scores_, seen.keys, peak_ + panel.slot, total_ + panel.slot, decay);
    if (p_.seed) drop(panel, key, seen.keys);
    gemm_.template weigh<Vectors>(scores_, seen.keys, started ? decay : nullptr,
                                  sums_ + panel.slot * sum_room_, ahead_);
  }

  __attribute__((noinline)) void cap(int count, bool biased) {
    for (int i = 0; i < count; i += kLanes) {
      const Vec capped = tanh(load(scores_ + i) * (1 / p_.softcap)) * p_.softcap;
      store(scores_ + i, biased ? capped + load(bias_ + i) : capped);
    }
  }

  __attribute__((noinline)) void drop(const Panel& panel, int64_t key, int keys) {
    for_dropout(p_, panel.rows, panel.width, key, keys,
                [&](int i, int, Vec factor) { store(scores_ + i, load(scores_ + i) * factor); });
  }

  void finish(const Panel& panel) {
    float* sums = sums_ + panel.slot * sum_room_;
    if (!panel.started) {
      start(panel);
      std::fill_n(sums, panel.width * sum_room_, 0.0f);
    }
    with_float_type(task_.out_dtype, [&](auto type) {
      unpack_columns<decltype(type)>(sums, total_ + panel.slot, panel.width, p_.value_dim,
                                     panel.rows, panel.row_count);
    });
    for (int r = 0; r < panel.row_count; ++r) {
      task_.weights[panel.rows - task_.rows + r] = {peak_[panel.slot + r], total_[panel.slot + r]};
    }
  }

  const Problem& p_;
  const Task& task_;
  const int query_room_, sum_room_, block_;
  // With one block, a panel is finished before the next begins, and they share their arrays.
  const bool shared_;
  bool outgrows_l2_;
  Gemm gemm_;
  Lookahead ahead_;
  float *scores_, *bias_, *queries_, *sums_, *peak_, *total_;
};

}  // namespace attention
