// One kernel for convolutions and linear layers: out[pixel, n] = sum over k of x[pixel, k] * w[n, k].
//
// Layout: x is [image, y, x, channel] and w is [n, tap, channel]; a matrix is an image of one line.
// A tile's pixels are a box of the image, so each tap is the same box moved, and TMA
// fills the padding with zeros. Up to two more inputs extend k, as a resnet's 1x1 shortcut.
// Tiling: kM pixels by kN outputs, 64 of k a stage. Blocks are persistent. Two warps copy; two
// warpgroups either share each tile or, taking turns, have a tile each, so that one's epilogue
// hides behind the other's main loop.
// Bound: the tensor cores for large tiles, L2 bandwidth for small ones.
//
// Bias and residual load during the main loop, or, if registers are short, are the sums' starting
// values. A build holds one tiling (-DTILE_M, -DTILE_N, -DTURNS) for up to -DLAYERS weights.
#include "problem.cuh"
#include "ring.cuh"

namespace spatial {

constexpr int kEarlySteps = 4;  // Of weights, fetched to L2 before the inputs are ready.

// One tile's share of k.
struct Work {
  int image, y, x;  // The box's first pixel.
  int output, layer, layer_start, corner, split, first_step, last_step;
};

__device__ Work work_at(const Gemm& p, int index) {
  const Geometry& g = p.g;
  const int near = g.near_tiles.peel(index), far = g.far_tiles.peel(index);
  const int column = g.pixels_first ? far : near;
  int box = g.pixels_first ? near : far;
  Work w;
  w.x = g.boxes_across.peel(box) * g.box_width;
  w.y = g.boxes_down.peel(box) * g.box_height;
  w.image = box * g.box_images;
  w.corner = g.upsampled ? column & 3 : 0;
  w.output = (g.upsampled ? column >> 2 : column) * (g.activation == kGeglu ? Tile::kN / 2 : Tile::kN);
  w.layer = w.layer_start = 0;
#pragma unroll
  for (int i = 0; i < kLayers - 1; ++i) {
    if (w.output >= p.ends[i]) w.layer = i + 1, w.layer_start = p.ends[i];
  }
  w.split = index;
  w.first_step = w.split * g.split_steps;
  w.last_step = min(g.steps, w.first_step + g.split_steps);
  return w;
}

// Stages that differ only in their channel: one tap, or one input of the shortcut.
struct Run {
  const CUtensorMap *pixels, *weights;
  int x, y, channel, k, steps;
};

__device__ Run run_at(const Gemm& p, const Work& w, int step) {
  const Geometry& g = p.g;
  if (step >= g.main_steps) {
    const bool in_tail = step >= g.head_steps;
    const int channel = (step - (in_tail ? g.head_steps : g.main_steps)) * kDepth;
    const int steps = min(in_tail ? g.steps : g.head_steps, w.last_step) - step;
    return {&p.shortcut[in_tail], &p.weights[1], w.x, w.y, channel, channel + in_tail * g.head_channels, steps};
  }
  int tap = step;
  const int done = g.channel_steps.peel(tap), k = tap * g.channels + done * kDepth;
  const int x = w.x * g.stride - g.padding + (w.corner & 1) + g.taps_across.peel(tap);
  const int y = w.y * g.stride - g.padding + (w.corner >> 1) + tap;
  return {&p.x, &p.weights[w.layer], x, y, done * kDepth, k, min(g.channel_steps - done, w.last_step - step)};
}

// One thread copies the pixels and another the weights. A lone thread gets through an instruction
// in several cycles, so the length of the innermost loop is what bounds the small tiles.
template <bool kWeights>
__device__ void copy_stages(const Gemm& p, Ring<Tile> ring) {
  const Geometry& g = p.g;
  const bool gated = Tile::kCanGate && g.activation == kGeglu;
  const int bytes = (kWeights ? Tile::kN : g.box_images * g.box_height * g.box_width) * kRowBytes;
  for (int index = blockIdx.x; index < g.work_count; index += gridDim.x) {
    const Work w = work_at(p, index);
    const int band = (w.corner * g.outputs + w.output - w.layer_start) / kBand, gate_band = band + g.outputs / kBand;
    Run run = run_at(p, w, w.first_step);
    if (index == blockIdx.x) {
      // Weights come from DRAM; fetch the first while the kernel before this one finishes.
#pragma unroll 1
      for (int i = 0; kWeights && i < min(kEarlySteps, run.steps); ++i) {
        tma_prefetch_l2(*run.weights, run.k + i * kDepth, 0, 0, 0, band);
        if (gated) tma_prefetch_l2(*run.weights, run.k + i * kDepth, 0, 0, 0, gate_band);
      }
      await_inputs();
    }
    for (int step = w.first_step;; run = run_at(p, w, step)) {
      const int first = kWeights ? run.k : run.channel, end = first + run.steps * kDepth;
#pragma unroll 1
      for (int k = first; k != end; k += kDepth, ring.advance()) {
        mbarrier_wait(ring.empty(), ring.parity ^ 1);
        mbarrier_expect_tx(ring.full(), bytes);
        if constexpr (kWeights) {
          tma_load(ring.weights(), *run.weights, ring.full(), k, 0, 0, 0, band);
          if (gated)
            tma_load(ring.weights() + Tile::kN / 2 * kRowBytes, *run.weights, ring.full(), k, 0, 0, 0, gate_band);
        } else {
          tma_load(ring.inputs(), *run.pixels, ring.full(), k, run.x, run.y, w.image);
        }
      }
      if ((step += run.steps) == w.last_step) break;
    }
  }
}

// A thread's accumulators: for each of its pixels and each band, 8 neighbouring outputs.
struct Sums {
  static constexpr int kPixels = 2 * Tile::kSlices, kBands = Tile::kN / kBand;
  float slices[Tile::kSlices][Tile::kN / 2];
  int pixels[kPixels];  // In the output, or -1 outside it.
  Vec<8> biases[kBands], residuals[kBands][kPixels];
  bool has_residual;

  __device__ float& at(int pixel, int band, int j) { return slices[pixel / 2][sum_index(pixel % 2, band, j)]; }

  __device__ void locate(const Geometry& g, const Work& w, int first_row) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      int deep = first_row + i / 2 * 64 + i % 2 * 8;
      const int x = w.x + g.box_width.peel(deep), y = w.y + g.box_height.peel(deep);
      const bool inside = x < g.width && y < g.height && deep < g.box_images && w.image + deep < g.images;
      const int image_line = (w.image + deep) * g.height + y;
      pixels[i] = !inside       ? -1
                  : g.upsampled ? (2 * image_line + w.corner / 2) * 2 * g.width + 2 * x + w.corner % 2
                                : image_line * g.width + x;
    }
  }

  __device__ void start(const Gemm& p, const Work& w, int output) {
    const Geometry& g = p.g;
    const bool gated = Tile::kCanGate && g.activation == kGeglu;
    const Element* const bias = w.split ? nullptr : p.biases[w.layer];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const bool gate = gated && band >= kBands / 2;
      const int n = output + (gate ? band - kBands / 2 : band) * kBand;
      biases[band] = {};
      if (bias && n < g.outputs) biases[band] = Vec<8>::load(bias + (n - w.layer_start + gate * g.outputs));
    }
    // A shortcut's bias is a residual that all pixels share.
    const Element* const residual = w.split ? nullptr : p.residual ? p.residual : p.shortcut_bias;
    has_residual = residual;
    if (has_residual) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const Element* const row = residual + (p.residual ? int64_t{pixels[i]} * g.outputs : 0) + output;
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          residuals[band][i] = {};
          const bool inside = pixels[i] >= 0 && output + band * kBand < g.outputs;
          if (inside) residuals[band][i] = Vec<8>::load(row + band * kBand);
        }
      }
      if constexpr (Tile::kManyRegisters) {
        each_sum([&](int i, int band, int j) { at(i, band, j) = residuals[band][i][j]; });
      }
    } else if constexpr (Tile::kManyRegisters) {
      clear();
    }
    Tile::kManyRegisters ? add_biases() : clear();
  }

  __device__ void clear() {
    each_sum([&](int i, int band, int j) { at(i, band, j) = 0.f; });
  }

  __device__ void add_biases() {
    each_sum([&](int i, int band, int j) { at(i, band, j) += biases[band][j]; });
  }

  template <class Body>
  __device__ void each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kBands * kPixels * 8; ++i) body(i / 8 % kPixels, i / 8 / kPixels, i % 8);
  }

  // Calls write(offset in the output, whether it lies inside, pixel, band) for each pack. Computing
  // those outside too leaves no branches, so the packs' long chains of instructions interleave.
  template <int kCount, class Write>
  __device__ void each_pack(const Geometry& g, int output, Write write) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int64_t offset = int64_t{pixels[i]} * g.outputs + output;
#pragma unroll
      for (int band = 0; band < kCount; ++band) {
        write(offset + band * kBand, pixels[i] >= 0 && output + band * kBand < g.outputs, i, band);
      }
    }
  }

  template <int kCount, class Value>
  __device__ void store(Element* out, const Geometry& g, int output, Value value) {
    each_pack<kCount>(g, output, [&](int64_t offset, bool inside, int i, int band) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = value(i, band, j);
      st_global_if(inside, out + offset, Vec<8>::round(values).items);
    });
  }

  __device__ void finish(const Gemm& p, const Work& w, int output) {
    const Geometry& g = p.g;
    if constexpr (!Tile::kManyRegisters) {
      add_biases();
      if (has_residual) each_sum([&](int i, int band, int j) { at(i, band, j) += residuals[band][i][j]; });
    }
    if (g.splits > 1) {
      float* const part = p.partial_sums + int64_t{w.split} * g.images * g.height * g.width * g.outputs;
      each_pack<kBands>(g, output, [&](int64_t offset, bool inside, int i, int band) {
        if (!inside) return;
        float4* const to = reinterpret_cast<float4*>(part + offset);
        to[0] = {at(i, band, 0), at(i, band, 1), at(i, band, 2), at(i, band, 3)};
        to[1] = {at(i, band, 4), at(i, band, 5), at(i, band, 6), at(i, band, 7)};
      });
    } else if (g.activation == kNone) {
      store<kBands>(p.out, g, output, [&](int i, int band, int j) { return at(i, band, j); });
    } else if (g.activation == kGeglu) {
      if constexpr (Tile::kCanGate) {
        store<kBands / 2>(p.out, g, output,
                          [&](int i, int band, int j) { return at(i, band, j) * gelu(at(i, band + kBands / 2, j)); });
      }
    } else if constexpr (Tile::kCanActivate) {
      if (g.activation == kGelu) {
        store<kBands>(p.out, g, output, [&](int i, int band, int j) { return gelu(at(i, band, j)); });
      } else {
        const float slope = g.activation == kSilu ? 1.f : 1.702f;
        store<kBands>(p.out, g, output, [&](int i, int band, int j) { return swish(at(i, band, j), slope); });
      }
    }
  }
};

__device__ void multiply_stages(const Gemm& p, Ring<Tile> ring, int warpgroup) {
  const Geometry& g = p.g;
  const int lane = threadIdx.x % 32;
  const int first_slice = Tile::kTurns ? 0 : warpgroup * Tile::kSlices;
  const auto release = [&](uint32_t barrier) {
    if (lane == 0) mbarrier_arrive(barrier);
  };
  for (int turn = 0, index = blockIdx.x; index < g.work_count; ++turn, index += gridDim.x) {
    const Work w = work_at(p, index);
    if (Tile::kTurns && turn % 2 != warpgroup) {
      ring.skip(w.last_step - w.first_step);
      continue;
    }
    const int output = w.output + lane % 4 * 8;
    Sums sums;
    sums.locate(g, w, first_slice * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4);
    if (turn < 2) {
      if (p.biases[w.layer] && output < g.outputs) prefetch_to_l2(p.biases[w.layer] + (output - w.layer_start));
      await_inputs();
    }
    sums.start(p, w, output);
#pragma unroll
    for (auto& slice : sums.slices) pin(slice);
    if (Tile::kTurns && turn) bar_sync(1 + warpgroup, 256);

    uint32_t in_use = 0;
    int steps = w.last_step - w.first_step;
    // A path round this loop would make ptxas serialise the wgmmas.
#pragma unroll 1
    do {
      multiply_stage<Element>(ring, first_slice, sums.slices);
      wgmma_wait<1>();
      if (in_use) release(in_use);
      in_use = ring.empty();
      ring.advance();
    } while (--steps);
    if (Tile::kTurns && index + gridDim.x < g.work_count) bar_arrive(2 - warpgroup, 256);
    wgmma_wait<0>();
#pragma unroll
    for (auto& slice : sums.slices) pin(slice);
    release(in_use);
    sums.finish(p, w, output);
  }
}

__global__ void __launch_bounds__(kGemmThreads, 1) gemm_kernel(const __grid_constant__ Gemm p) {
  const auto ring = Ring<Tile>::in_shared_memory();
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 8 && elect_one()) prefetch_tensormap(p.x);
  if (warp == 9 && elect_one()) prefetch_tensormap(p.weights[0]);
  if (warp == 0 && elect_one()) ring.init(2, Tile::kTurns ? 4 : 8);
  __syncthreads();

  if (warp >= 8) {
    if constexpr (Tile::kManyRegisters) setmaxnreg_dec<56>();
    if (warp == 8 && elect_one()) copy_stages<false>(p, ring);
    if (warp == 9 && elect_one()) copy_stages<true>(p, ring);
  } else {
    if constexpr (Tile::kManyRegisters) setmaxnreg_inc<224>();
    multiply_stages(p, ring, warp / 4);
  }
}

}  // namespace spatial

extern "C" __device__ const int kSharedBytes = spatial::Tile::kSharedBytes;
extern "C" __device__ const int kThreads = spatial::kGemmThreads;
