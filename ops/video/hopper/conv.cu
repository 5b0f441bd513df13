// A causal 3-D convolution as an implicit GEMM, with bias, residual and the next layer's RMS norm.
//
// Layout: [batch, frame, y, x, channel]. Earlier frames come from a tensor of their own, and TMA
// fills the border with zeros, so nothing is concatenated or padded. Frames before the first are
// skipped.
// Tiling: a warpgroup has 8 lines of 8 * kSlices pixels, by kOutputs. TMA fetches that box with its
// halo once for each frame and 64 bytes of channels. The nine taps are then nine descriptors of the
// same shared memory: wgmma swizzles by address, so a tile may start at any pixel. That takes the
// inputs' traffic from L2 to a seventh, without which 96 outputs could not feed the tensor cores.
// Blocks are persistent. Two warpgroups share the weights, two warps copy, and two more save the
// frames that the next call needs.
// Bound: the tensor cores; with 32 outputs, reading shared memory.
#include "../../spatial/hopper/ring.cuh"
#include "pack.cuh"

namespace video {

using namespace opbuild::sm90;
using spatial::Ring;

struct Convolution {
  CUtensorMap x_map, history_map;
  Frames x, history;
  const Element *weights, *bias, *residual, *gamma;
  Element *out, *normed, *kept;
  int batches, height, width, channels, outputs;
  int past, kept_frames;
  int times, steps;
  int reach;     // Of the window from its centre: 0 or 1.
  int upsample;  // Four sets of 2x2 taps, one for each corner of a 2x2 patch of the output.
  Divisor tiles, columns, frames, pairs, boxes_across;
  int work_count;
};

// Two boxes of one frame, and one tile of outputs.
struct Work {
  int column, corner, output, frame, pair, batch, first_time;

  __device__ Work(const Convolution& p, int index) {
    corner = column = p.columns.peel(index);
    output = p.tiles.peel(corner) * kOutputs;
    frame = p.frames.peel(index);
    pair = p.pairs.peel(index);
    batch = index;
    first_time = max(0, p.times - 1 - p.past - frame);
  }

  // The first pixel of a box. A last, odd one lies below the frame.
  __device__ int2 origin(const Convolution& p, int warpgroup) const {
    int line = 2 * pair + warpgroup;
    const int x = p.boxes_across.peel(line) * 8 * kSlices;
    return {x, 8 * line};
  }
};

__device__ int taps_across(const Convolution& p) { return 2 * p.reach + 1 - p.upsample; }
__device__ int halo_width(const Convolution& p) { return 8 * kSlices + 2 * p.reach; }

__device__ void copy_halos(const Convolution& p, Ring<Halos> ring) {
  const int bytes = 2 * (8 + 2 * p.reach) * halo_width(p) * kRowBytes;
  for (int index = blockIdx.x; index < p.work_count; index += gridDim.x) {
    const Work w(p, index);
    const int2 left = w.origin(p, 0), right = w.origin(p, 1);
    for (int frame = w.frame + w.first_time + 1 - p.times; frame <= w.frame; ++frame) {
      const CUtensorMap& map = frame < 0 ? p.history_map : p.x_map;
      const int at = frame < 0 ? p.past + frame : frame;
#pragma unroll 1
      for (int channel = 0; channel < p.channels; channel += kDepth, ring.advance()) {
        mbarrier_wait(ring.empty(), ring.parity ^ 1);
        mbarrier_expect_tx(ring.full(), bytes);
        tma_load(ring.inputs(), map, ring.full(), channel, left.x - p.reach, left.y - p.reach, at, w.batch);
        tma_load(ring.inputs() + kHaloBytes, map, ring.full(), channel, right.x - p.reach, right.y - p.reach, at,
                 w.batch);
      }
    }
  }
}

__device__ void copy_weights(const Convolution& p, Ring<Taps> ring) {
  const int stages = p.steps * taps_across(p) * taps_across(p);  // For one frame.
  for (int index = blockIdx.x; index < p.work_count; index += gridDim.x) {
    const Work w(p, index);
    const Element* from = p.weights + int64_t{w.column * p.times + w.first_time} * stages * (kOutputs * kDepth);
#pragma unroll 1
    for (int left = (p.times - w.first_time) * stages; left; --left, from += kOutputs * kDepth, ring.advance()) {
      mbarrier_wait(ring.empty(), ring.parity ^ 1);
      mbarrier_expect_tx(ring.full(), Taps::kStageBytes);
      bulk_load(ring.inputs(), from, Taps::kStageBytes, ring.full());
    }
  }
}

// For 64 threads a block. The tensor cores leave memory idle, so this costs no time.
__device__ void keep_frames(const Convolution& p) {
  const int64_t packs = int64_t{p.height} * p.width * p.channels / kWide;
  for (int index = 0; index < p.batches * p.kept_frames; ++index) {
    const int batch = index / p.kept_frames, frame = p.frames - p.kept_frames + index % p.kept_frames;
    const auto* const from =
        reinterpret_cast<const uint4*>(frame < 0 ? p.history.at(batch, p.past + frame) : p.x.at(batch, frame));
    uint4* const to = reinterpret_cast<uint4*>(p.kept) + index * packs;
#pragma unroll 1
    for (int64_t at = blockIdx.x * 256 + threadIdx.x % 64; at < packs; at += gridDim.x * 256) {
      uint4 values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = __ldcs(from + (at + 64 * i < packs ? at + 64 * i : at));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (at + 64 * i < packs) __stcs(to + at + 64 * i, values[i]);
      }
    }
  }
}

// A thread's share of the output: a pixel in each of two lines of each slice.
struct Place {
  int64_t offset;
  int line_stride, slice_stride;
  int lines, pixels, outputs, output;  // The first three count what is left before the edge.

  __device__ Place(const Convolution& p, const Work& w, int warpgroup) {
    const int2 origin = w.origin(p, warpgroup);
    const int x = origin.x + threadIdx.x % 32 / 4, y = origin.y + threadIdx.x % 128 / 32 * 2;
    const int64_t line = (((int64_t{w.batch} * p.frames + w.frame) * p.height + y) << p.upsample) + w.corner / 2;
    output = w.output + threadIdx.x % 4 * kWide;
    offset = (((line * p.width + x) << p.upsample) + w.corner % 2) * p.outputs + output;
    line_stride = p.width * p.outputs << 2 * p.upsample;
    slice_stride = 8 * p.outputs << p.upsample;
    lines = p.height - y, pixels = p.width - x, outputs = p.outputs - output;
  }

  __device__ bool has(int slice, int line, int band) const {
    return line < lines && 8 * slice < pixels && band * kBand < outputs;
  }
  __device__ int64_t at(int slice, int line, int band) const {
    return offset + (line * line_stride + slice * slice_stride) + band * kBand;
  }
};

template <class Body>
__device__ void each_pixel(Body body) {
#pragma unroll
  for (int i = 0; i < 2 * kSlices; ++i) body(i / 2, i % 2);
}

__device__ void store_if(bool wanted, Element* to, const float (&values)[kWide]) {
  const Wide pack = Wide::round(values);
  st_global_if(wanted, to, reinterpret_cast<const uint32_t (&)[4]>(pack));
}

// The special function unit bounds the epilogue, and tanh takes one of its instructions for swish's
// two. Its error of x / 4096 is an eighth of what rounding x to bf16 may cost.
__device__ float silu(float x) {
  if constexpr (!Wide::kBf16) return swish(x);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * x));
  return 0.5f * x * tanh + 0.5f * x;
}

struct Sums {
  float slices[kSlices][kOutputs / 2];

  // The epilogue has no registers to spare for loads, so bias and residual are the first values.
  __device__ void start(const Convolution& p, const Place& place) {
    Wide residuals[kBands][2 * kSlices] = {};
    if (p.residual) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        each_pixel([&](int slice, int line) {
          if (place.has(slice, line, band))
            residuals[band][2 * slice + line] = Wide::load(p.residual + place.at(slice, line, band));
        });
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const Wide bias =
          Wide::load_or_zero(band * kBand < place.outputs ? p.bias : nullptr, place.output + band * kBand);
      each_pixel([&](int slice, int line) {
#pragma unroll
        for (int j = 0; j < kWide; ++j)
          slices[slice][sum_at(line, band, j)] = bias[j] + residuals[band][2 * slice + line][j];
      });
    }
  }

  template <class Value>
  __device__ void store(Element* out, const Place& place, int band, Value value) const {
    each_pixel([&](int slice, int line) {
      float values[kWide];
#pragma unroll
      for (int j = 0; j < kWide; ++j) values[j] = value(slices[slice][sum_at(line, band, j)], 2 * slice + line, j);
      store_if(place.has(slice, line, band), out + place.at(slice, line, band), values);
    });
  }

  __device__ void finish(const Convolution& p, const Place& place) const {
    if (p.out) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) store(p.out, place, band, [](float sum, int, int) { return sum; });
    }
    if (!p.gamma) return;
    // The tile has all outputs, and the sums beyond them are zero.
    float scales[2 * kSlices];
    each_pixel([&](int slice, int line) {
      float squares = 0.f;
#pragma unroll
      for (int i = 0; i < kBands * kWide; ++i) {
        const float sum = slices[slice][sum_at(line, i / kWide, i % kWide)];
        squares += sum * sum;
      }
      scales[2 * slice + line] = inverse_rms(warp_sum(squares, 4), p.outputs);
    });
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const Wide gamma =
          Wide::load_or_zero(band * kBand < place.outputs ? p.gamma : nullptr, place.output + band * kBand);
      store(p.normed, place, band, [&](float sum, int pixel, int j) { return silu(sum * scales[pixel] * gamma[j]); });
    }
  }

  __device__ void hold() {
#pragma unroll
    for (auto& slice : slices) pin(slice);
  }
};

__device__ void prefetch_residual(const Convolution& p, const Place& place) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    each_pixel([&](int slice, int line) {
      if (place.has(slice, line, band)) prefetch_to_l2(p.residual + place.at(slice, line, band));
    });
  }
}

__device__ void multiply(const Convolution& p, Ring<Halos> halos, Ring<Taps> taps, int warpgroup) {
  constexpr int kPixel = kRowBytes / 16;  // A descriptor counts in 16 bytes.
  const int across = taps_across(p), line = halo_width(p) * kPixel;
  // Each 8 rows of a slice are one line of the halo.
  const uint64_t line_apart = uint64_t(line - 8 * kPixel) << 32;
  for (int index = blockIdx.x; index < p.work_count; index += gridDim.x) {
    const Work w(p, index);
    Sums sums;
    sums.start(p, Place(p, w, warpgroup));
    sums.hold();

    const int first_tap = w.corner / 2 * line + w.corner % 2 * kPixel + warpgroup * (kHaloBytes / 16);
    int left = (p.times - w.first_time) * p.steps * across * across, x = 0, y = 0;
    uint32_t used_tap = 0, used_halo = 0;
    // One loop, as a path round the wgmmas would make ptxas serialise them.
#pragma unroll 1
    do {
      const uint64_t pixels =
          Descriptor<kRowBytes>(halos.inputs()).at(0) + line_apart + (first_tap + y * line + x * kPixel);
      const uint64_t weights = Descriptor<kRowBytes>(taps.inputs()).at(0);
      if ((x | y) == 0) mbarrier_wait(halos.full(), halos.parity);
      mbarrier_wait(taps.full(), taps.parity);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kPixel; k += 2) {
#pragma unroll
        for (int s = 0; s < kSlices; ++s)
          Wgmma<Element, kOutputs>::ss(sums.slices[s], pixels + 8 * s * kPixel + k, weights + k, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (used_tap) mbarrier_arrive_warp(used_tap);
      if (used_halo) mbarrier_arrive_warp(used_halo);
      used_tap = taps.empty(), used_halo = 0;
      taps.advance();
      if (++x == across) x = 0, ++y;
      if (y == across) y = 0, used_halo = halos.empty(), halos.advance();
    } while (--left);
    if (p.residual && index + gridDim.x < p.work_count)
      prefetch_residual(p, Place(p, Work(p, index + gridDim.x), warpgroup));
    wgmma_wait<0>();
    sums.hold();
    mbarrier_arrive_warp(used_tap);
    mbarrier_arrive_warp(used_halo);
    sums.finish(p, Place(p, w, warpgroup));
  }
}

__global__ void __launch_bounds__(384, 1) conv_kernel(const __grid_constant__ Convolution p) {
  const auto halos = Ring<Halos>::in_shared_memory();
  const Ring<Taps> taps = {halos.base + Halos::kBytes};
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 0 && elect_one()) {
    halos.init(1, 8);
    taps.init(1, 8);
  }
  __syncthreads();
  await_inputs();

  if (warp >= 8) {
    setmaxnreg_dec<40>();
    if (warp == 8 && elect_one()) copy_halos(p, halos);
    if (warp == 9 && elect_one()) copy_weights(p, taps);
    if (warp >= 10) keep_frames(p);
  } else {
    setmaxnreg_inc<232>();
    multiply(p, halos, taps, warp / 4);
  }
}

}  // namespace video

extern "C" __device__ const int kSharedBytes = video::Halos::kBytes + video::Taps::kBytes + 1024;
