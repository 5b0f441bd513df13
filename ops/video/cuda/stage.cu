// The one memory-bound pass on either side of a convolution. See `Stage` in ../staged.py.
//
// Layout: [batch, frame, y, x, channel]; out, residual and kept are dense. Tiling: a few lanes
// hold a pixel in registers, a block takes some pixels of one frame. Bound: memory.
#include "video.cuh"

namespace video {

constexpr int kThreads = 256, kPacks = 32 / kWide;  // Of one lane.

struct Stage {
  Frames x, history;
  const Element *bias, *residual, *gamma;
  Element *out, *kept;
  int64_t line_stride, pixel_stride;  // Of x.
  int frames, past, lead, kept_frames;
  int height, width, out_height;
  Divisor out_width;
  Divisor parts;  // Of a pixel that one warp cannot hold, which no norm has.
  int channels, lane_bits;
  bool corners, silu;
};

__global__ void __launch_bounds__(kThreads) stage_kernel(const __grid_constant__ Stage p) {
  int block = blockIdx.x;
  const int start = p.parts.peel(block) * kPacks * kWide << p.lane_bits;
  const int lanes = 1 << p.lane_bits, first = start + (threadIdx.x & (lanes - 1)) * kWide;
  const int pixel = block * (kThreads >> p.lane_bits) + (threadIdx.x >> p.lane_bits);
  const int batch = blockIdx.z, frame = int(blockIdx.y) - p.lead;
  int y = pixel;
  const int x = p.out_width.peel(y);
  const bool inside = y < p.height && x < p.width;
  const auto place = [&](int frames, int index) {
    return ((int64_t{batch} * frames + index) * p.height * p.width + y * p.width + x) * p.channels;
  };
  const auto each_pack = [&](bool wanted, auto body) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int channel = first + i * lanes * kWide;
      if (wanted && channel < p.channels) body(i, channel);
    }
  };

  const Element* from = p.history.at(batch, p.past + frame) + int64_t{y * p.width + x} * p.channels;
  if (frame >= 0) {
    const int corner = p.corners ? y % 2 * 2 + x % 2 : 0;
    from = p.x.at(batch, frame) + ((y + p.corners) >> p.corners) * p.line_stride +
           ((x + p.corners) >> p.corners) * p.pixel_stride + corner * p.channels;
  }
  Wide packs[kPacks] = {}, residuals[kPacks] = {};
  await_inputs();
  each_pack(inside && frame >= -p.past, [&](int i, int channel) { packs[i] = Wide::load(from + channel); });

  if (frame >= 0 && (p.bias || p.residual || p.gamma)) {
    each_pack(inside && p.residual,
              [&](int i, int channel) { residuals[i] = Wide::load(p.residual + place(p.frames, frame) + channel); });
    float values[kPacks][kWide], squares = 0.f;
    each_pack(inside, [&](int i, int channel) {
      const Wide bias = Wide::load_or_zero(p.bias, channel);
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        values[i][j] = packs[i][j] + bias[j] + residuals[i][j];
        squares += values[i][j] * values[i][j];
      }
    });
    if (p.gamma) {
      const float scale = inverse_rms(warp_sum(squares, lanes), p.channels);
      each_pack(inside, [&](int i, int channel) {
        const Wide gamma = Wide::load(p.gamma + channel);
#pragma unroll
        for (int j = 0; j < kWide; ++j) {
          const float normed = values[i][j] * scale * gamma[j];
          values[i][j] = p.silu ? swish(normed) : normed;
        }
      });
    }
    each_pack(inside, [&](int i, int) { packs[i] = Wide::round(values[i]); });
  }

  Element* const to =
      p.out + ((int64_t{batch} * gridDim.y + blockIdx.y) * p.out_height * p.out_width + pixel) * p.channels;
  each_pack(y < p.out_height, [&](int i, int channel) { packs[i].store(to + channel); });
  const int kept = frame - (p.frames - p.kept_frames);
  each_pack(inside && kept >= 0,
            [&](int i, int channel) { packs[i].store(p.kept + place(p.kept_frames, kept) + channel); });
}

}  // namespace video
