// The inference kernels on the CPU. Threads take whole tokens, or whole rows of a weight.
#include <opbuild/half.h>

#include <vector>

#include "../workspace/copy_cpu.h"
#include "rotation.h"

using namespace opbuild;
using inference::Rotation;
using workspace::kBytesPerThread;
using workspace::Place;

namespace {

// Pair i is features (i * kStep, i * kStep + gap).
template <int kStep, class T>
void turn(const T* x, T* out, const float* cos, const float* sin, int pairs, int gap) {
  for (int i = 0; i < pairs; ++i) {
    const float first = x[i * kStep], second = x[i * kStep + gap];
    out[i * kStep] = first * cos[i] - second * sin[i];
    out[i * kStep + gap] = second * cos[i] + first * sin[i];
  }
}

template <class T>
void rotate_tokens(const Rotation& p, int64_t begin, int64_t end) {
  const int pairs = p.rotary_dim / 2;
  const int64_t first_row = p.place.first_row();
  std::vector<double> frequencies(pairs);
  std::vector<float> cos(pairs), sin(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = p.frequency(i);
  for (int64_t token = begin; token < end; ++token) {
    const int64_t b = token / p.place.tokens, t = token % p.place.tokens;
    if (first_row < 0) {
      for (int head = 0; head < p.heads; ++head)
        for (int i = 0; i < p.size; ++i) reinterpret_cast<T*>(p.query.at(b, head, t))[i] = NAN;
      continue;
    }
    const double position = p.position(b, t, first_row);
    for (int i = 0; i < pairs; ++i) {
      cos[i] = std::cos(position * frequencies[i]);
      sin[i] = std::sin(position * frequencies[i]);
    }
    for (int head = 0; head < p.all_heads(); ++head) {
      const T* x = reinterpret_cast<const T*>(p.qkv.at(b, head, t));
      T* out = reinterpret_cast<T*>(p.destination(b, head, t, first_row));
      const int turned = p.turned(head);
      if (p.interleaved) turn<2>(x, out, cos.data(), sin.data(), turned / 2, 1);
      else turn<1>(x, out, cos.data(), sin.data(), turned / 2, pairs);
      std::memmove(out + turned, x + turned, (p.size - turned) * sizeof(T));
    }
  }
}

// Calls body with a value of the tensor's element type.
template <class Body>
void with_float_type(const Tensor& x, const Body& body) {
  if (x.dtype() == DType::Float16) return body(Half{});
  if (x.dtype() == DType::BFloat16) return body(BFloat16{});
  OPBUILD_CHECK(x.dtype() == DType::Float32, "float32, float16 or bfloat16 is needed, not %s.",
                dtype_name(x.dtype()));
  body(float{});
}

void rotate(const Rotation& p, const Tensor& qkv) {
  with_float_type(qkv, [&](auto type) {
    const int64_t grain = kBytesPerThread / (p.all_heads() * p.size * sizeof type);
    parallel_for(p.batch * p.place.tokens, grain,
                 [&](int64_t from, int64_t to) { rotate_tokens<decltype(type)>(p, from, to); });
  });
}

void scale(const Tensor& weight, const Tensor& absmax, const MutableTensor& out) {
  with_float_type(out, [&](auto type) {
    using T = decltype(type);
    const int64_t columns = weight.size(1), stride = weight.stride(0);
    const int8_t* levels = weight.data<int8_t>();
    T* result = out.data<T>();
    std::vector<float> steps(absmax.data<T>(), absmax.data<T>() + columns);
    for (float& step : steps) step /= 127;
    parallel_for(weight.size(0), kBytesPerThread / columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        for (int64_t i = 0; i < columns; ++i)
          result[row * columns + i] = levels[row * stride + i] * steps[i];
    });
  });
}

}  // namespace

void split_heads(Tensor q, Tensor k, Tensor v, MutableTensor q_out, MutableTensor k_out,
                 MutableTensor v_out) {
  const auto copy = [](const Tensor& from, const Tensor& to) {
    OPBUILD_CHECK(from.size(2) == to.size(-2), "a result must have its source's tokens.");
    return workspace::copy_between(from, to);
  };
  workspace::run({{copy(q, q_out), copy(k, k_out), copy(v, v_out)}, 3});
}

void dequantize(Tensor weight, Tensor absmax, MutableTensor out) {
  if (weight.numel() == 0) return;
  OPBUILD_CHECK(
      weight.dim() == 2 && (weight.stride(1) == 1 || weight.size(1) < 2) &&
          absmax.is_contiguous() && absmax.numel() == weight.size(1) && out.is_contiguous() &&
          out.numel() == weight.numel(),
      "the weight must be [in, out] with dense rows, and absmax and the result match it.");
  scale(weight, absmax, out);
}

void rotate_append(Tensor qkv, MutableTensor query, MutableTensor block, int64_t end,
                   std::optional<Tensor> counter, std::optional<Tensor> positions, int rotary_dim,
                   bool interleaved, double theta) {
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

OPBUILD_EXPORT(split_heads);
OPBUILD_EXPORT(rotate_append);
OPBUILD_EXPORT(dequantize);
