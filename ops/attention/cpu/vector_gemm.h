// A panel's two GEMMs on the vector units, in float32, for every dtype.
//
// Both are one register tile: kTile scalars of the keys or the values, broadcast, by the panel's
// vectors. So neither the head size nor the number of keys is padded to a vector.
#pragma once

#include "panel.h"

namespace attention {

class VectorGemm {
 public:
  static constexpr int kVectors = kPanelVectors;
  static constexpr int kKeyMultiple = 16;

  // A block of wide heads fits the L2 of processors with AVX-512, and not that of the others.
  static int most_keys(const Problem& p) {
    return kLanes < 16 && p.head_dim + p.value_dim > 512 ? 64 : 128;
  }

  // Floats for each row, in the queries and in the sums.
  static int query_room(const Problem& p) { return round_up(p.head_dim, kLanes); }
  static int sum_room(const Problem& p) { return round_up(p.value_dim, kLanes); }

  VectorGemm(const Problem& p, int block)
      : p_(p),
        // Rows that lie a multiple of 512 bytes apart would compete for a few sets of L1.
        key_step_(query_room(p) % 128 ? query_room(p) : query_room(p) + 16),
        slab_step_((block + 1) * 16),
        depth_(ceil_div(p.head_dim, ceil_div(p.head_dim, kMaxDepth))),
        key_floats_(block * key_step_) {}

  int scratch_floats() const { return key_floats_ + ceil_div(p_.value_dim, 16) * slab_step_; }
  void use(float* scratch) { keys_ = scratch, values_ = scratch + key_floats_; }

  // How often `score` and `weigh` together call `fetch_some`.
  int tiles(int keys) const {
    return (keys * ceil_div(p_.head_dim, depth_) + p_.value_dim) / kTile + 1;
  }

  // The values go in slabs of 16 elements by all keys, which `weigh` reads in order.
  void pack_block(const char* keys, const char* values, int count) {
    pack_rows(p_.k, keys, count, p_.head_dim, keys_, key_step_, 16);
    std::fill(keys_ + count * key_step_, keys_ + round_up(count, kTile) * key_step_, 0.0f);
    pack_rows(p_.v, values, count, p_.value_dim, values_, 16, slab_step_);
  }

  void pack_queries(const Panel& panel, float* to) const {
    with_float_type(p_.q.dtype, [&](auto type) {
      pack_columns<decltype(type)>(panel.rows, panel.width, &Row::query, p_.q.step, 0, p_.head_dim,
                                   p_.scale, to);
    });
  }

  // scores[key] = scale * Σ_d keys[key][d] * queries[d], plus what it holds if `add`.
  template <int Vectors>
  void score(const float* queries, int keys, bool add, float* scores, Lookahead& ahead) const {
    for (int d = 0; d < p_.head_dim; d += depth_) {
      score_part<Vectors>(keys_ + d, key_step_, keys, queries + d * Vectors * kLanes,
                          std::min(depth_, p_.head_dim - d), d || add, scores, ahead);
    }
  }

  // sums[d] = sums[d] * decay + Σ_key values[key][d] * weights[key]. `decay` is null at first.
  template <int Vectors>
  __attribute__((noinline)) void weigh(const float* weights, int keys, const float* decay,
                                       float* sums, Lookahead& ahead) const {
    for (int d = 0; d < p_.value_dim; d += kTile) {
      ahead.fetch_some();
      Vec tile[kTile][Vectors];
      multiply(values_ + d / 16 * slab_step_ + d % 16, 1, 16, weights, Vectors * kLanes, keys,
               tile);
      UNROLL for (int r = 0; r < kTile; ++r) {
        UNROLL for (int c = 0; c < Vectors; ++c, sums += kLanes) {
          store(sums, decay ? multiply_add(load(sums), load(decay + c * kLanes), tile[r][c])
                            : tile[r][c]);
        }
      }
    }
  }

 private:
  static constexpr int kTile = kLanes == 16 ? 8 : 4;
  // Wider heads are multiplied in parts of this depth, so that the queries in use fit L1.
  static constexpr int kMaxDepth = 128;

  template <int Vectors>
  __attribute__((noinline)) static void score_part(const float* keys, int key_step, int count,
                                                   const float* queries, int depth, bool add,
                                                   float* scores, Lookahead& ahead) {
    for (int j = 0; j < count; j += kTile, keys += kTile * key_step) {
      ahead.fetch_some();
      Vec tile[kTile][Vectors];
      multiply(keys, key_step, 1, queries, Vectors * kLanes, depth, tile);
      UNROLL for (int r = 0; r < kTile; ++r) {
        UNROLL for (int c = 0; c < Vectors; ++c, scores += kLanes) {
          store(scores, add ? tile[r][c] + load(scores) : tile[r][c]);
        }
      }
    }
  }

  const Problem& p_;
  const int key_step_, slab_step_, depth_, key_floats_;
  float *keys_, *values_;
};

}  // namespace attention
