// A panel's two GEMMs on AMX, for bfloat16. Softmax is then half of the time.
//
// The unit multiplies pairs of bfloat16, which travel here as the bits of one float: pairs along
// the head for the scores, and pairs of keys for the sums. Sums are in float32, and the weights are
// rounded to bfloat16, as in torch's kernel. The interface is that of VectorGemm.
#pragma once

#include "amx.h"
#include "panel.h"

#if HAS_AMX
namespace attention {

class AmxGemm {
 public:
  static constexpr int kVectors = 2;
  static constexpr int kKeyMultiple = 32;

  static int most_keys(const Problem&) { return kMaxBlock; }
  static int query_room(const Problem& p) { return round_up(p.head_dim, 32) / 2; }
  static int sum_room(const Problem& p) { return round_up(p.value_dim, 32); }

  AmxGemm(const Problem& p, int block) : p_(p), block_(block) { amx::begin(); }
  AmxGemm(const AmxGemm&) = delete;
  ~AmxGemm() { amx::end(); }

  int scratch_floats() const { return block_ * (query_room(p_) + sum_room(p_) / 2 + 32); }

  void use(float* scratch) {
    keys_ = scratch;
    values_ = keys_ + block_ * query_room(p_);
    spare_ = values_ + block_ * sum_room(p_) / 2;
  }

  int tiles(int keys) const { return (keys + sum_room(p_)) / 32; }

  // Keys go as [d / 32][key][16 pairs], and values as [key / 32][d][16 pairs].
  void pack_block(const char* keys, const char* values, int count) {
    for (int j = 0; j < round_up(count, 32); ++j) {
      const char* row = keys + j * p_.k.position;
      for (int d = 0; d < p_.head_dim; d += 32) {
        __builtin_prefetch(row + 8 * p_.k.position + 2 * d);
        __builtin_prefetch(values + j * p_.v.position + 2 * d, 0, 2);
        store(keys_ + (d / 32 * block_ + j) * 16,
              j < count ? load_pairs(row, p_.k.step, d) : Vec{});
      }
    }
    for (int first = 0; first < count; first += 32) {
      for (int d = 0; d < sum_room(p_); d += 16) {
        const auto value = [&](int j) {
          const auto* row = reinterpret_cast<const BFloat16*>(values + j * p_.v.position);
          return j < count && d < p_.value_dim ? load_part(row, p_.v.step, d, p_.value_dim) : Vec{};
        };
        float* to = values_ + (first / 32 * sum_room(p_) + d) * 16;
        for (int i = 0; i < 16; ++i) {
          store(to + i * 16,
                (Vec)((Bits)value(first + 2 * i) >> 16 | (Bits)value(first + 2 * i + 1)));
        }
        transpose_in_place(to, 16);
      }
    }
  }

  void pack_queries(const Panel& panel, float* to) const {
    for (int r = 0; r < panel.width; r += 16) {
      for (int d = 0; d < p_.head_dim; d += 32) {
        float* square = to + d / 2 * panel.width + r;
        for (int i = 0; i < 16; ++i) {
          store(square + i * panel.width, load_pairs(panel.rows[r + i].query, p_.q.step, d));
        }
        transpose_in_place(square, panel.width);
      }
    }
  }

  template <int Vectors>
  void score(const float* queries, int keys, bool add, float* scores, Lookahead& ahead) const {
    constexpr int kWidth = Vectors * 16;
    float* const products = add ? spare_ : scores;
    for (int j = 0; j < keys; j += 32) {
      ahead.fetch_some();
      multiply<Vectors>(keys_ + j * 16, block_ * 16, queries, query_room(p_) / 16,
                        products + j * kWidth);
    }
    const Vec scale = splat(p_.scale);
    for (int i = 0; i < keys * kWidth; i += 16) {
      const Vec product = load(products + i);
      store(scores + i, add ? multiply_add(product, scale, load(scores + i)) : product * scale);
    }
  }

  // Overwrites the weights.
  template <int Vectors>
  void weigh(float* weights, int keys, const float* decay, float* sums, Lookahead& ahead) const {
    constexpr int kWidth = Vectors * 16;
    std::fill(weights + keys * kWidth, weights + round_up(keys, 32) * kWidth, 0.0f);
    for (int j = 0; j < round_up(keys, 32); j += 2) {
      UNROLL for (int r = 0; r < kWidth; r += 16) {
        const Bits even = (Bits)load(weights + j * kWidth + r) + 0x8000;
        const Bits odd = (Bits)load(weights + (j + 1) * kWidth + r) + 0x8000;
        store(weights + j / 2 * kWidth + r, (Vec)(even >> 16 | (odd & 0xffff0000)));
      }
    }
    const int room = sum_room(p_);
    // The vector units rescale the next part of the sums while the matrix unit adds to this one.
    if (decay) rescale<Vectors>(sums, decay);
    for (int d = 0; d < room; d += 32, sums += 32 * kWidth) {
      ahead.fetch_some();
      if (decay && d + 32 < room) rescale<Vectors>(sums + 32 * kWidth, decay);
      multiply<Vectors>(values_ + d * 16, room * 16, weights, ceil_div(keys, 32), sums, decay);
    }
  }

 private:
  // 32 elements of a head from `first` on, and zeros past its end.
  INLINE Vec load_pairs(const char* row, int64_t step, int first) const {
    const BFloat16* from = reinterpret_cast<const BFloat16*>(row) + first * step;
    Vec pairs;
    if (step == 1 && first + 32 <= p_.head_dim) std::memcpy(&pairs, from, sizeof pairs);
    else pairs = gather_bits(from, step, std::min(32, p_.head_dim - first));
    return pairs;
  }

  __attribute__((noinline)) static void transpose_in_place(float* square, int step) {
    Vec x[16];
    UNROLL for (int i = 0; i < 16; ++i) x[i] = load(square + i * step);
    transpose(x);
    UNROLL for (int i = 0; i < 16; ++i) store(square + i * step, x[i]);
  }

  template <int Vectors>
  static void rescale(float* sums, const float* decay) {
    for (int c = 0; c < Vectors; ++c) {
      const Vec factor = load(decay + c * 16);
      UNROLL for (int i = c * 16; i < 32 * Vectors * 16; i += Vectors * 16) {
        store(sums + i, load(sums + i) * factor);
      }
    }
  }

  // out[32][panel] (+)= the sum, over `steps` steps, of a[32][16 pairs] times b[16 pairs][panel].
  template <int Vectors>
  INLINE static void multiply(const float* a, int a_step, const float* b, int steps, float* out,
                              bool add = false) {
    constexpr int kWidth = Vectors * 16, kBytes = kWidth * 4;
    constexpr bool kWide = Vectors == 2;
    float* const low = out + 16 * kWidth;
    if (add) {
      amx::load<0>(out, kBytes), amx::load<2>(low, kBytes);
      if (kWide) amx::load<1>(out + 16, kBytes), amx::load<3>(low + 16, kBytes);
    } else {
      amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    }
    for (; steps; --steps, a += a_step, b += 16 * kWidth) {
      amx::load<4>(a, 64), amx::load<6>(b, kBytes), amx::multiply_add<0, 4, 6>();
      if (kWide) amx::load<7>(b + 16, kBytes), amx::multiply_add<1, 4, 7>();
      amx::load<5>(a + 16 * 16, 64), amx::multiply_add<2, 5, 6>();
      if (kWide) amx::multiply_add<3, 5, 7>();
    }
    amx::store<0>(out, kBytes);
    if (kWide) amx::store<1>(out + 16, kBytes);
    amx::store<2>(low, kBytes);
    if (kWide) amx::store<3>(low + 16, kBytes);
  }

  const Problem& p_;
  const int block_;
  float *keys_, *values_, *spare_;
};

}  // namespace attention
#endif
