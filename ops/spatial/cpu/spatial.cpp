// The spatial kernels for the CPU.
//
// Layout: contiguous rows; an image is [N, C, H, W] over channels-last memory, a pixel to a row.
// Tiling: threads take whole rows. Bound: memory. No result depends on the number of threads.
#include <opbuild/parallel.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "lanes.h"

using namespace spatial;
using opbuild::MutableTensor;
using opbuild::Tensor;
using MaybeTensor = std::optional<Tensor>;

namespace {

constexpr int64_t kGrain = 16384;     // Elements that are worth a thread.
constexpr int64_t kChunkPixels = 64;  // Summed in float, before the sums go on in double.

// In the order of ACTIVATIONS in layout.py.
enum Activation { kNone, kSilu, kGelu, kQuickGelu, kGeglu };

const Element* elements(const MaybeTensor& tensor) { return tensor ? tensor->data<Element>() : nullptr; }

template <class Body>
void each_row(int64_t rows, int64_t width, const Body& body) {
  opbuild::parallel_for(rows, std::max<int64_t>(1, kGrain / width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// Some of a group norm's channels.
struct Part {
  const Element* data;
  int64_t first, width;
};

struct Sums {
  double values = 0, squares = 0;
};

float median(float a, float b, float c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); }

// Adds each channel's sums over some pixels to its group's. They are taken around the first pixel,
// so a large mean costs no precision.
void add_sums(const Part& part, int64_t pixel, int64_t pixels, const double* offsets, int64_t group_size,
              Sums* groups) {
  std::vector<float> scratch(2 * part.width);
  float *const sums = scratch.data(), *const squares = sums + part.width;
  const Element* const first = part.data + pixel * part.width;
  for (int64_t i = 1; i < pixels; ++i) {
    along(part.width, [=, row = first + i * part.width](int64_t at, int count) {
      const Floats value = load(row, at, count) - load(first, at, count);
      store(sums, at, count, load(sums, at, count) + value);
      store(squares, at, count, load(squares, at, count) + value * value);
    });
  }
  for (int64_t c = 0; c < part.width; ++c) {
    const double pivot = double{first[c]} + offsets[part.first + c];
    Sums& group = groups[(part.first + c) / group_size];
    group.values += sums[c] + pixels * pivot;
    group.squares += squares[c] + pivot * (2. * sums[c] + pixels * pivot);
  }
}

}  // namespace

void group_norm(Tensor head, MaybeTensor tail, MaybeTensor weight, MaybeTensor bias, MaybeTensor input_bias,
                MaybeTensor shift, MutableTensor out, int64_t groups, double eps, bool silu) {
  const int64_t images = out.size(0), channels = out.size(1), pixels = out.size(2) * out.size(3);
  const int64_t group_size = channels / groups, chunks = (pixels + kChunkPixels - 1) / kChunkPixels;
  const Part parts[] = {{elements(head), 0, head.size(1)}, {elements(tail), head.size(1), channels - head.size(1)}};
  const Element *const weights = elements(weight), *const biases = elements(bias);

  // What takes each channel to its group's origin, the group's first value.
  std::vector<double> offsets(images * channels);
  for (int64_t image = 0; image < images; ++image) {
    const Element* added = elements(input_bias);
    const Element* shifted = shift ? elements(shift) + image % shift->size(0) * shift->stride(0) : nullptr;
    double origin = 0;
    for (int64_t c = 0; c < channels; ++c) {
      const double offset = double{added ? float{added[c]} : 0.f} + (shifted ? float{shifted[c]} : 0.f);
      const Part& part = parts[c >= parts[1].first];
      if (c % group_size == 0) origin = offset + float{part.data[image * pixels * part.width + c - part.first]};
      offsets[image * channels + c] = offset - origin;
    }
  }
  std::vector<float> centres(images * channels), scales(images * channels), rests(images * channels);
  std::vector<Sums> sums(images * chunks * groups);
  each_row(images * chunks, kChunkPixels * channels, [&](int64_t index) {
    const int64_t image = index / chunks, first = index % chunks * kChunkPixels;
    for (const Part& part : parts) {
      add_sums(part, image * pixels + first, std::min(kChunkPixels, pixels - first), &offsets[image * channels],
               group_size, &sums[index * groups]);
    }
  });
  for (int64_t index = 0; index < images * groups; ++index) {
    const int64_t image = index / groups, group = index % groups;
    double mean = 0, square = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Sums& some = sums[(image * chunks + chunk) * groups + group];
      mean += some.values, square += some.squares;
    }
    mean /= pixels * group_size, square /= pixels * group_size;
    const double scale = 1 / std::sqrt(std::max(square - mean * mean, 0.) + eps);
    for (int64_t c = group * group_size; c < (group + 1) * group_size; ++c) {
      const int64_t at = image * channels + c;
      scales[at] = scale * (weights ? float{weights[c]} : 1.f);
      // Centring comes first: folded into the bias, a large mean would be rounded after it is scaled.
      centres[at] = mean - offsets[at];
      rests[at] = (centres[at] - (mean - offsets[at])) * scales[at] + (biases ? float{biases[c]} : 0.f);
    }
  }
  Element* const result = out.data<Element>();
  each_row(images * pixels, channels, [&](int64_t pixel) {
    for (const Part& part : parts) {
      const int64_t first = pixel / pixels * channels + part.first;
      const float *centre = centres.data() + first, *scale = scales.data() + first, *rest = rests.data() + first;
      const Element* from = part.data + pixel * part.width;
      Element* to = result + pixel * channels + part.first;
      along(part.width, [=](int64_t at, int count) {
        const Floats centred = load(from, at, count) - load(centre, at, count);
        const Floats value = centred * load(scale, at, count) + load(rest, at, count);
        store(to, at, count, silu ? swish(value) : value);
      });
    }
  });
}

// Returns x + residual, if there is a residual, and the norm of that.
auto layer_norm(Tensor x, MaybeTensor residual, MaybeTensor weight, MaybeTensor bias, double eps) {
  const auto sum = residual ? std::optional(empty_like(x)) : std::nullopt;
  const auto out = empty_like(x);
  const int64_t width = x.size(-1);
  const Element *inputs = elements(x), *residuals = elements(residual);
  const Element *weights = elements(weight), *biases = elements(bias);
  Element *sums = sum ? sum->data<Element>() : nullptr, *result = out.data<Element>();
  each_row(x.numel() / width, width, [=](int64_t row) {
    const int64_t base = row * width;
    const Element* from = (sums ? sums : inputs) + base;
    const auto input = [&](int64_t at) { return inputs[base + at] + (sums ? float{residuals[base + at]} : 0.f); };
    // Values are taken around a typical one, so a large mean costs no precision.
    const float pivot = Element{median(input(0), input(width / 2), input(width - 1))};
    Floats values = {}, squares = {};
    along(width, [&](int64_t at, int count) {
      if (sums) store(sums, base + at, count, load(inputs, base + at, count) + load(residuals, base + at, count));
      values += only(count, load(from, at, count) - pivot);
    });
    const float mean = total(values) / width;
    along(width, [&](int64_t at, int count) {
      const Floats centred = only(count, load(from, at, count) - pivot - mean);
      squares += centred * centred;
    });
    const float scale = 1 / std::sqrt(total(squares) / width + eps);
    along(width, [=](int64_t at, int count) {
      const Floats normed = (load(from, at, count) - pivot - mean) * scale;
      store(result, base + at, count, (weights ? normed * load(weights, at, count) : normed) + load(biases, at, count));
    });
  });
  return std::pair(sum, out);
}

void activation(Tensor x, MutableTensor out, int kind) {
  const int64_t width = out.size(-1), input_width = x.size(-1);
  const Element* inputs = elements(x);
  Element* result = out.data<Element>();
  each_row(out.numel() / width, width, [=](int64_t row) {
    along(width, [=, from = inputs + row * input_width](int64_t at, int count) {
      const Floats value = load(from, at, count);
      store(result, row * width + at, count,
            kind == kGeglu  ? value * gelu(load(from, width + at, count))
            : kind == kGelu ? gelu(value)
                            : swish(value, kind == kSilu ? 1.f : 1.702f));
    });
  });
}

// `out` may be `x`.
void bias_add(Tensor x, MaybeTensor bias, MaybeTensor residual, MaybeTensor residual_bias, MutableTensor out,
              int64_t width) {
  const Element *a = elements(x), *b = elements(bias), *c = elements(residual), *d = elements(residual_bias);
  Element* result = out.data<Element>();
  each_row(out.numel() / width, width, [=](int64_t row) {
    along(width, [=, base = row * width](int64_t at, int count) {
      store(result, base + at, count,
            (load(a, base + at, count) + load(b, at, count)) + (load(c, base + at, count) + load(d, at, count)));
    });
  });
}

void upsample_nearest(Tensor x, MutableTensor out) {
  const int64_t channels = x.size(1), height = x.size(2), width = x.size(3);
  const int64_t out_height = out.size(2), out_width = out.size(3);
  // In float, so that the same pixels are picked as by torch.
  const auto nearest = [](int64_t at, int64_t size, int64_t out_size) {
    return std::min<int64_t>(at * (static_cast<float>(size) / out_size), size - 1);
  };
  const Element* inputs = elements(x);
  Element* result = out.data<Element>();
  each_row(x.size(0) * out_height, out_width * channels, [=](int64_t line) {
    const int64_t from = line / out_height * height + nearest(line % out_height, height, out_height);
    for (int64_t column = 0; column < out_width; ++column) {
      std::copy_n(inputs + (from * width + nearest(column, width, out_width)) * channels, channels,
                  result + (line * out_width + column) * channels);
    }
  });
}

OPBUILD_EXPORT(group_norm);
OPBUILD_EXPORT(layer_norm);
OPBUILD_EXPORT(activation);
OPBUILD_EXPORT(bias_add);
OPBUILD_EXPORT(upsample_nearest);
