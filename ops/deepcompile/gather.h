// Whole weights from shards. Each weight has its own storage, so each is freed on its own.
#pragma once

#include <ATen/ops/stack.h>

#include "collectives.h"

namespace opbuild::dc {

// One collective per dtype for those of `params` that are neither here nor on their way.
inline void start_gather(const std::vector<Param*>& params) {
  PlainTensors plain;
  std::vector<Param*> missing;
  for (Param* param : params) {
    DC_CHECK(param->model == params.front()->model, "One gather cannot serve two sharded models.");
    if (!param->gathered.defined() && std::count(missing.begin(), missing.end(), param) == 0)
      missing.push_back(param);
  }
  for (const auto& group : split_by(missing, &Param::dtype)) {
    Model& model = *group.front()->model;
    const bool alone = model.group.empty();
    std::vector<Tensor> inputs;
    for (Param* param : group)
      inputs.push_back(param->shard.detach().to(param->dtype, false, /*copy=*/alone));
    std::vector<Tensor> outputs = alone ? inputs : all_gather(model, inputs);
    model.counters->gathers += 1;
    auto companions = std::make_shared<std::vector<Param*>>(group);
    for (size_t i = 0; i < group.size(); ++i) {
      Param& param = *group[i];
      param.sent = inputs[i];
      param.companions = companions;
      param.gathered = outputs[i];
      param.gathered_version = param.shard._version();
      param.gathered_from = param.shard.const_data_ptr();
      model.counters->gathered_bytes += outputs[i].nbytes();
    }
  }
}

// A back end holds every buffer of a collective until the last has been waited for. So all are
// waited for at once, or a weight that was released would live on for its bucket's sake.
inline void finish_gather(Param& param) {
  if (!param.sent.defined()) return;
  const std::vector<Param*> members = *param.companions;
  std::vector<Tensor> inputs, outputs;
  for (Param* member : members) {
    inputs.push_back(std::move(member->sent));
    outputs.push_back(std::move(member->gathered));
  }
  for (const Tensor& output : outputs)
    wait(*param.model, output);  // if it throws, none has a weight
  wait_until_let_go(*param.model, inputs.front());
  for (size_t i = 0; i < members.size(); ++i) members[i]->gathered = std::move(outputs[i]);
}

inline void drop_gathered(Param& param) {
  finish_gather(param);
  param.gathered.reset();
}

// Whether a shard of this rank has changed since its weight was gathered. Writes through `.data`
// leave no trace, so `compare` looks at the values, which makes the host wait for the device.
inline bool has_stale_weight(Model& model, bool compare) {
  PlainTensors plain;
  std::vector<Tensor> differences;
  for (auto& param : model.params) {
    if (!param->gathered.defined()) continue;
    if (param->gathered_version != param->shard._version() ||
        param->gathered_from != param->shard.const_data_ptr())
      return true;
    if (!compare) continue;
    finish_gather(*param);
    Tensor ours = param->gathered.narrow(0, model.rank * param->shard_numel, param->shard_numel);
    differences.push_back(ours.ne(param->shard.to(param->dtype)).any());
  }
  return !differences.empty() && at::stack(differences).any().item<bool>();
}

}  // namespace opbuild::dc
