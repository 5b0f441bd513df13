// torch's functional collectives, through the boxed dispatcher: that spares ProcessGroup.hpp and
// serves every back end. They run on the back end's own stream; `wait` makes ours follow it.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <thread>

#include "registry.h"

namespace opbuild::dc {

inline c10::IValue call_collective(const char* name, torch::jit::Stack stack) {
  try {
    at::AutoDispatchBelowADInplaceOrView plain;  // their autograd kernels are written in Python
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&stack);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    fail("rank", error.what_without_backtrace());
  } catch (const std::runtime_error& error) {
    fail("rank", error.what());
  }
  return std::move(stack.front());
}

inline std::vector<Tensor> all_gather(const Model& model, const std::vector<Tensor>& inputs) {
  return call_collective("_c10d_functional::all_gather_into_tensor_coalesced",
                         {inputs, model.world, model.group})
      .toTensorVector();
}

inline std::vector<Tensor> reduce_scatter(const Model& model, const std::vector<Tensor>& inputs) {
  return call_collective("_c10d_functional::reduce_scatter_tensor_coalesced",
                         {inputs, std::string("sum"), model.world, model.group})
      .toTensorVector();
}

inline std::vector<Tensor> sum_over_replicas(const Model& model,
                                             const std::vector<Tensor>& inputs) {
  return call_collective("_c10d_functional::all_reduce_coalesced_",
                         {inputs, std::string("sum"), model.replica_group})
      .toTensorVector();
}

inline void wait(const Model& model, const Tensor& output) {
  if (!model.group.empty()) call_collective("_c10d_functional::wait_tensor", {output});
}

// gloo's thread lets go of a collective's buffers a moment after it has woken us, which on a busy
// host is long enough to break a budget. A back end that keeps them for good is waited for once.
inline void wait_until_let_go(Model& model, const Tensor& sent) {
  if (model.group.empty() || !sent.defined() || !sent.is_cpu()) return;
  for (int naps = 0; model.lets_go && sent.use_count() > 1; ++naps) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    model.lets_go = naps < 10000;
  }
}

// A fused collective carries one dtype. Groups keep the order of `params`.
inline std::vector<std::vector<Param*>> split_by(const std::vector<Param*>& params,
                                                 at::ScalarType Param::* dtype) {
  std::vector<std::vector<Param*>> groups;
  for (Param* param : params) {
    auto same = std::find_if(groups.begin(), groups.end(),
                             [&](auto& group) { return group.front()->*dtype == param->*dtype; });
    (same == groups.end() ? groups.emplace_back() : *same).push_back(param);
  }
  return groups;
}

// What the runtime keeps must be usable in training, whatever mode its caller was in.
struct PlainTensors {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_grad;
};

}  // namespace opbuild::dc
