// Whole gradients into shard.grad: stage, fill a bucket, reduce-scatter it, average.
// One bucket is in flight while the next fills, which bounds the memory that they take.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include "collectives.h"

namespace opbuild::dc {

// All waits come first: on gloo, each wait writes every output of its collective again.
inline std::vector<Reduction> arrived(Model& model, std::vector<Reduction>& pending) {
  std::vector<Reduction> reductions = std::exchange(pending, {});
  for (Reduction& reduction : reductions) wait(model, reduction.received);
  for (Reduction& reduction : reductions) wait_until_let_go(model, reduction.sent);
  return reductions;
}

inline void accumulate(const Model& model, const std::vector<Reduction>& reductions) {
  const int64_t ranks = model.world * model.replicas;
  const double share = 1.0 / static_cast<double>(ranks);
  for (const Reduction& reduction : reductions) {
    Tensor& grad = reduction.param->shard.mutable_grad();
    if (grad.defined()) grad.add_(reduction.received, share);
    else grad = ranks == 1 ? reduction.received : reduction.received.mul_(share);
  }
}

// Moves each bucket in flight on by one stage. With replicas there are two, so that the slower
// link between hosts has a whole bucket's compute to hide behind.
inline void advance_reductions(Model& model) {
  std::vector<Reduction> reduced = arrived(model, model.reducing);
  if (model.replicas == 1) return accumulate(model, reduced);
  accumulate(model, arrived(model, model.averaging));
  for (auto first = reduced.begin(); first != reduced.end();) {
    const at::ScalarType dtype = first->param->shard_dtype;
    std::vector<Tensor> shards;
    for (; first != reduced.end() && first->param->shard_dtype == dtype; ++first) {
      shards.push_back(first->received);
      model.averaging.push_back({first->param, Tensor(), first->received});
    }
    sum_over_replicas(model, shards);
  }
}

inline void start_reductions(Model& model) {
  if (model.bucket.empty()) return;
  advance_reductions(model);
  for (const auto& group : split_by(std::exchange(model.bucket, {}), &Param::shard_dtype)) {
    std::vector<Tensor> inputs;
    for (Param* param : group) {
      inputs.push_back(std::move(param->staged));
      param->queued = false;
      param->marked_grad.reset();
      model.counters->reduced_bytes += inputs.back().nbytes();
    }
    std::vector<Tensor> outputs = model.group.empty() ? inputs : reduce_scatter(model, inputs);
    model.counters->reductions += 1;
    for (size_t i = 0; i < group.size(); ++i)
      model.reducing.push_back({group[i], inputs[i], outputs[i]});
  }
}

inline void enqueue(Param& param) {
  if (std::exchange(param.queued, true)) return;
  Model& model = *param.model;
  model.bucket.push_back(&param);
  int64_t bytes = 0;
  for (Param* member : model.bucket) bytes += member->staged.nbytes();
  if (bytes >= model.bucket_bytes) start_reductions(model);
}

// The gradient is copied at once, so its owner may reuse the buffer as soon as this returns.
inline void stage(Param& param, const Tensor& grad) {
  const bool first = !param.staged.defined();
  if (first) {
    const int64_t padded = param.shard_numel * param.model->world;
    param.staged = at::empty({padded}, param.shard.options());
    if (padded > param.numel) param.staged.narrow(0, param.numel, padded - param.numel).zero_();
  }
  // Each rank is sent the whole gradient of a scalar that all hold.
  Tensor whole =
      param.replicated ? param.staged : param.staged.narrow(0, 0, param.numel).view(param.shape);
  first ? whole.copy_(grad) : whole.add_(grad);
}

// Reduces all that is staged, except what may wait for the boundary.
inline void settle(Model& model, bool boundary) {
  PlainTensors plain;
  for (auto& param : model.params)
    if (param->staged.defined() && (boundary || !param->deferred)) enqueue(*param);
  start_reductions(model);
  while (!model.reducing.empty() || !model.averaging.empty()) advance_reductions(model);
  for (auto& param : model.params) {
    if (!param->staged.defined()) continue;
    // zero_grad() knows nothing of `staged`. It shows in what it does to this tensor.
    Tensor& grad = param->shard.mutable_grad();
    if (!grad.defined()) grad = at::zeros_like(param->shard);
    param->marked_grad = grad;
    param->marked_version = grad._version();
  }
}

// Applies to the waiting gradients what the user has done to shard.grad since they were staged.
inline void follow_cleared_grads(Model& model) {
  bool edited = false;
  for (auto& param : model.params) {
    if (!param->marked_grad.defined()) continue;
    const Tensor& grad = param->shard.grad();
    if (grad.is_same(param->marked_grad) && grad._version() == param->marked_version) continue;
    edited |= grad.defined();
    param->staged.reset();
    param->marked_grad.reset();
  }
  DC_CHECK(!edited, "A gradient was edited while part of it waited under no_sync(), and that ",
           "part is now dropped. Run the last backward pass outside no_sync() before editing ",
           "gradients, and discard them with zero_grad(set_to_none=True).");
}

}  // namespace opbuild::dc
