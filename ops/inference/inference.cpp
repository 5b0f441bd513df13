// The inference kernels on the CPU. Threads take whole tokens, or whole rows of a weight.
#include <opbuild/half.h>

#include <vector>

#include "../workspace/copy_cpu.h"
#include "problems.h"

using namespace opbuild;
using inference::Rotation;
using workspace::kBytesPerThread;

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

}  // namespace

void inference::rotate(const Rotation& p, const Tensor& qkv) {
  with_float_type<Half, BFloat16>(qkv, [&](auto type) {
    const int64_t grain = kBytesPerThread / (p.all_heads() * p.size * sizeof type);
    parallel_for(p.batch * p.place.tokens, grain,
                 [&](int64_t from, int64_t to) { rotate_tokens<decltype(type)>(p, from, to); });
  });
}

void inference::scale(const Tensor& weight, const Tensor& absmax, const MutableTensor& out) {
  with_float_type<Half, BFloat16>(out, [&](auto type) {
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
