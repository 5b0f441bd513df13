// The passes of a transformer block that are not GEMMs, for the CPU.
//
// Layout: [batch, length, width] with dense rows and any other strides; a size of 1 is broadcast.
// Tiling: threads take whole rows. Bound: memory. A result may replace its input.
#include <opbuild/parallel.h>

#include <cmath>

#include "../../spatial/cpu/lanes.h"

using namespace spatial;
using opbuild::MutableTensor;
using opbuild::Tensor;
using MaybeTensor = std::optional<Tensor>;

namespace {

constexpr int64_t kGrain = 16384;  // Elements that are worth a thread.

// One row of an operand, which may be fp32 in any build, or absent.
struct Row {
  const char* data;
  bool is_float;

  explicit operator bool() const { return data; }
  Floats operator()(int64_t at, int count) const {
    return is_float ? load(reinterpret_cast<const float*>(data), at, count)
                    : load(reinterpret_cast<const Element*>(data), at, count);
  }
};

class Operand {
 public:
  explicit Operand(const MaybeTensor& x) {
    if (!x) return;
    first_ = {static_cast<const char*>(x->data_ptr()), x->dtype() == opbuild::DType::Float32};
    for (int axis = 0; axis + 1 < x->dim(); ++axis) {
      strides_[axis] = x->size(axis) > 1 ? x->stride(axis) * x->element_size() : 0;
    }
  }
  Row row(int64_t batch, int64_t token) const {
    return {first_.data + batch * strides_[0] + token * strides_[1], first_.is_float};
  }

 private:
  Row first_ = {};
  int64_t strides_[2] = {};
};

// Calls body(from, to, batch, token) for each row.
template <class Body>
void each_row(const Tensor& x, const MutableTensor& out, const Body& body) {
  const Element* inputs = x.data<Element>();
  Element* results = out.data<Element>();
  const int64_t length = x.size(1), from[] = {x.stride(0), x.stride(1)}, to[] = {out.stride(0), out.stride(1)};
  opbuild::parallel_for(x.size(0) * length, kGrain / x.size(2) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t batch = row / length, token = row % length;
      body(inputs + batch * from[0] + token * from[1], results + batch * to[0] + token * to[1], batch, token);
    }
  });
}

// Of `x - centre`: the mean, and the mean of the squares.
std::pair<float, float> moments(const Element* x, int64_t size, float centre) {
  Floats values = {}, squares = {};
  along(size, [&](int64_t at, int count) {
    const Floats centred = only(count, load(x, at, count) - centre);
    values += centred;
    squares += centred * centred;
  });
  return {total(values) / size, total(squares) / size};
}

// `angles` has each pair's cosine and sine.
inline Floats turned(Floats v, Floats angles) {
  const Floats cos = {angles[0], angles[0], angles[2], angles[2], angles[4], angles[4], angles[6], angles[6]};
  const Floats sin = {angles[1], angles[1], angles[3], angles[3], angles[5], angles[5], angles[7], angles[7]};
  const Floats others = {v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]};
  return v * cos + others * sin * Floats{-1, 1, -1, 1, -1, 1, -1, 1};
}

}  // namespace

void modulate(Tensor x, MutableTensor out, MaybeTensor weight, MaybeTensor bias, MaybeTensor scale, MaybeTensor shift,
              double eps) {
  const int64_t width = x.size(2);
  const Row weights = Operand(weight).row(0, 0), biases = Operand(bias).row(0, 0);
  const Operand scales(scale), shifts(shift);
  each_row(x, out, [&](const Element* from, Element* to, int64_t batch, int64_t token) {
    // A large mean is rounded as it is summed, so what the centred values add up to comes off too.
    const float mean = moments(from, width, 0.f).first;
    const auto [drift, squares] = moments(from, width, mean);
    const float variance = squares - drift * drift, factor = 1 / std::sqrt((variance < 0 ? 0 : variance) + eps);
    const Row gain = scales.row(batch, token), offset = shifts.row(batch, token);
    along(width, [=, drift = drift](int64_t at, int count) {
      Floats y = (load(from, at, count) - mean - drift) * factor;
      if (weights) y *= weights(at, count);
      if (biases) y += biases(at, count);
      if (gain) y += y * gain(at, count);
      store(to, at, count, offset ? y + offset(at, count) : y);
    });
  });
}

void rms_rotary(Tensor x, MutableTensor out, MaybeTensor norm, MaybeTensor rotary, double eps) {
  const int64_t width = x.size(2), size = norm ? norm->size(0) : width, head = rotary ? 2 * rotary->size(1) : width;
  const Row weights = Operand(norm).row(0, 0);
  const float* table = rotary ? rotary->data<float>() : nullptr;
  each_row(x, out, [&](const Element* from, Element* to, int64_t, int64_t token) {
    for (int64_t run = 0; run < width; run += size) {
      const float factor = weights ? 1 / std::sqrt(moments(from + run, size, 0.f).second + eps) : 1.f;
      // Each stretch lies in one run of the norm and in one head.
      for (int64_t first = run, end; first < run + size; first = end) {
        end = std::min(run + size, (first / head + 1) * head);
        along(end - first, [=, angles = token * head + first % head](int64_t at, int count) {
          Floats y = load(from, first + at, count) * factor;
          if (weights) y *= weights(first - run + at, count);
          store(to, first + at, count, table ? turned(y, load(table, angles + at, count)) : y);
        });
      }
    }
  });
}

void pointwise(Tensor x, MutableTensor out, MaybeTensor gate, MaybeTensor residual, bool gelu) {
  const int64_t width = x.size(2);
  const Operand gates(gate), residuals(residual);
  each_row(x, out, [&](const Element* from, Element* to, int64_t batch, int64_t token) {
    along(width, [=, factor = gates.row(batch, token), rest = residuals.row(batch, token)](int64_t at, int count) {
      Floats y = load(from, at, count);
      if (gelu) y = swish(y, 1.5957691216f + 0.0713548163f * y * y);  // 0.5 (1 + tanh(u)) is sigmoid(2u).
      if (factor) y *= factor(at, count);
      store(to, at, count, rest ? y + rest(at, count) : y);
    });
  });
}

OPBUILD_EXPORT(modulate);
OPBUILD_EXPORT(rms_rotary);
OPBUILD_EXPORT(pointwise);
