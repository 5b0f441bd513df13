// The backward for one chunk of a key head's rows. Bound by the multiply-add units.
//
// As in a panel, a row is in each lane. For each block of keys there are five GEMMs:
//
//     weights[key][row]  = exp(Σ_d k[key][d] * q[d][row] - lse[row])
//     d_scores[key][row] = weights * (Σ_d v[key][d] * d_out[d][row] - delta[row])
//     dq[d][row]        += Σ_key k[key][d] * d_scores[key][row]
//     dv[key][d]        += Σ_row weights[key][row] * d_out[row][d]
//     dk[key][d]        += Σ_row d_scores[key][row] * q[row][d]
//
// The chunk's q, d_out and dq stay in L2. Other chunks add to dk and dv too, so those two are
// apart.
#pragma once

#include <cmath>

#include "panel.h"

namespace attention {

constexpr int kKeyBlock = 64;
constexpr int kMaxChunkRows = 192;
constexpr int kTileRows = kLanes == 16 ? 8 : 4;

// The tensors that only a backward has, for a whole call. Those of the last line may be null.
struct Gradients {
  View d_out, dq, dk, dv;
  View d_lse, d_mask, delta;
};

// Scalars: a[row][i] is data[row * row_step + i * step].
struct Scalars {
  const float* data;
  int row_step, step;
};

// Rows of whole vectors.
struct Lines {
  float* data;
  int step;

  Lines from(int64_t row, int column) const { return {data + row * step + column, step}; }
};

template <int Vectors>
__attribute__((noinline)) void gemm_columns(Scalars a, Lines b, Lines c, int rows, int depth,
                                            bool add) {
  for (int row = 0; row < rows; row += kTileRows, a.data += kTileRows * a.row_step) {
    Vec tile[kTileRows][Vectors];
    multiply(a.data, a.row_step, a.step, b.data, b.step, depth, tile);
    UNROLL for (int r = 0; r < kTileRows; ++r, c.data += c.step) {
      UNROLL for (int i = 0; i < Vectors; ++i) {
        store(c.data + i * kLanes, add ? tile[r][i] + load(c.data + i * kLanes) : tile[r][i]);
      }
    }
  }
}

// c[rows][columns] (+)= a[rows][depth] times b[depth][columns]. Rows go up to a whole tile.
inline void gemm(Scalars a, Lines b, Lines c, int rows, int columns, int depth, bool add) {
  const int vectors = ceil_div(columns, kLanes), tiles = ceil_div(vectors, kPanelVectors);
  // Deeper sums go in parts, so that the columns of b in use fit L1.
  const int part = ceil_div(depth, ceil_div(depth, 128));
  for (int t = 0; t < tiles; ++t) {
    const int first = vectors * t / tiles, width = vectors * (t + 1) / tiles - first;
    const auto run = width == 1   ? gemm_columns<1>
                     : width == 2 ? gemm_columns<2>
                                  : gemm_columns<kPanelVectors>;
    for (int i = 0; i < depth; i += part) {
      run({a.data + i * a.step, a.row_step, a.step}, b.from(i, first * kLanes),
          c.from(0, first * kLanes), rows, std::min(part, depth - i), add || i);
    }
  }
}

// An odd number of cache lines, so that rows spread over all the sets of L1.
constexpr int padded(int floats) { return (ceil_div(floats, 16) | 1) * 16; }

class Chunk {
 public:
  static int most_rows(const Problem& p) {
    return p.head_dim + p.value_dim > (kLanes == 16 ? 512 : 160) ? kMaxChunkRows / 2
                                                                 : kMaxChunkRows;
  }

  Chunk(const Problem& p, const Gradients& g, int64_t b, int64_t kv_head, int64_t first, int count,
        Scratch& scratch)
      : p_(p), count_(count), width_(round_up(count, kLanes)), b_(b), kv_head_(kv_head) {
    const int head = padded(p.head_dim), value = padded(p.value_dim), block = kKeyBlock * width_;
    scratch.reset((3 * head + 2 * value) * width_ + (head + value) * kKeyBlock + 3 * block);
    q_rows_ = {scratch.take(width_ * head), head};
    d_out_rows_ = {scratch.take(width_ * value), value};
    q_ = {scratch.take(head * width_), width_};
    d_out_ = {scratch.take(value * width_), width_};
    dq_ = {scratch.take(head * width_), width_};
    keys_ = {scratch.take(kKeyBlock * head), head};
    values_ = {scratch.take(kKeyBlock * value), value};
    weights_ = scratch.take(block), d_scores_ = scratch.take(block), spare_ = scratch.take(block);
    fill_rows(p, b, kv_head, first, count, rows_);
    pack(g, first);
    renormalise(first);
    std::fill_n(dq_.data, round_up(p.head_dim, kLanes) * width_, 0.0f);
  }

  int64_t key_begin() const { return rows_[0].key_begin; }
  int64_t key_end() const { return rows_[count_ - 1].key_end; }

  // Takes a block of keys as far as dq. False if it is hidden from every row.
  bool differentiate(int64_t key, int keys, bool for_mask) {
    if (!narrow(key, keys)) return false;
    const int width = round_up(seeing_, kLanes), size = seen_.keys * width;
    score(key, width);
    pack_block(p_.v, key, p_.value_dim, values_);
    gemm({values_.data, values_.step, 1}, d_out_.from(0, from_), {d_scores_, width}, seen_.keys,
         width, p_.value_dim, false);
    if (p_.seed || p_.softcap || for_mask || renormalised_) {
      weigh_with_options(key, width);
    } else {
      weigh(width);
    }
    for (float* block : {weights_, d_scores_}) {
      std::fill(block + size, block + round_up(seen_.keys, kTileRows) * width, 0.0f);
    }
    gemm({keys_.data, 1, keys_.step}, {d_scores_, width}, dq_.from(0, from_), p_.head_dim, width,
         seen_.keys, true);
    return true;
  }

  // The rest of that block: what other chunks add to as well. dk and dv start at its first key.
  void add_to_shared(Lines dk, Lines dv, const View& d_mask, int64_t key) const {
    const int width = round_up(seeing_, kLanes);
    gemm({weights_, width, 1}, d_out_rows_.from(from_, 0), dv, seen_.keys, p_.value_dim, seeing_,
         true);
    gemm({d_scores_, width, 1}, q_rows_.from(from_, 0), dk, seen_.keys, p_.head_dim, seeing_, true);
    for (int r = 0; d_mask.data && r < seeing_; ++r) {
      float* row = d_mask_[from_ + r] + key * d_mask.step;
      for (int j = 0; j < seen_.keys; ++j) row[j * d_mask.step] += spare_[j * width + r];
    }
  }

  void write_dq() {
    float ones[kMaxChunkRows];
    std::fill_n(ones, width_, 1.0f);
    with_float_type(p_.q.dtype, [&](auto type) {
      unpack_columns<decltype(type)>(dq_.data, ones, width_, p_.head_dim, others_, count_);
    });
  }

 private:
  void pack(const Gradients& g, int64_t first) {
    for_rows(p_, kv_head_, first, count_, [&](int r, int64_t h, int64_t i) {
      const auto at = [&](const View& view) { return view.at(b_, h, p_.first_query + i); };
      // With few keys, waiting for rows is most of the time. pack_rows asks for its own.
      fetch_ahead(g.dq, at(g.dq), p_.head_dim), fetch_ahead(p_.out, rows_[r].out, p_.value_dim);
      others_[r].query = at(g.d_out), others_[r].out = at(g.dq);
      d_mask_[r] = reinterpret_cast<float*>(at(g.d_mask));
      pack_rows(p_.q, rows_[r].query, 1, p_.head_dim, q_rows_.from(r, 0).data, 0, 16);
      pack_rows(g.d_out, at(g.d_out), 1, p_.value_dim, d_out_rows_.from(r, 0).data, 0, 16);
      delta_[r] = dot_with_out(r) - (g.d_lse.data ? *reinterpret_cast<float*>(at(g.d_lse)) : 0);
      if (g.delta.data) *reinterpret_cast<float*>(at(g.delta)) = delta_[r];
      // A row that saw no key has no weights.
      const float lse = *reinterpret_cast<float*>(p_.lse.at(b_, h, i));
      lse_[r] = lse == -kInfinity ? kInfinity : lse;
    });
    for (int r = count_; r < width_; ++r)
      others_[r] = others_[0], lse_[r] = kInfinity, delta_[r] = 0;
    with_float_type(p_.q.dtype, [&](auto type) {
      using T = decltype(type);
      pack_columns<T>(rows_, width_, &Row::query, p_.q.step, 0, p_.head_dim, p_.scale, q_.data);
      pack_columns<T>(others_, width_, &Row::query, g.d_out.step, 0, p_.value_dim, 1, d_out_.data);
    });
  }

  INLINE static void fetch_ahead(const View& view, const char* row, int length) {
    for (int at = 0; at < length * view.element_size; at += 64) {
      __builtin_prefetch(row + 8 * view.position + at, 0, 2);
    }
  }

  float dot_with_out(int r) const {
    Vec sum = {};
    with_float_type(p_.out.dtype, [&](auto type) {
      const auto* out = reinterpret_cast<const decltype(type)*>(rows_[r].out);
      for (int d = 0; d < p_.value_dim; d += kLanes) {
        sum = multiply_add(load_part(out, 1, d, p_.value_dim), load(d_out_rows_.from(r, d).data),
                           sum);
      }
    });
    return across(sum, [](Vec a, Vec b) { return a + b; })[0];
  }

  // Finds the rows whose band meets a block, and the keys that the mask leaves them.
  bool narrow(int64_t key, int keys) {
    const Row* const end = rows_ + count_;
    const Row* first = std::partition_point(+rows_, rows_ + count_,
                                            [&](const Row& row) { return row.key_end <= key; });
    const Row* last = std::partition_point(
        first, end, [&](const Row& row) { return row.key_begin < key + keys; });
    if (first == last) return false;
    from_ = (first - rows_) / kLanes * kLanes, seeing_ = last - rows_ - from_;
    seen_ = visible_keys(p_.mask, rows_ + from_, seeing_, key, keys);
    return seen_.keys;
  }

  void pack_block(const View& view, int64_t key, int length, Lines to) const {
    pack_rows(view, view.at(b_, kv_head_, key), seen_.keys, length, to.data, to.step, 16);
    std::fill(to.from(seen_.keys, 0).data, to.from(round_up(seen_.keys, kTileRows), 0).data, 0.0f);
  }

  // Leaves a block's scores in `weights_`.
  void score(int64_t key, int width) {
    const Row* rows = rows_ + from_;
    pack_block(p_.k, key, p_.head_dim, keys_);
    const bool biased = seen_.biased && !p_.softcap;
    if (seen_.biased) write_bias(p_.mask, rows, width, key, seen_.keys, biased ? weights_ : spare_);
    gemm({keys_.data, keys_.step, 1}, q_.from(0, from_), {weights_, width}, seen_.keys, width,
         p_.head_dim, biased);
    if (p_.softcap) cap(seen_.keys * width);
    hide_outside_band(rows, width, key, seen_.keys, weights_);
  }

  // A huge lse, as when a mask gives every key of a row the lowest float, has no digits left for
  // the sum. Such a row's weights are summed again, to be divided by that.
  void renormalise(int64_t first) {
    const auto huge = [](float lse) { return std::abs(lse) > 1024 && lse != kInfinity; };
    std::fill_n(shares_, width_, 1.0f);
    renormalised_ = std::any_of(lse_, lse_ + count_, huge);
    if (!renormalised_) return;
    float totals[kMaxChunkRows] = {};
    for (int64_t key = key_begin(); key < key_end(); key += kKeyBlock) {
      if (!narrow(key, std::min<int64_t>(kKeyBlock, key_end() - key))) continue;
      const int width = round_up(seeing_, kLanes);
      score(key, width);
      for (int i = 0; i < seen_.keys * width; i += kLanes) {
        const int r = from_ + i % width;
        store(totals + r, load(totals + r) + weight_of(load(weights_ + i), load(lse_ + r)));
      }
    }
    for_rows(p_, kv_head_, first, count_, [&](int r, int64_t h, int64_t) {
      const float total = totals[r] + (p_.sinks ? std::exp(p_.sinks[h] - lse_[r]) : 0.0f);
      if (huge(lse_[r]) && total > 0) shares_[r] = 1 / total;
    });
  }

  // Leaves the cap's derivative where the mask was.
  void cap(int size) {
    for (int i = 0; i < size; i += kLanes) {
      const Vec t = tanh(load(weights_ + i) * (1 / p_.softcap));
      store(weights_ + i, seen_.biased ? t * p_.softcap + load(spare_ + i) : t * p_.softcap);
      store(spare_ + i, 1.0f - t * t);
    }
  }

  // A huge score may come out above the forward's, which summed in another order.
  INLINE static Vec weight_of(Vec score, Vec lse) {
    return exp_nonpositive(-larger(Vec{}, lse - score));
  }

  __attribute__((noinline)) void weigh(int width) {
    const Vec scale = splat(p_.scale);
    float *weights = weights_, *d_scores = d_scores_;
    for (int j = 0; j < seen_.keys; ++j) {
      for (int r = from_; r < from_ + width; r += kLanes, weights += kLanes, d_scores += kLanes) {
        const Vec weight = weight_of(load(weights), load(lse_ + r));
        store(weights, weight);
        store(d_scores, weight * ((load(d_scores) - load(delta_ + r)) * scale));
      }
    }
  }

  // It also leaves the mask's gradient in `spare_`. Without dropout, every factor is 1.
  __attribute__((noinline)) void weigh_with_options(int64_t key, int width) {
    for_dropout(p_, rows_ + from_, width, key, seen_.keys, [&](int i, int r, Vec factor) {
      const Vec weight =
          weight_of(load(weights_ + i), load(lse_ + from_ + r)) * load(shares_ + from_ + r);
      const Vec d_score = weight * (load(d_scores_ + i) * factor - load(delta_ + from_ + r));
      store(weights_ + i, weight * factor);
      store(d_scores_ + i, (p_.softcap ? d_score * load(spare_ + i) : d_score) * p_.scale);
      store(spare_ + i, d_score);
    });
  }

  const Problem& p_;
  const int count_, width_;
  const int64_t b_, kv_head_;
  Row rows_[kMaxChunkRows];
  Row others_[kMaxChunkRows];  // With d_out for the query, and dq for the result.
  float* d_mask_[kMaxChunkRows];
  alignas(64) float lse_[kMaxChunkRows], delta_[kMaxChunkRows], shares_[kMaxChunkRows];
  bool renormalised_ = false;
  Lines q_rows_, d_out_rows_, keys_, values_;  // By row or key.
  Lines q_, d_out_, dq_;                       // By element of the head.
  float *weights_, *d_scores_, *spare_;
  int from_ = 0, seeing_ = 0;  // The rows that the current block concerns.
  Visible seen_{};
};

}  // namespace attention
