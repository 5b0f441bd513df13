// The host side of gemm.cuh, and the sum that ends a GEMM whose k was split.
#include <opbuild/sm90/tensor_map.cuh>

#include <algorithm>
#include <vector>

#include "../cuda/rows.cuh"
#include "problem.cuh"

namespace spatial {
namespace {

using opbuild::sm90::tensor_map;

constexpr auto kPromotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;

// Of a dense channels-last [N, C, H, W].
CUtensorMap image_map(const opbuild::Tensor& x, const Geometry& g, cuuint32_t stride) {
  const cuuint64_t images = x.size(0), channels = x.size(1), height = x.size(2), width = x.size(3);
  const cuuint64_t pixel = channels * sizeof(Element);
  return tensor_map<4>(elements(x), {channels, width, height, images}, {pixel, pixel * width, pixel * width * height},
                       {kDepth, g.box_width.value * stride, g.box_height.value * stride, cuuint32_t(g.box_images)},
                       {1, stride, stride, 1}, kPromotion);
}

// Row e + 2q + 8b of a band in shared memory is row e + 2b + 8q of the weight: wgmma gives
// thread q of a quad the columns e + 2q + 8b, which so become outputs 8q to 8q + 7.
CUtensorMap weight_map(const Element* weight, cuuint64_t rows, cuuint64_t depth, cuuint32_t box_rows) {
  OPBUILD_CHECK(rows % kBand == 0, "a weight's rows must be a multiple of %d", kBand);
  const cuuint64_t row = depth * sizeof(Element);
  return tensor_map<5>(weight, {depth, 2, 4, 4, rows / kBand}, {row, 8 * row, 2 * row, kBand * row},
                       {kDepth, 2, 4, 4, box_rows / kBand}, {1, 1, 1, 1, 1}, kPromotion);
}

struct AddSplits {
  const float* partial_sums;
  Element* out;
  int64_t count;
  int splits;

  template <int V>
  __device__ void at(int64_t row, int column, int width) const {
    const int64_t index = row * width + column;
    float total[V] = {};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const float4 part = *reinterpret_cast<const float4*>(partial_sums + split * count + index);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    Vec<V>::round(total).store(out + index);
  }
};

struct Call {
  const opbuild::Tensor& x;
  const MaybeTensor &head, &tail;
  const std::vector<opbuild::Tensor>& weights;
  const std::vector<MaybeTensor>& biases;
  const Element *shortcut_weight, *shortcut_bias, *residual;
  Element* out;
  float* partial_sums;
  int boxes, blocks;
  Geometry g;
};

template <class T, int kLayers = kFewLayers>
void run(const Call& call) {
  const auto kernel = kernel_for<T, kLayers>();
  OPBUILD_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, T::kSharedBytes));
  Gemm<kLayers> p = {};
  Geometry& g = p.g = call.g;
  const bool gated = g.activation == kGeglu;
  OPBUILD_CHECK(gated ? T::kCanGate : g.activation == kNone || T::kCanActivate,
                "this tile has no code for activation %d", g.activation);
  OPBUILD_CHECK(g.box_images * g.box_height * g.box_width <= T::kM, "the box is larger than the tile");
  const int tile_outputs = gated ? T::kN / 2 : T::kN, corners = g.upsampled ? 4 : 1;
  const int output_tiles = ceil_div(g.outputs, tile_outputs) * corners;
  g.near_tiles = g.pixels_first ? call.boxes : output_tiles;
  g.far_tiles = g.pixels_first ? output_tiles : call.boxes;
  g.work_count = call.boxes * output_tiles * g.splits;
  std::fill_n(p.ends, kLayers, INT32_MAX);
  p.x = image_map(call.x, g, g.stride);
  for (int i = 0, end = 0; i < int(call.weights.size()); ++i) {
    const int64_t rows = call.weights[i].size(0);
    OPBUILD_CHECK(end % T::kN == 0, "a tile would span two layers");
    p.weights[i] =
        weight_map(elements(call.weights[i]), rows, g.taps_across * g.taps_across * g.channels, tile_outputs);
    p.biases[i] = elements(call.biases.at(i));
    p.ends[i] = end += rows / (gated ? 2 : corners);
  }
  if (call.head) p.shortcut[0] = image_map(*call.head, g, 1);
  if (call.tail) p.shortcut[1] = image_map(*call.tail, g, 1);
  if (call.head) {
    const int depth = g.head_channels + (call.tail ? call.tail->size(1) : 0);
    p.weights[1] = weight_map(call.shortcut_weight, g.outputs, depth, tile_outputs);
  }
  p.shortcut_bias = call.shortcut_bias;
  p.residual = call.residual;
  p.out = call.out;
  p.partial_sums = call.partial_sums;

  const int blocks = std::min(call.blocks, g.work_count);
  launch(kernel, true, {blocks, kGemmThreads, 1, T::kSharedBytes}, p);
  if (g.splits > 1) {
    const int64_t count = int64_t{g.images} * g.height * g.width * g.outputs;
    over_packs<4>(AddSplits{p.partial_sums, p.out, count, g.splits}, count, g.outputs);
  }
}

// In the order of TILES in plan.py.
void run_tile(int tile, const Call& call) {
  if (call.weights.size() > kFewLayers) {
    OPBUILD_CHECK(call.weights.size() <= kManyLayers && tile < 2, "too many layers for tile %d", tile);
    return tile ? run<Tile<128, 160>, kManyLayers>(call) : run<Tile<128, 32>, kManyLayers>(call);
  }
  switch (tile) {
    case 0: return run<Tile<128, 32>>(call);
    case 1: return run<Tile<128, 160>>(call);
    case 2: return run<Tile<128, 64>>(call);
    case 3: return run<Tile<128, 96>>(call);
    case 4: return run<Tile<128, 128>>(call);
    case 5: return run<Tile<128, 256>>(call);
    case 6: return run<Tile<256, 160>>(call);
    case 7: return run<Tile<128, 128, true>>(call);
    case 8: return run<Tile<128, 160, true>>(call);
    case 9: return run<Tile<64, 32, true>>(call);
    case 10: return run<Tile<64, 160, true>>(call);
  }
  OPBUILD_CHECK(false, "there is no tile %d", tile);
}

}  // namespace
}  // namespace spatial

using namespace spatial;

// Images are [N, C, H, W] over channels-last memory. `head` and `tail` are the shortcut's input.
void gemm(opbuild::Tensor x, const std::vector<opbuild::Tensor>& weights, const std::vector<MaybeTensor>& biases,
          MaybeTensor residual, MaybeTensor head, MaybeTensor tail, MaybeTensor shortcut_weight,
          MaybeTensor shortcut_bias, opbuild::MutableTensor out, std::optional<opbuild::MutableTensor> partial_sums,
          int height, int width, int outputs, int taps_across, int stride, int padding, bool upsampled, int activation,
          int tile, int box_images, int box_height, int box_width, int splits, bool pixels_first, int blocks) {
  Geometry g = {int(x.size(0)), height, width, box_images, box_height, box_width};
  g.boxes_down = ceil_div(height, box_height);
  g.boxes_across = ceil_div(width, box_width);
  g.taps_across = taps_across;
  g.stride = stride;
  g.padding = padding;
  g.channels = x.size(1);
  g.head_channels = head ? head->size(1) : 0;
  g.channel_steps = ceil_div(g.channels, kDepth);
  g.main_steps = taps_across * taps_across * g.channel_steps;
  g.head_steps = g.main_steps + ceil_div(g.head_channels, kDepth);
  g.steps = g.head_steps + (tail ? ceil_div(tail->size(1), kDepth) : 0);
  g.outputs = outputs;
  g.split_steps = ceil_div(g.steps, splits);
  g.splits = ceil_div(g.steps, g.split_steps);
  g.activation = activation;
  g.pixels_first = pixels_first;
  g.upsampled = upsampled;
  OPBUILD_CHECK(splits == 1 || (partial_sums && activation == kNone && !upsampled), "this GEMM cannot be split");
  const int boxes = ceil_div(g.images, box_images) * g.boxes_down * g.boxes_across;
  run_tile(tile,
           {x, head, tail, weights, biases, elements(shortcut_weight), elements(shortcut_bias), elements(residual),
            elements(out), partial_sums ? partial_sums->data<float>() : nullptr, boxes, blocks, g});
}

OPBUILD_EXPORT(gemm);
