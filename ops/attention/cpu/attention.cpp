// Attention on the CPU: cuts a call into tasks and runs them on torch's threads.
//
// A task is some rows of one key head (task.h). When there are too few of those for the threads,
// the keys are cut too, and the partial results are merged.
#include <cmath>

#include "call.h"
#include "decode.h"
#include "panels.h"
#include "amx_gemm.h"
#include "vector_gemm.h"

namespace attention {
namespace {

// How the rows and the keys of each key head are cut.
struct Plan {
  int64_t threads, row_parts, key_parts;
};

Plan make_plan(const Problem& p, int64_t threads) {
  const int64_t heads = p.batch * p.kv_heads, keys = p.reach();
  const int64_t rows = p.group * p.q_len, vectors = ceil_div<int64_t>(rows, kLanes);
  const int64_t fewest = ceil_div<int64_t>(rows, kMaxTaskRows);
  Plan best{threads, fewest, 1};
  if (threads == 1 || rows == 0) return best;
  // How long, in mean tasks, the last thread outlasts the others. Causal tasks differ in length.
  const double straggling = p.triangular() ? 1.0 : 0.3;
  // Smaller tasks share out more evenly, but each reads its keys and its queries anew.
  const auto time = [&](int64_t row_parts, int64_t key_parts) {
    const double task = double(ceil_div(vectors, row_parts) * kLanes + 16) *
                        (ceil_div(keys, key_parts) + (key_parts > 1 ? 64 : 16));
    return (ceil_div(heads * row_parts * key_parts, threads) + straggling) * task;
  };
  const int64_t enough = ceil_div(8 * threads, heads);
  const int64_t most =
      std::max(fewest, std::min(enough, ceil_div<int64_t>(vectors, kPanelVectors)));
  // Partial results take memory by the row, so only short queries have their keys cut.
  const bool cut_keys = !p.triangular() && heads * rows <= threads * kPanelRows * 2;
  double shortest = time(fewest, 1);
  for (int64_t row_parts = fewest; row_parts <= most; ++row_parts) {
    const int64_t limit = cut_keys ? std::min(enough / row_parts, keys / kDecodeBlock) : 1;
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

void write_lse(const Problem& p, int64_t b, int64_t h, int64_t position, Weight weight) {
  *reinterpret_cast<float*>(p.lse.at(b, h, position)) = weight.peak + std::log(weight.total);
}

void run_kernel(const Problem& p, const Task& task) {
  thread_local Scratch scratch;
  if (task.row_count <= DecodeKernel::kMaxRows) return DecodeKernel(p, task, scratch).run();
#if HAS_AMX
  if (p.q.dtype == DType::BFloat16 && amx::available()) {
    return PanelKernel<AmxGemm>(p, task, scratch).run();
  }
#endif
  PanelKernel<VectorGemm>(p, task, scratch).run();
}

void run_task(const Problem& p, const Plan& plan, int64_t index, Partials& partials) {
  const int64_t heads = p.batch * p.kv_heads, piece = index / plan.key_parts;
  // Under the causal rule late rows take longest, so those of every head go first. Otherwise one
  // head's tasks go together, and share its keys in the cache.
  const bool late_first = p.triangular() && plan.threads > 1;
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
  fill_rows(p, b, kv_head, first, count, rows);
  for (int r = 0; partial && r < count; ++r) {
    rows[r].out = reinterpret_cast<char*>(&partials.values[(slot + r) * p.value_dim]);
  }
  Weight weights[kMaxTaskRows];
  std::fill_n(weights, round_up(count, kLanes), Weight{-kInfinity, 0.0f});
  if (p.sinks && key_part == 0) {
    for_rows(p, kv_head, first, count,
             [&](int r, int64_t h, int64_t) { weights[r] = {p.sinks[h], 1.0f}; });
  }
  const int64_t begin = rows[0].key_begin, keys = rows[count - 1].key_end - begin;
  run_kernel(
      p, {rows, count, p.k.at(b, kv_head, 0), p.v.at(b, kv_head, 0),
          begin + keys * key_part / plan.key_parts, begin + keys * (key_part + 1) / plan.key_parts,
          partial ? DType::Float32 : p.out.dtype, weights});
  if (partial) {
    std::copy_n(weights, count, &partials.weights[slot]);
  } else if (p.lse.data) {
    for_rows(p, kv_head, first, count,
             [&](int r, int64_t h, int64_t i) { write_lse(p, b, h, i, weights[r]); });
  }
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
  const int64_t b = head / p.kv_heads, h = head % p.kv_heads * p.group + row % p.group;
  if (p.lse.data) write_lse(p, b, h, row / p.group, {peak, total[0]});
  char* out = p.out.at(b, h, row / p.group);
  with_float_type(p.out.dtype, [&](auto type) {
    for (int d = 0; d < p.value_dim; d += kLanes) {
      store_part(reinterpret_cast<decltype(type)*>(out), d, p.value_dim,
                 sums[d / kLanes] * normaliser(total));
    }
  });
}

// A problem, cut into tasks.
struct Job {
  Plan plan;
  int64_t first_task;
  Partials partials;
};

void run(const std::vector<Problem>& problems) {
  double work = 0;
  for (const Problem& p : problems) work += work_of(p);
  const int64_t threads = threads_for(work);
  std::vector<Job> jobs;
  int64_t tasks = 0;
  for (const Problem& p : problems) {
    // A packed sequence is cut for its share of the threads.
    const int64_t share = work > 0 ? std::ceil(threads * (work_of(p) / work)) : 1;
    Job& job = jobs.emplace_back(Job{make_plan(p, std::max<int64_t>(share, 1)), tasks, {}});
    tasks += p.batch * p.kv_heads * job.plan.row_parts * job.plan.key_parts;
    if (job.plan.key_parts == 1) continue;
    job.partials.weights.resize(p.batch * p.kv_heads * p.rows() * job.plan.key_parts);
    job.partials.values.resize(job.partials.weights.size() * p.value_dim);
  }
  run_tasks(tasks, threads, [&](int64_t index) {
    const auto begun = [&](const Job& job) { return job.first_task <= index; };
    const auto job = std::partition_point(jobs.begin(), jobs.end(), begun) - 1;
    run_task(problems[job - jobs.begin()], job->plan, index - job->first_task, job->partials);
  });
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Problem& p = problems[i];
    const Job& job = jobs[i];
    if (job.plan.key_parts == 1) continue;
    const int64_t grain = ceil_div<int64_t>(32768, job.plan.key_parts * p.value_dim);
    opbuild::parallel_for(p.batch * p.kv_heads * p.rows(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) merge_row(p, job.plan, job.partials, row);
    });
  }
}

}  // namespace
}  // namespace attention

using attention::MaybeTensor;
using opbuild::MutableTensor;
using opbuild::Tensor;

void attend(bool causal, double scale, Tensor q, Tensor k, Tensor v, MaybeTensor mask,
            MutableTensor out) {
  attention::Problem p = attention::describe(scale, q, k, v, mask, out);
  if (causal) p.right = 0;
  attention::run({p});
}
OPBUILD_EXPORT(attend);

void attend_with_options(double scale, std::vector<double> numbers, Tensor q, Tensor k, Tensor v,
                         MaybeTensor mask, MutableTensor out, std::optional<MutableTensor> lse,
                         MaybeTensor sinks, MaybeTensor seed, MaybeTensor cu_seqlens_q,
                         MaybeTensor cu_seqlens_k) {
  using namespace attention;
  Problem p = describe(scale, q, k, v, mask, out);
  add_options(p, numbers, lse, sinks, seed);
  run(sequences_of(p, cu_seqlens_q, cu_seqlens_k));
}
OPBUILD_EXPORT(attend_with_options);
