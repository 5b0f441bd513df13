// The inference kernels' entry points, which check and flatten the arguments for either device.
// Include it after the device's copy header.
#pragma once

#include <cmath>

#include "../workspace/rows.h"

namespace opbuild::inference {

using workspace::Place;
using workspace::Rows;

// One fused projection on its way to the queries and the cache. Its heads are numbered through:
// queries, keys, values.
struct Rotation {
  Rows qkv, query, keys, values;
  Place place;
  int64_t batch;
  int heads, kv_heads, size, rotary_dim;
  bool interleaved;
  double log2_step;  // From one pair's frequency to the next.
  const int64_t* positions;
  int64_t position_strides[2];

  OPBUILD_EVERYWHERE int all_heads() const { return heads + 2 * kv_heads; }
  // How many of a head's features turn.
  OPBUILD_EVERYWHERE int turned(int head) const { return head < heads + kv_heads ? rotary_dim : 0; }
  // In double: float32 angles are off by 0.01 at position 100,000.
  OPBUILD_EVERYWHERE double frequency(int pair) const { return exp2(pair * log2_step); }

  OPBUILD_EVERYWHERE int64_t position(int64_t b, int64_t t, int64_t first_row) const {
    return positions ? positions[b * position_strides[0] + t * position_strides[1]] : first_row + t;
  }
  OPBUILD_EVERYWHERE char* destination(int64_t b, int head, int64_t t, int64_t first_row) const {
    if (head < heads) return query.at(b, head, t);
    if (head < heads + kv_heads) return keys.at(b, head - heads, first_row + t);
    return values.at(b, head - heads - kv_heads, first_row + t);
  }
};

// Each device defines these.
void rotate(const Rotation& p, const Tensor& qkv);
void scale(const Tensor& weight, const Tensor& absmax, const MutableTensor& out);

inline void split_heads(Tensor q, Tensor k, Tensor v, MutableTensor q_out, MutableTensor k_out,
                        MutableTensor v_out) {
  const auto copy = [](const Tensor& from, const Tensor& to) {
    OPBUILD_CHECK(from.size(2) == to.size(-2), "a result must have its source's tokens.");
    return workspace::copy_between(from, to);
  };
  workspace::run({{copy(q, q_out), copy(k, k_out), copy(v, v_out)}, 3});
}

inline void dequantize(Tensor weight, Tensor absmax, MutableTensor out) {
  if (weight.numel() == 0) return;
  OPBUILD_CHECK(
      weight.dim() == 2 && (weight.stride(1) == 1 || weight.size(1) < 2) &&
          absmax.is_contiguous() && absmax.numel() == weight.size(1) && out.is_contiguous() &&
          out.numel() == weight.numel(),
      "the weight must be [in, out] with dense rows, and absmax and the result match it.");
  scale(weight, absmax, out);
}

inline void rotate_append(Tensor qkv, MutableTensor query, MutableTensor block, int64_t end,
                          std::optional<Tensor> counter, std::optional<Tensor> positions,
                          int rotary_dim, bool interleaved, double theta) {
  const int64_t batch = qkv.size(0), tokens = qkv.size(2), size = qkv.size(3);
  const Place place = workspace::place_in(block, tokens, end, counter);
  OPBUILD_CHECK(qkv.dim() == 4 && query.dim() == 4 && query.size(0) == batch &&
                    query.size(2) == tokens && query.size(3) == size && block.size(1) >= batch &&
                    block.size(4) == size && qkv.size(1) == query.size(1) + 2 * block.size(2) &&
                    query.dtype() == qkv.dtype() && block.dtype() == qkv.dtype(),
                "qkv, the queries and the cache block do not match.");
  OPBUILD_CHECK(qkv.size(1) * size < (1 << 30), "a token has 2^30 features or more.");
  OPBUILD_CHECK(rotary_dim >= 0 && rotary_dim <= size && rotary_dim % 2 == 0,
                "rotary_dim must be even, and at most the head size.");
  OPBUILD_CHECK(!positions || (positions->size(0) == batch && positions->size(1) == tokens),
                "positions must be [batch, tokens].");
  const Rotation p{workspace::rows_of(qkv),
                   workspace::rows_of(query),
                   workspace::rows_of(block, 0),
                   workspace::rows_of(block, 1),
                   place,
                   batch,
                   static_cast<int>(query.size(1)),
                   static_cast<int>(block.size(2)),
                   static_cast<int>(size),
                   rotary_dim,
                   interleaved,
                   rotary_dim ? -2 * std::log2(theta) / rotary_dim : 0,
                   positions ? positions->data<int64_t>() : nullptr,
                   {positions ? positions->stride(0) : 0, positions ? positions->stride(1) : 0}};
  if (qkv.numel()) rotate(p, qkv);
}

// Calls body with a value of the tensor's element type.
template <class Half, class BFloat16, class Body>
void with_float_type(const Tensor& x, const Body& body) {
  if (x.dtype() == DType::Float16) return body(Half{});
  if (x.dtype() == DType::BFloat16) return body(BFloat16{});
  OPBUILD_CHECK(x.dtype() == DType::Float32, "float32, float16 or bfloat16 is needed, not %s.",
                dtype_name(x.dtype()));
  body(float{});
}

OPBUILD_EXPORT(split_heads);
OPBUILD_EXPORT(rotate_append);
OPBUILD_EXPORT(dequantize);

}  // namespace opbuild::inference
