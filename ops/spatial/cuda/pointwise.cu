// Activations, GEGLU, bias with residual add, nearest upsampling and timestep waves.
//
// Layout: contiguous rows (an image's row is one pixel's channels). Tiling: one 16-byte pack a
// thread, or one element when the row's width does not divide. Bound: memory.
#include "rows.cuh"

namespace spatial {
namespace {

struct Activate {
  const Element* x;
  Element* out;
  int activation;

  template <int V>
  __device__ void at(int64_t row, int column, int width) const {
    float values[V];
    if (activation == kGeglu) {
      const Element* from = x + 2 * row * width + column;
      const Vec<V> value = Vec<V>::load(from), gate = Vec<V>::load(from + width);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = value[j] * gelu(gate[j]);
    } else {
      const Vec<V> value = Vec<V>::load(x + row * width + column);
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = activate(value[j], activation);
    }
    Vec<V>::round(values).store(out + row * width + column);
  }
};

struct BiasAdd {
  const Element *x, *bias, *residual, *residual_bias;
  Element* out;

  template <int V>
  __device__ void at(int64_t row, int column, int width) const {
    const int64_t index = row * width + column;
    const Vec<V> a = Vec<V>::load(x + index), b = Vec<V>::load_or_zero(bias, column);
    const Vec<V> c = Vec<V>::load_or_zero(residual, index), d = Vec<V>::load_or_zero(residual_bias, column);
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j) values[j] = (a[j] + b[j]) + (c[j] + d[j]);
    Vec<V>::round(values).store(out + index);
  }
};

struct Upsample {
  const Element* x;
  Element* out;
  int height, width, out_height, out_width;
  float height_ratio, width_ratio;  // In float, so that the same pixels are picked as by torch.

  template <int V>
  __device__ void at(int64_t pixel, int channel, int channels) const {
    const auto [line, column] = divide(pixel, out_width);
    const auto [image, row] = divide(line, out_height);
    const int from_row = min(static_cast<int>(row * height_ratio), height - 1);
    const int from_column = min(static_cast<int>(column * width_ratio), width - 1);
    const int64_t from = (image * height + from_row) * width + from_column;
    Vec<V>::load(x + from * channels + channel).store(out + pixel * channels + channel);
  }
};

// Rounds step by step as diffusers does: at timestep 999, one last place of a frequency shows.
struct Waves {
  const float* timesteps;
  int64_t stride;
  float* out;
  bool cos_first;
  float per_step, scale;

  template <int V>
  __device__ void at(int64_t row, int column, int half) const {
    const float frequency = expf(-9.210340371976184f * column * per_step);
    float* const to = out + 2 * row * half + column;
    sincosf(scale * (timesteps[row * stride] * frequency), to + (cos_first ? half : 0), to + (cos_first ? 0 : half));
  }
};

}  // namespace
}  // namespace spatial

using namespace spatial;

void activation(opbuild::Tensor x, opbuild::MutableTensor out, int kind) {
  over_rows(Activate{elements(x), elements(out), kind}, out.numel(), out.size(out.dim() - 1));
}

// `out` may be `x`.
void bias_add(opbuild::Tensor x, MaybeTensor bias, MaybeTensor residual, MaybeTensor residual_bias,
              opbuild::MutableTensor out, int width) {
  const BiasAdd add = {elements(x), elements(bias), elements(residual), elements(residual_bias), elements(out)};
  over_rows(add, out.numel(), width);
}

void upsample_nearest(opbuild::Tensor x, opbuild::MutableTensor out) {
  Upsample up = {elements(x), elements(out), int(x.size(2)), int(x.size(3)), int(out.size(2)), int(out.size(3))};
  up.height_ratio = static_cast<float>(up.height) / up.out_height;
  up.width_ratio = static_cast<float>(up.width) / up.out_width;
  over_rows(up, out.numel(), out.size(1));
}

void timestep_embedding(opbuild::Tensor timesteps, opbuild::MutableTensor out, bool cos_first, double shift,
                        double scale) {
  const int half = out.size(1) / 2;
  const float per_step = 1.f / static_cast<float>(half - shift);
  const Waves waves = {
      timesteps.data<float>(), timesteps.stride(0), out.data<float>(), cos_first, per_step, float(scale)};
  over_packs<1>(waves, out.numel() / 2, half);
}

OPBUILD_EXPORT(activation);
OPBUILD_EXPORT(timestep_embedding);
OPBUILD_EXPORT(bias_add);
OPBUILD_EXPORT(upsample_nearest);
