// The one memory-bound pass on either side of a convolution. See `Stage` in ../staged.py.
//
// Layout: [B, C, T, H, W] over channels-last memory. Tiling: threads take whole lines of the
// result. Bound: memory.
#include <opbuild/parallel.h>

#include <algorithm>
#include <cmath>

#include "../../spatial/cpu/lanes.h"

using namespace spatial;
using opbuild::MutableTensor;
using opbuild::Tensor;
using MaybeTensor = std::optional<Tensor>;

namespace {

constexpr int64_t kGrain = 16384;  // Elements that are worth a thread.

const Element* elements(const MaybeTensor& tensor) { return tensor ? tensor->data<Element>() : nullptr; }

int64_t line_at(const Tensor& video, int64_t batch, int64_t frame, int64_t y) {
  return batch * video.stride(0) + frame * video.stride(2) + y * video.stride(3);
}

struct Pixel {
  const Element *bias, *gamma;
  int64_t channels;
  bool silu;

  void write(const Element* from, const Element* residual, Element* to) const {
    const auto value = [&](int64_t at, int count) {
      return load(from, at, count) + load(bias, at, count) + load(residual, at, count);
    };
    if (!gamma) return along(channels, [&](int64_t at, int count) { store(to, at, count, value(at, count)); });
    Floats squares = {};
    along(channels, [&](int64_t at, int count) {
      const Floats values = value(at, count);
      squares += values * values;
    });
    const float scale = std::sqrt(channels / std::max(total(squares), 1e-24f));  // The floor of F.normalize.
    along(channels, [&](int64_t at, int count) {
      const Floats normed = value(at, count) * scale * load(gamma, at, count);
      store(to, at, count, silu ? swish(normed) : normed);
    });
  }
};

}  // namespace

void stage(Tensor x, MutableTensor out, MaybeTensor bias, MaybeTensor residual, MaybeTensor gamma, MaybeTensor history,
           std::optional<MutableTensor> kept, bool silu, bool corners) {
  const int64_t channels = out.size(1), frames = x.size(2), lines = out.size(3), line_size = out.size(4) * channels;
  const int64_t height = corners ? lines : x.size(3), width = corners ? out.size(4) : x.size(4);
  const int64_t past = history ? history->size(2) : 0, pixel_stride = x.stride(4);
  const Pixel pixel = {elements(bias), elements(gamma), channels, silu};

  const auto write_line = [&](int64_t index) {
    const int64_t y = index % lines, batch = index / lines / out.size(2);
    const int64_t frame = index / lines % out.size(2) - (out.size(2) - frames);
    Element* const to = out.data<Element>() + index * line_size;
    const int64_t size = y < height && frame >= -past ? width * channels : 0;
    std::fill(to + size, to + line_size, Element(0.f));
    if (!size) return;
    if (frame < 0) {
      std::copy_n(elements(history) + line_at(*history, batch, past + frame, y), size, to);
    } else {
      const Element* const from = x.data<Element>() + line_at(x, batch, frame, (y + corners) >> corners);
      const Element* const added = residual ? elements(residual) + line_at(*residual, batch, frame, y) : nullptr;
      for (int64_t i = 0; i < width; ++i) {
        const int64_t corner = corners ? y % 2 * 2 + i % 2 : 0;
        pixel.write(from + ((i + corners) >> corners) * pixel_stride + corner * channels,
                    added ? added + i * channels : nullptr, to + i * channels);
      }
    }
    const int64_t place = kept ? frame - (frames - kept->size(2)) : -1;
    if (place >= 0) std::copy_n(to, size, kept->data<Element>() + line_at(*kept, batch, place, y));
  };
  opbuild::parallel_for(out.numel() / line_size, std::max<int64_t>(1, kGrain / line_size),
                        [&](int64_t begin, int64_t end) {
                          for (int64_t index = begin; index < end; ++index) write_line(index);
                        });
}

OPBUILD_EXPORT(stage);
