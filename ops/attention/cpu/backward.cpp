// Attention's backward on the CPU: cuts a call into chunks of rows and runs them on torch's
// threads.
//
// A chunk owns its rows of dq (gradients.h). The chunks of a key head all add to one float32 dk and
// dv. They do so in their order, each following the one before it through the keys, so one head can
// occupy many threads, and the bits do not depend on how many there are.
#include <memory>
#include <new>
#include <thread>

#include "call.h"
#include "gradients.h"

namespace attention {
namespace {

struct Head {
  const Problem* problem;
  int64_t b, kv_head, chunks;
  Scratch sums;  // Its first chunk allocates dk and dv, and its last one writes them out.
  Lines dk, dv;
};

struct Step {
  Head* head;
  int64_t chunk, follows;  // The index of the step before it, or -1.
};

// A step, and all that it follows, have added what they have for the keys before this.
struct alignas(64) Progress {
  std::atomic<int64_t> key{0};
};

// A thread keeps one head's sums for the next, unless they are large: new pages are slow to get.
thread_local Scratch spare_sums;
constexpr int64_t kMostFloatsKept = 1 << 18;

void allocate(Head& head) {
  const Problem& p = *head.problem;
  const int64_t keys = p.kv_len + kTileRows;
  const int key_step = round_up(p.head_dim, kLanes), value_step = round_up(p.value_dim, kLanes);
  head.sums = std::exchange(spare_sums, {});
  head.sums.reset(keys * (key_step + value_step));
  head.dk = {head.sums.take(keys * key_step), key_step};
  head.dv = {head.sums.take(keys * value_step), value_step};
  std::fill(head.dk.data, head.dv.from(keys, 0).data, 0.0f);
}

void write_out(const Head& head, Lines sums, int length, const View& to) {
  const Problem& p = *head.problem;
  with_float_type(to.dtype, [&](auto type) {
    for (int64_t j = 0; j < p.kv_len; ++j) {
      auto* row = reinterpret_cast<decltype(type)*>(to.at(head.b, head.kv_head, p.first_key + j));
      for (int d = 0; d < length; d += kLanes)
        store_part(row, d, length, load(sums.from(j, d).data));
    }
  });
}

// Gives up, with false, once any step has failed.
struct Turns {
  std::unique_ptr<Progress[]> progress;
  std::atomic<bool> failed{false};

  bool wait(int64_t step, int64_t key) const {
    while (step >= 0 && progress[step].key.load(std::memory_order_acquire) < key) {
      if (failed.load(std::memory_order_relaxed)) return false;
      std::this_thread::yield();
    }
    return true;
  }

  void reach(int64_t step, int64_t key) {
    progress[step].key.store(key, std::memory_order_release);
  }
};

void run_step(const Gradients& g, const Step& step, int64_t index, Turns& turns) {
  thread_local Scratch scratch;
  Head& head = *step.head;
  const Problem& p = *head.problem;
  if (step.chunk == 0) allocate(head);
  const int64_t vectors = ceil_div<int64_t>(p.rows(), kLanes);
  const int64_t first = vectors * step.chunk / head.chunks * kLanes;
  const int count = std::min(vectors * (step.chunk + 1) / head.chunks * kLanes, p.rows()) - first;
  if (count > 0) {
    Chunk chunk(p, g, head.b, head.kv_head, first, count, scratch);
    // All chunks cut the keys alike, so a tile's padding stays within the block whose turn it is.
    for (int64_t key = chunk.key_begin() / kKeyBlock * kKeyBlock; key < chunk.key_end();
         key += kKeyBlock) {
      const int keys = std::min<int64_t>(kKeyBlock, chunk.key_end() - key);
      if (!chunk.differentiate(key, keys, g.d_mask.data)) continue;
      if (!turns.wait(step.follows, key + kKeyBlock)) return;
      chunk.add_to_shared(head.dk.from(key, 0), head.dv.from(key, 0), g.d_mask, key);
      turns.reach(index, key + kKeyBlock);
    }
    chunk.write_dq();
  }
  if (!turns.wait(step.follows, kUnbounded)) return;
  turns.reach(index, kUnbounded);
  if (step.chunk + 1 < head.chunks) return;
  write_out(head, head.dk, p.head_dim, g.dk), write_out(head, head.dv, p.value_dim, g.dv);
  if (p.kv_len * (head.dk.step + head.dv.step) <= kMostFloatsKept) std::swap(spare_sums, head.sums);
  head.sums = {};
}

// The steps of so many heads at a time, in turn. Where heads share a mask's gradient, each step
// follows the one before it, whichever head that is of.
std::vector<Step> in_order(std::vector<Head>& heads, size_t together, bool one_chain) {
  std::vector<Step> steps;
  std::vector<int64_t> latest(heads.size(), -1);
  for (size_t first = 0; first < heads.size(); first += together) {
    const size_t end = std::min(first + together, heads.size());
    for (int64_t chunk = 0, more = true; more; ++chunk) {
      more = false;
      for (size_t i = first; i < end; ++i) {
        if (chunk >= heads[i].chunks) continue;
        const int64_t index = steps.size(), before = std::exchange(latest[i], index);
        steps.push_back({&heads[i], chunk, one_chain ? index - 1 : before});
        more = true;
      }
    }
  }
  return steps;
}

void run(const std::vector<Problem>& problems, const Gradients& g) {
  std::vector<Head> heads;
  double work = 0;
  bool one_chain = false, one_thread = false;
  for (const Problem& p : problems) {
    work += 2.5 * work_of(p);
    const int64_t chunks = std::max<int64_t>(1, ceil_div<int64_t>(p.rows(), Chunk::most_rows(p)));
    for (int64_t i = 0; i < p.batch * p.kv_heads; ++i) {
      heads.push_back({&p, i / p.kv_heads, i % p.kv_heads, chunks, {}, {}, {}});
    }
    if (!g.d_mask.data) continue;
    one_chain = (p.batch > 1 && !g.d_mask.batch) || (p.kv_heads > 1 && !g.d_mask.head);
    one_thread = !g.d_mask.step;  // Turns by key do not keep apart what all keys add to.
  }
  const int64_t threads = one_thread ? 1 : threads_for(work);
  // With many equal heads, a task is a whole one, whose sums then stay in its thread's cache.
  // Otherwise it is a step, and as many heads as threads advance together, so that it seldom waits.
  const int64_t count = heads.size();
  const bool whole = !one_chain && problems.size() == 1 && count >= 4 * threads;
  const std::vector<Step> steps = in_order(heads, whole || one_chain ? 1 : threads, one_chain);
  Turns turns{std::make_unique<Progress[]>(steps.size())};
  const int64_t stride = ceil_div(count, threads);
  run_tasks(whole ? stride * threads : steps.size(), threads, [&](int64_t task) {
    try {
      if (!whole) return run_step(g, steps[task], task, turns);
      // Neighbouring heads share pages of the gradients, so threads take ones that are far apart.
      const int64_t head = task % threads * stride + task / threads, chunks = heads[0].chunks;
      for (int64_t i = head * chunks; head < count && i < (head + 1) * chunks; ++i) {
        run_step(g, steps[i], i, turns);
      }
    } catch (const std::bad_alloc&) {
      turns.failed = true;
      throw;
    }
  });
}

}  // namespace
}  // namespace attention

using attention::MaybeTensor;
using opbuild::MutableTensor;
using opbuild::Tensor;
using MaybeMutable = std::optional<MutableTensor>;

void backward(double scale, std::vector<double> numbers, Tensor q, Tensor k, Tensor v,
              MaybeTensor mask, Tensor out, Tensor lse, MaybeTensor sinks, MaybeTensor seed,
              MaybeTensor cu_seqlens_q, MaybeTensor cu_seqlens_k, Tensor d_out, MaybeTensor d_lse,
              MutableTensor dq, MutableTensor dk, MutableTensor dv, MaybeTensor d_mask,
              MaybeMutable delta) {
  using namespace attention;
  Problem p = describe(scale, q, k, v, mask, out);
  add_options(p, numbers, lse, sinks, seed);
  const auto like = [](const Tensor& gradient, const Tensor& x, const char* name) {
    const View view = view_of(gradient, name, {x.size(0), x.size(1), x.size(2), x.size(3)});
    OPBUILD_CHECK(view.dtype == x.dtype() && view.step == 1, "%s must be dense, in q's dtype",
                  name);
    return view;
  };
  Gradients g{like(d_out, out, "d_out"),
              like(dq, q, "dq"),
              like(dk, k, "dk"),
              like(dv, v, "dv"),
              statistic_of(p, d_lse, "d_lse"),
              {},
              statistic_of(p, delta, "delta")};
  // It is written, though it cannot be a MutableTensor, whose elements may not overlap.
  if (d_mask) g.d_mask = view_of(*d_mask, "d_mask", {p.batch, q.size(1), p.q_len, p.kv_len});
  OPBUILD_CHECK(g.d_mask.dtype == DType::Float32, "d_mask must be float32");
  run(sequences_of(p, cu_seqlens_q, cu_seqlens_k), g);
}
OPBUILD_EXPORT(backward);
