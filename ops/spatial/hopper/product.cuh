// One kernel for convolutions and linear layers: out[pixel, n] = sum over k of x[pixel, k] * w[n, k].
//
// Layout: x is [image, y, x, channel] and w is [n, tap, channel]; a matrix is an image of one line.
// A tile's pixels are a box of the image, so each tap is the same box moved, and the copy engine
// fills the padding with zeros. Up to two more inputs extend k, as a resnet's 1x1 shortcut.
// Tiling: kM pixels by kN outputs, 64 of k a stage. Blocks are persistent. One warp copies; two
// warpgroups either share each tile or, taking turns, have a tile each, so that one's epilogue
// hides behind the other's products. Two blocks may pair up and share the copies of the weights.
// Bound: the tensor cores for large tiles, L2 bandwidth for small ones.
//
// The weights' tensor map shuffles each band of 32 rows such that a thread's accumulators are 8
// neighbouring outputs, which it stores as 16 bytes with no trip through shared memory. Bias and
// residual are the accumulators' starting values, so they load while the first stage does.
#pragma once

#include "../cuda/element.cuh"
#include "../cuda/launch.cuh"
#include "ptx.cuh"

namespace spatial {

constexpr int kDepth = 64;      // Elements of k in a stage.
constexpr int kRowBytes = 128;  // The same in bytes.
constexpr int kBand = 32;
constexpr int kProductThreads = 384;

struct Geometry {
  int images, height, width;  // Of the grid of pixels that tiles cover.
  int box_images, box_height, box_width, boxes_down, boxes_across;
  int taps_across, stride, padding, channels;
  int channel_steps, main_steps, head_steps, steps;  // Stages in a tap; up to the end of each input.
  int head_channels;
  int outputs;      // A pixel's, in memory.
  int pixel_tiles;  // Counted in pairs, when blocks pair up.
  int output_tiles, splits, split_steps, pair, activation;
  bool pixels_first;  // Which way neighbouring blocks differ.
  bool upsampled;     // Four sets of weights, one for each corner of a 2x2 patch of the output.
};

// Several weights side by side are several layers on one input. A shortcut's are the second.
template <int kLayers>
struct Product {
  CUtensorMap x, shortcut[2], weights[kLayers];
  const Element* biases[kLayers];
  int ends[kLayers];  // The output at which each layer ends.
  const Element *residual, *shortcut_bias;
  Element* out;
  float* partial_sums;  // [split, pixel, output]
  Geometry g;
};

template <int M, int N, bool Turns>
struct Tile {
  static constexpr int kM = M, kN = N;
  static constexpr bool kTurns = Turns;
  static constexpr int kSlices = M / (Turns ? 64 : 128);  // Of 64 pixels, for one warpgroup.
  static constexpr int kStageBytes = (M + N) * kRowBytes;
  static constexpr int kStages = 225 * 1024 / kStageBytes < 8 ? 225 * 1024 / kStageBytes : 8;
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16) + 1024;
  static constexpr bool kManyRegisters = kSlices * N > 160;
  static constexpr bool kCanGate = N % (2 * kBand) == 0;
};

// One tile's share of k.
struct Work {
  int image, y, x;  // The box's first pixel.
  int output, layer, layer_start, corner, split, first_step, last_step;
};

template <class T, int kLayers>
__device__ Work work_at(const Product<kLayers>& p, unsigned index) {
  const Geometry& g = p.g;
  const unsigned fast = g.pixels_first ? g.pixel_tiles : g.output_tiles;
  const unsigned slow = g.pixels_first ? g.output_tiles : g.pixel_tiles;
  const unsigned a = index % fast, b = index / fast % slow;
  const unsigned box = (g.pixels_first ? a : b) * g.pair + (blockIdx.x & (g.pair - 1));
  const unsigned line = box / g.boxes_across;
  Work w;
  w.x = box % g.boxes_across * g.box_width;
  w.y = line % g.boxes_down * g.box_height;
  w.image = line / g.boxes_down * g.box_images;
  unsigned column = g.pixels_first ? b : a;
  w.corner = g.upsampled ? column % 4 : 0;
  w.output = (g.upsampled ? column / 4 : column) * (g.activation == kGeglu ? T::kN / 2 : T::kN);
  for (w.layer = 0, w.layer_start = 0; w.output >= p.ends[w.layer];) w.layer_start = p.ends[w.layer++];
  w.split = index / fast / slow;
  w.first_step = w.split * g.split_steps;
  w.last_step = min(g.steps, w.first_step + g.split_steps);
  return w;
}

template <class T>
struct Ring {
  uint32_t base;
  int stage = 0, parity = 0;

  __device__ uint32_t pixels() const { return base + stage * T::kStageBytes; }
  __device__ uint32_t weights() const { return pixels() + T::kM * kRowBytes; }
  __device__ uint32_t full() const { return base + T::kStages * T::kStageBytes + stage * 16; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void advance() {
    if (++stage == T::kStages) stage = 0, parity ^= 1;
  }
  __device__ void skip(int steps) {
    parity ^= (stage + steps) / T::kStages & 1;
    stage = (stage + steps) % T::kStages;
  }
};

__device__ inline int work_count(const Geometry& g) { return g.pixel_tiles * g.output_tiles * g.splits; }

template <class T, int kLayers>
__device__ void copy_stages(const Product<kLayers>& p, Ring<T> ring) {
  const Geometry& g = p.g;
  const bool paired = g.pair > 1, gated = T::kCanGate && g.activation == kGeglu;
  const int bytes = (g.box_images * g.box_height * g.box_width + T::kN) * kRowBytes;
  const int first = blockIdx.x >> paired;
  ptx::prefetch_map(&p.x);
  for (int index = first; index < work_count(g); index += gridDim.x >> paired) {
    const Work w = work_at<T>(p, index);
    const int band = (w.corner * g.outputs + w.output - w.layer_start) / kBand;
    const int gate_band = band + g.outputs / kBand;
    const int tap = w.first_step / g.channel_steps;
    int channel = w.first_step % g.channel_steps * kDepth, tap_start = tap * g.channels;
    int across = tap % g.taps_across, down = tap / g.taps_across;
    const int left = w.x * g.stride - g.padding + w.corner % 2, top = w.y * g.stride - g.padding + w.corner / 2;
    if (index == first) {
      // Weights come from DRAM; fetch the first while the kernel before this one finishes.
      for (int i = 0; i < min(SPATIAL_PREFETCH, min(w.last_step, g.main_steps) - w.first_step); ++i) {
        ptx::prefetch_weights(&p.weights[w.layer], tap_start + channel + i * kDepth, band);
        if (gated) ptx::prefetch_weights(&p.weights[w.layer], tap_start + channel + i * kDepth, gate_band);
      }
      await_inputs();
    }
    for (int step = w.first_step; step < w.last_step; ++step, ring.advance()) {
      ptx::wait(ring.empty(), ring.parity ^ 1);
      ptx::arrive_expecting(ring.full(), bytes);
      const CUtensorMap* weights = &p.weights[w.layer];
      int k = tap_start + channel;
      if (step < g.main_steps) {
        ptx::copy_pixels(ring.pixels(), &p.x, ring.full(), channel, left + across, top + down, w.image);
        if ((channel += kDepth) >= g.channels) {
          channel = 0, tap_start += g.channels;
          if (++across == g.taps_across) across = 0, ++down;
        }
      } else {
        const bool in_tail = step >= g.head_steps;
        k = (step - (in_tail ? g.head_steps : g.main_steps)) * kDepth;
        ptx::copy_pixels(ring.pixels(), &p.shortcut[in_tail], ring.full(), k, w.x, w.y, w.image);
        k += in_tail ? g.head_channels : 0;
        weights = &p.weights[1];
      }
      if (paired && (step ^ blockIdx.x) & 1) continue;  // The other block copies these weights.
      ptx::copy_weights(ring.weights(), weights, ring.full(), k, band, paired);
      if (gated) ptx::copy_weights(ring.weights() + T::kN / 2 * kRowBytes, weights, ring.full(), k, gate_band, paired);
    }
  }
}

// A thread's accumulators: for each of its pixels and each band, 8 neighbouring outputs.
template <class T>
struct Sums {
  static constexpr int kPixels = 2 * T::kSlices, kBands = T::kN / kBand;
  float slices[T::kSlices][T::kN / 2];
  int pixels[kPixels];  // In the output, or -1 outside it.

  __device__ float& at(int pixel, int band, int j) {
    return slices[pixel / 2][16 * band + j / 2 * 4 + pixel % 2 * 2 + j % 2];
  }

  __device__ void locate(const Geometry& g, const Work& w, int first_row) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const unsigned row = first_row + i / 2 * 64 + i % 2 * 8, line = row / g.box_width;
      const int x = w.x + row % g.box_width, y = w.y + line % g.box_height, deep = line / g.box_height;
      const bool inside = x < g.width && y < g.height && deep < g.box_images && w.image + deep < g.images;
      const int image_line = (w.image + deep) * g.height + y;
      pixels[i] = !inside       ? -1
                  : g.upsampled ? (2 * image_line + w.corner / 2) * 2 * g.width + 2 * x + w.corner % 2
                                : image_line * g.width + x;
    }
  }

  template <int kLayers>
  __device__ void start(const Product<kLayers>& p, const Work& w, int output) {
    const Geometry& g = p.g;
    const bool gated = T::kCanGate && g.activation == kGeglu;
    const Element* bias = w.split ? nullptr : p.biases[w.layer];
    const auto bias_of = [&](int band) {
      const bool gate = gated && band >= kBands / 2;
      const int n = output + (gate ? band - kBands / 2 : band) * kBand;
      return Pack<8>::load_or_zero(n < g.outputs ? bias : nullptr, n - w.layer_start + gate * g.outputs);
    };
    // A shortcut's bias is a residual that all pixels share.
    const Element* residual = w.split ? nullptr : p.residual ? p.residual : p.shortcut_bias;
    const int64_t stride = p.residual ? g.outputs : 0;
    Pack<8> residuals[kBands][kPixels], biases[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      biases[band] = bias_of(band);
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const bool wanted = residual && pixels[i] >= 0 && output + band * kBand < g.outputs;
        residuals[band][i] = {};
        if (wanted) residuals[band][i] = Pack<8>::load(residual + pixels[i] * stride + output + band * kBand);
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kPixels * 8; ++i) at(i / 8, band, i % 8) = residuals[band][i / 8][i % 8] + biases[band][i % 8];
    }
  }

  // Calls write(offset in the output, pixel, band) for each pack that lies inside it.
  template <int kCount, class Write>
  __device__ void each(const Geometry& g, int output, Write write) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int64_t offset = int64_t{pixels[i]} * g.outputs + output;
#pragma unroll
      for (int band = 0; band < kCount; ++band) {
        if (pixels[i] >= 0 && output + band * kBand < g.outputs) write(offset + band * kBand, i, band);
      }
    }
  }

  template <int kCount, class Value>
  __device__ void store(Element* out, const Geometry& g, int output, Value value) {
    each<kCount>(g, output, [&](int64_t offset, int i, int band) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = value(i, band, j);
      Pack<8>::round(values).store(out + offset);
    });
  }

  template <int kLayers>
  __device__ void finish(const Product<kLayers>& p, const Work& w, int output) {
    const Geometry& g = p.g;
    if (g.splits > 1) {
      float* const part = p.partial_sums + int64_t{w.split} * g.images * g.height * g.width * g.outputs;
      each<kBands>(g, output, [&](int64_t offset, int i, int band) {
        float4* const to = reinterpret_cast<float4*>(part + offset);
        to[0] = {at(i, band, 0), at(i, band, 1), at(i, band, 2), at(i, band, 3)};
        to[1] = {at(i, band, 4), at(i, band, 5), at(i, band, 6), at(i, band, 7)};
      });
    } else if (g.activation == kNone) {
      store<kBands>(p.out, g, output, [&](int i, int band, int j) { return at(i, band, j); });
    } else if (g.activation == kGeglu) {
      if constexpr (T::kCanGate) {
        store<kBands / 2>(p.out, g, output, [&](int i, int band, int j) {
          return at(i, band, j) * gelu(at(i, band + kBands / 2, j));
        });
      }
    } else if constexpr (!T::kManyRegisters) {
      if (g.activation == kGelu) {
        store<kBands>(p.out, g, output, [&](int i, int band, int j) { return gelu(at(i, band, j)); });
      } else {
        const float slope = g.activation == kSilu ? 1.f : 1.702f;
        store<kBands>(p.out, g, output, [&](int i, int band, int j) { return swish(at(i, band, j), slope); });
      }
    }
  }
};

template <class T, int kLayers>
__device__ void multiply_stages(const Product<kLayers>& p, Ring<T> ring, int warpgroup) {
  const Geometry& g = p.g;
  const bool paired = g.pair > 1;
  const int lane = threadIdx.x % 32;
  const int first_slice = T::kTurns ? 0 : warpgroup * T::kSlices;
  const auto release = [&](uint32_t barrier) {
    if (lane < g.pair) paired ? ptx::arrive_in_block(barrier, lane) : ptx::arrive(barrier);
  };
  const int step_between = gridDim.x >> paired;
  for (int turn = 0, index = blockIdx.x >> paired; index < work_count(g); ++turn, index += step_between) {
    const Work w = work_at<T>(p, index);
    if (T::kTurns && turn % 2 != warpgroup) {
      ring.skip(w.last_step - w.first_step);
      continue;
    }
    const int output = w.output + lane % 4 * 8;
    Sums<T> sums;
    sums.locate(g, w, first_slice * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4);
    if (turn < 2) await_inputs();
    sums.start(p, w, output);
#pragma unroll
    for (auto& slice : sums.slices) ptx::pin(slice);
    if (T::kTurns && turn) ptx::take_turn(1 + warpgroup);

    uint32_t in_use = 0;
    int steps = w.last_step - w.first_step;
    // A path round this loop would make ptxas serialise the products.
#pragma unroll 1
    do {
      const uint64_t pixels = ptx::matrix_at(ring.pixels() + first_slice * 64 * kRowBytes);
      const uint64_t weights = ptx::matrix_at(ring.weights());
      ptx::wait(ring.full(), ring.parity);
      ptx::begin_products();
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k) {
#pragma unroll
        for (int s = 0; s < T::kSlices; ++s) {
          // A descriptor counts in 16 bytes.
          ptx::multiply(sums.slices[s], pixels + s * 64 * kRowBytes / 16 + 2 * k, weights + 2 * k);
        }
      }
      ptx::commit_products();
      ptx::await_products<1>();
      if (in_use) release(in_use);
      in_use = ring.empty();
      ring.advance();
    } while (--steps);
    if (T::kTurns && index + step_between < work_count(g)) ptx::give_turn(2 - warpgroup);
    ptx::await_products<0>();
#pragma unroll
    for (auto& slice : sums.slices) ptx::pin(slice);
    release(in_use);
    sums.finish(p, w, output);
  }
}

template <class T, int kLayers>
__global__ void __launch_bounds__(kProductThreads, 1) product_kernel(const __grid_constant__ Product<kLayers> p) {
  extern __shared__ uint8_t shared[];
  // The swizzle repeats every 1024 bytes.
  const Ring<T> ring = {(static_cast<uint32_t>(__cvta_generic_to_shared(shared)) + 1023) & ~1023u};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool paired = p.g.pair > 1;
  if (threadIdx.x < T::kStages) {
    const Ring<T> mine = {ring.base, static_cast<int>(threadIdx.x)};
    ptx::init_barrier(mine.full(), 1);
    ptx::init_barrier(mine.empty(), (T::kTurns ? 4 : 8) * p.g.pair);
    ptx::publish_barriers();
  }
  paired ? ptx::sync_cluster() : __syncthreads();

  // A paired block stays until its partner has stopped signalling its barriers.
  if (warp >= 8) {
    if constexpr (T::kManyRegisters) ptx::shrink_registers<56>();
    if (warp == 8 && ptx::elect_one()) copy_stages<T>(p, ring);
    __syncwarp();
    if (paired) ptx::sync_cluster();
  } else {
    if constexpr (T::kManyRegisters) ptx::grow_registers<224>();
    multiply_stages<T>(p, ring, warp / 4);
    if (paired) ptx::sync_cluster();
  }
}

}  // namespace spatial
