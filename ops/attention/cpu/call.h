// Checks the arguments that the forward and the backward share, and makes problems of them.
#pragma once

#include <opbuild/op.h>
#include <opbuild/parallel.h>

#include <atomic>
#include <optional>

#include "task.h"

namespace attention {

using opbuild::Tensor;
using MaybeTensor = std::optional<Tensor>;

inline View view_of(const Tensor& t, const char* name, std::initializer_list<int64_t> shape) {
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

inline bool is_float(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
}

// Every tensor has its full four dimensions; broadcasting is a stride of 0.
inline Problem describe(double scale, const Tensor& q, const Tensor& k, const Tensor& v,
                        const MaybeTensor& mask, const Tensor& out) {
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
  p.q_len = q_len, p.kv_len = kv_len, p.head_dim = head_dim, p.value_dim = value_dim;
  p.scale = scale;
  return p;
}

template <class T>
const T* elements_of(const MaybeTensor& t, const char* name, DType dtype, int64_t count) {
  if (!t) return nullptr;
  OPBUILD_CHECK(t->dtype() == dtype && t->is_contiguous() && t->numel() == count,
                "%s has the wrong dtype or size, or is not contiguous", name);
  return static_cast<const T*>(t->data_ptr());
}

// One float for each query, as lse has.
inline View statistic_of(const Problem& p, const MaybeTensor& t, const char* name) {
  const int64_t heads = p.kv_heads * p.group, size = sizeof(float);
  const float* data = elements_of<float>(t, name, DType::Float32, p.batch * heads * p.q_len);
  if (!data) return {};
  return {reinterpret_cast<char*>(const_cast<float*>(data)),
          DType::Float32,
          heads * p.q_len * size,
          p.q_len * size,
          size,
          1,
          size};
}

// `numbers` is what `_numbers` in __init__.py lists.
inline void add_options(Problem& p, const std::vector<double>& numbers, const MaybeTensor& lse,
                        const MaybeTensor& sinks, const MaybeTensor& seed) {
  OPBUILD_CHECK(numbers.size() == 6 && numbers[1] >= 0 && numbers[2] >= 0, "bad options");
  p.lower_right = numbers[0];
  p.left = std::min<double>(numbers[1], kUnbounded),
  p.right = std::min<double>(numbers[2], kUnbounded);
  p.softcap = numbers[3], p.dropout_threshold = numbers[4], p.dropout_scale = numbers[5];
  p.lse = statistic_of(p, lse, "lse");
  p.sinks = elements_of<float>(sinks, "sinks", DType::Float32, p.kv_heads * p.group);
  p.seed = elements_of<int32_t>(seed, "seed", DType::Int32, 2);
}

// A problem for each packed sequence, or else the one.
inline std::vector<Problem> sequences_of(const Problem& whole, const MaybeTensor& cu_seqlens_q,
                                         const MaybeTensor& cu_seqlens_k) {
  if (!cu_seqlens_q) return {whole};
  const int64_t count = cu_seqlens_q->numel();
  const int32_t* queries = elements_of<int32_t>(cu_seqlens_q, "cu_seqlens_q", DType::Int32, count);
  const int32_t* keys = elements_of<int32_t>(cu_seqlens_k, "cu_seqlens_k", DType::Int32, count);
  OPBUILD_CHECK(keys && whole.batch == 1 && !whole.mask.data, "bad packed sequences");
  std::vector<Problem> sequences;
  for (int64_t i = 0; i + 1 < count; ++i) {
    OPBUILD_CHECK(0 <= queries[i] && queries[i] <= queries[i + 1] &&
                      queries[i + 1] <= whole.q_len && 0 <= keys[i] && keys[i] <= keys[i + 1] &&
                      keys[i + 1] <= whole.kv_len,
                  "a packed sequence lies outside its tensor");
    Problem& p = sequences.emplace_back(whole);
    p.sequence = i, p.first_query = queries[i], p.first_key = keys[i];
    p.q_len = queries[i + 1] - queries[i], p.kv_len = keys[i + 1] - keys[i];
    for (View* view : {&p.q, &p.out, &p.lse}) view->data = view->at(0, 0, queries[i]);
    for (View* view : {&p.k, &p.v}) view->data = view->at(0, 0, keys[i]);
  }
  return sequences;
}

// About how many vector operations a forward takes.
inline double work_of(const Problem& p) {
  // Reading a key and a value from memory costs about as much as using them for this many rows.
  constexpr int kRowsPerRead = 4;
  return double(p.batch * p.kv_heads) * (p.rows() + kRowsPerRead) * p.reach() *
         (p.head_dim + p.value_dim + 16) / kLanes;
}

inline int64_t threads_for(double work) {
  // Waking a thread costs about as much as this many vector operations.
  constexpr double kWorthAThread = 16384;
  return std::clamp<double>(work / kWorthAThread, 1, opbuild::num_threads());
}

// Tasks are handed out in order as threads become free: masks and busy cores make them uneven.
template <class Run>
void run_tasks(int64_t tasks, int64_t threads, Run run) {
  std::atomic<int64_t> next{0};
  opbuild::parallel_for(std::min(threads, tasks), 1, [&](int64_t, int64_t) {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(index);
  });
}

}  // namespace attention
