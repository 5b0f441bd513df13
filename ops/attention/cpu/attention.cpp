// Attention on the CPU: checks a call, cuts it into tasks and runs them on torch's threads.
//
// A task is some rows of one key head (task.h). When there are too few of those for the threads,
// the keys are cut too, and the partial results are merged.
#include <opbuild/op.h>
#include <opbuild/parallel.h>

#include <atomic>
#include <cmath>
#include <optional>

#include "decode.h"
#include "panels.h"
#include "amx_gemm.h"
#include "vector_gemm.h"

namespace attention {
namespace {

constexpr int kMaxHeadDim = 512;

// How the rows and the keys of each key head are cut.
struct Plan {
  int64_t threads, row_parts, key_parts;
};

int64_t thread_count(const Problem& p) {
  // Waking a thread costs about as much as this many vector operations.
  constexpr double kWorthAThread = 16384;
  // Reading a key and a value from memory costs about as much as using them for this many rows.
  constexpr int kRowsPerRead = 4;
  const double work = double(p.batch * p.kv_heads) * (p.group * p.q_len + kRowsPerRead) * p.kv_len *
                      (p.head_dim + p.value_dim + 16) / kLanes;
  return std::clamp<double>(work / kWorthAThread, 1, opbuild::num_threads());
}

Plan make_plan(const Problem& p) {
  const int64_t threads = thread_count(p), heads = p.batch * p.kv_heads;
  const int64_t rows = p.group * p.q_len, vectors = ceil_div<int64_t>(rows, kLanes);
  const int64_t fewest = ceil_div<int64_t>(rows, kMaxTaskRows);
  Plan best{threads, fewest, 1};
  if (threads == 1) return best;
  // How long, in mean tasks, the last thread outlasts the others. Causal tasks differ in length.
  const double straggling = p.causal ? 1.0 : 0.3;
  // Smaller tasks share out more evenly, but each reads its keys and its queries anew.
  const auto time = [&](int64_t row_parts, int64_t key_parts) {
    const double task = double(ceil_div(vectors, row_parts) * kLanes + 16) *
                        (ceil_div(p.kv_len, key_parts) + (key_parts > 1 ? 64 : 16));
    return (ceil_div(heads * row_parts * key_parts, threads) + straggling) * task;
  };
  const int64_t enough = ceil_div(8 * threads, heads);
  const int64_t most =
      std::max(fewest, std::min(enough, ceil_div<int64_t>(vectors, kPanelVectors)));
  // Partial results take memory by the row, so only short queries have their keys cut.
  const bool cut_keys = !p.causal && heads * rows <= threads * kPanelRows * 2;
  double shortest = time(fewest, 1);
  for (int64_t row_parts = fewest; row_parts <= most; ++row_parts) {
    const int64_t limit = cut_keys ? std::min(enough / row_parts, p.kv_len / kDecodeBlock) : 1;
    for (int64_t key_parts = 1; key_parts <= std::max<int64_t>(limit, 1); ++key_parts) {
      const double estimate = time(row_parts, key_parts);
      if (estimate < shortest) shortest = estimate, best = {threads, row_parts, key_parts};
    }
  }
  return best;
}

// Results over parts of the keys, as [key head][part][row].
struct Partials {
  std::vector<float> values;
  std::vector<Weight> weights;
};

void run_task(const Problem& p, const Plan& plan, int64_t index, Partials& partials) {
  thread_local Scratch scratch;
  const int64_t heads = p.batch * p.kv_heads, piece = index / plan.key_parts;
  // Under the causal rule late rows take longest, so those of every head go first. Otherwise one
  // head's tasks go together, and share its keys in the cache.
  const bool late_first = p.causal && plan.threads > 1;
  const int64_t head = late_first ? piece % heads : piece / plan.row_parts;
  const int64_t row_part = late_first ? plan.row_parts - 1 - piece / heads : piece % plan.row_parts;
  const int64_t b = head / p.kv_heads, kv_head = head % p.kv_heads;
  const int64_t key_part = index % plan.key_parts;
  const int64_t all_rows = p.group * p.q_len, vectors = ceil_div<int64_t>(all_rows, kLanes);
  const int64_t first = vectors * row_part / plan.row_parts * kLanes;
  const int count = std::min(vectors * (row_part + 1) / plan.row_parts * kLanes, all_rows) - first;
  const int64_t slot = (head * plan.key_parts + key_part) * all_rows + first;
  const bool partial = plan.key_parts > 1;

  Row rows[kMaxTaskRows];
  int64_t position = first / p.group, member = first % p.group;
  for (int r = 0; r < count; ++r) {
    const int64_t h = kv_head * p.group + member;
    rows[r] = {p.q.at(b, h, position), p.mask.at(b, h, position),
               partial ? reinterpret_cast<char*>(&partials.values[(slot + r) * p.value_dim])
                       : p.out.at(b, h, position),
               p.causal ? std::min(position + 1, p.kv_len) : p.kv_len};
    if (++member == p.group) member = 0, ++position;
  }
  std::fill(rows + count, rows + round_up(count, kLanes), rows[count - 1]);

  const int64_t keys = rows[count - 1].key_end;
  const Task task{rows,
                  count,
                  p.k.at(b, kv_head, 0),
                  p.v.at(b, kv_head, 0),
                  keys * key_part / plan.key_parts,
                  keys * (key_part + 1) / plan.key_parts,
                  partial ? DType::Float32 : p.out.dtype,
                  partial ? &partials.weights[slot] : nullptr};
  if (count <= DecodeKernel::kMaxRows) return DecodeKernel(p, task, scratch).run();
#if HAS_AMX
  if (p.q.dtype == DType::BFloat16 && amx::available()) {
    return PanelKernel<AmxGemm>(p, task, scratch).run();
  }
#endif
  PanelKernel<VectorGemm>(p, task, scratch).run();
}

// Writes one row's result: the mean of its partial ones, each weighted by its share of the softmax.
void merge_row(const Problem& p, const Plan& plan, const Partials& partials, int64_t index) {
  const int64_t all_rows = p.group * p.q_len, head = index / all_rows, row = index % all_rows;
  const auto slot = [&](int64_t part) { return (head * plan.key_parts + part) * all_rows + row; };
  float peak = -kInfinity;
  for (int64_t part = 0; part < plan.key_parts; ++part) {
    peak = std::max(peak, partials.weights[slot(part)].peak);
  }
  Vec sums[kMaxHeadDim / kLanes], total = {};
  std::fill_n(sums, ceil_div(p.value_dim, kLanes), Vec{});
  for (int64_t part = 0; part < plan.key_parts; ++part) {
    const Weight weight = partials.weights[slot(part)];
    const Vec share = weight.total * exp_nonpositive(weight.peak - offset_for(splat(peak)));
    const float* values = &partials.values[slot(part) * p.value_dim];
    total += share;
    for (int d = 0; d < p.value_dim; d += kLanes) {
      sums[d / kLanes] =
          multiply_add(share, load_part(values, 1, d, p.value_dim), sums[d / kLanes]);
    }
  }
  char* out =
      p.out.at(head / p.kv_heads, head % p.kv_heads * p.group + row % p.group, row / p.group);
  with_float_type(p.out.dtype, [&](auto type) {
    for (int d = 0; d < p.value_dim; d += kLanes) {
      store_part(reinterpret_cast<decltype(type)*>(out), d, p.value_dim,
                 sums[d / kLanes] * normaliser(total));
    }
  });
}

void run(const Problem& p) {
  const Plan plan = make_plan(p);
  const int64_t rows = p.batch * p.kv_heads * p.group * p.q_len;
  const int64_t tasks = p.batch * p.kv_heads * plan.row_parts * plan.key_parts;
  Partials partials;
  if (plan.key_parts > 1) {
    partials.weights.resize(rows * plan.key_parts);
    partials.values.resize(rows * plan.key_parts * p.value_dim);
  }
  // Tasks are handed out as threads become free: masks and busy cores make them uneven.
  std::atomic<int64_t> next{0};
  opbuild::parallel_for(std::min(plan.threads, tasks), 1, [&](int64_t, int64_t) {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      run_task(p, plan, index, partials);
    }
  });
  if (plan.key_parts == 1) return;
  const int64_t grain = ceil_div<int64_t>(32768, plan.key_parts * p.value_dim);
  opbuild::parallel_for(rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) merge_row(p, plan, partials, row);
  });
}

View view_of(const opbuild::Tensor& t, const char* name, std::initializer_list<int64_t> shape) {
  OPBUILD_CHECK(t.dim() == 4, "%s must have 4 dimensions", name);
  for (int i = 0; i < 4; ++i) {
    OPBUILD_CHECK(t.size(i) == shape.begin()[i] && t.size(i) > 0,
                  "dimension %d of %s is empty or does not fit the other tensors", i, name);
  }
  const int64_t size = t.element_size();
  return {const_cast<char*>(static_cast<const char*>(t.data_ptr())),
          t.dtype(),
          t.stride(0) * size,
          t.stride(1) * size,
          t.stride(2) * size,
          t.size(3) == 1 ? 1 : t.stride(3),
          size};
}

bool is_float(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
}

}  // namespace
}  // namespace attention

// Every tensor has its full four dimensions; broadcasting is a stride of 0.
void attend(bool causal, double scale, opbuild::Tensor q, opbuild::Tensor k, opbuild::Tensor v,
            std::optional<opbuild::Tensor> mask, opbuild::MutableTensor out) {
  using namespace attention;
  OPBUILD_CHECK(q.dim() == 4 && v.dim() == 4, "q and v must have 4 dimensions");
  const int64_t batch = q.size(0), heads = q.size(1), q_len = q.size(2), head_dim = q.size(3);
  const int64_t kv_heads = v.size(1), kv_len = v.size(2), value_dim = v.size(3);
  Problem p;
  p.q = view_of(q, "q", {batch, heads, q_len, head_dim});
  p.k = view_of(k, "k", {batch, kv_heads, kv_len, head_dim});
  p.v = view_of(v, "v", {batch, kv_heads, kv_len, value_dim});
  p.out = view_of(out, "out", {batch, heads, q_len, value_dim});
  if (mask) p.mask = view_of(*mask, "mask", {batch, heads, q_len, kv_len});
  OPBUILD_CHECK(heads % kv_heads == 0, "the heads of q must be a multiple of those of k and v");
  OPBUILD_CHECK(std::max(head_dim, value_dim) <= kMaxHeadDim, "head sizes go up to %d",
                kMaxHeadDim);
  OPBUILD_CHECK(is_float(q.dtype()) && k.dtype() == q.dtype() && v.dtype() == q.dtype() &&
                    out.dtype() == q.dtype(),
                "q, k, v and out must all be float32, float16 or bfloat16");
  OPBUILD_CHECK(is_float(p.mask.dtype) || p.mask.dtype == DType::Bool,
                "the mask must be bool, float32, float16 or bfloat16");
  OPBUILD_CHECK(p.out.step == 1, "the last dimension of out must be contiguous");
  p.batch = batch, p.kv_heads = kv_heads, p.group = heads / kv_heads;
  p.q_len = q_len, p.kv_len = causal ? std::min(kv_len, q_len) : kv_len;
  p.head_dim = head_dim, p.value_dim = value_dim;
  p.causal = causal, p.scale = scale;
  run(p);
}
OPBUILD_EXPORT(attend);
