// What the runtime knows: models, their parameters, and the work pending on each.
// One thread at a time drives a model (the caller's, or autograd's); only the tables are locked.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace opbuild::dc {

using at::Tensor;

// Python implements dc::fail, so an error has its opbuild type even inside a compiled graph.
[[noreturn]] inline void fail(const char* kind, const std::string& message) {
  torch::jit::Stack stack{std::string(kind), message};
  c10::Dispatcher::singleton().findSchemaOrThrow("dc::fail", "").callBoxed(&stack);
  TORCH_CHECK(false, message);
}

#define DC_CHECK(condition, ...) \
  if (!(condition)) ::opbuild::dc::fail("input", c10::str(__VA_ARGS__))

struct Counters {
  int64_t gathers = 0, gathered_bytes = 0;
  int64_t reductions = 0, reduced_bytes = 0;
  int64_t offloaded_bytes = 0, reloaded_bytes = 0;
};

struct Model;
struct Parcel;

// The activations of a forward pass that are still on the device, by their position in it.
using Staying = std::map<int64_t, std::weak_ptr<Parcel>>;

struct Param {
  Model* model;
  Tensor shard;
  std::vector<int64_t> shape;
  int64_t numel, shard_numel;
  at::ScalarType dtype, shard_dtype;  // of the gathered weight; of the shard and its gradient
  at::Device device = at::kCPU;
  bool replicated = false;  // a scalar that every rank holds
  bool persistent = false;  // release keeps the gathered weight
  bool deferred = false;    // the gradient is reduced only at an accumulation boundary
  bool muted = false;       // this backward pass does not want the gradient

  Tensor gathered;  // flat and padded
  Tensor sent;      // the input of a gather that nobody has waited for yet
  std::shared_ptr<std::vector<Param*>> companions;  // all that this gather carries
  int64_t gathered_version = 0;
  const void* gathered_from = nullptr;

  Tensor staged;  // this rank's sum of whole gradients, flat and padded
  bool queued = false;
  Tensor marked_grad;  // shard.grad as the last backward pass left it, while `staged` waits
  int64_t marked_version = 0;
};

struct Reduction {
  Param* param;
  Tensor sent, received;
};

struct Model {
  std::string group;  // empty: there is no process group
  int64_t world, rank, bucket_bytes;
  std::string replica_group;  // the ranks that hold the same shards; empty if there are none
  int64_t replicas;
  std::vector<std::unique_ptr<Param>> params;
  bool boundary = true, prefetch = true;
  bool lets_go = true;  // the back end drops a collective's buffers once it is done
  std::vector<Param*> bucket;
  std::vector<Reduction> reducing;   // among the ranks that share a parameter
  std::vector<Reduction> averaging;  // then among the replicas
  Param* trigger = nullptr;          // once its gather is due, that of `upcoming` starts
  std::vector<Param*> upcoming;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  std::shared_ptr<Staying> staying = std::make_shared<Staying>();
};

// Guards every table. It is held across a fork, or a data loader's worker could inherit it locked.
// So nothing under it may wait for another lock, or for the interpreter.
inline std::mutex& table_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

class Registry {
 public:
  static Registry& get() {
    static auto* registry = new Registry;  // leaked: tensors must not outlive the interpreter
    return *registry;
  }

  int64_t add(std::shared_ptr<Model> model) {
    std::lock_guard lock(table_mutex());
    models_[next_id_] = std::move(model);
    return next_id_++;
  }

  void add(Model& model, std::unique_ptr<Param> param) {
    std::lock_guard lock(table_mutex());
    by_storage_[storage_of(param->shard)] = param.get();
    model.params.push_back(std::move(param));
  }

  // The caller drops the model outside the lock: freeing a tensor can run Python code.
  std::shared_ptr<Model> remove(int64_t id) {
    std::lock_guard lock(table_mutex());
    auto entry = models_.extract(id);
    reindex();
    return entry ? std::move(entry.mapped()) : nullptr;
  }

  // The model with this id, or every model.
  std::vector<std::shared_ptr<Model>> models(std::optional<int64_t> id) {
    std::vector<std::shared_ptr<Model>> found;
    {
      std::lock_guard lock(table_mutex());
      for (auto& [key, model] : models_)
        if (!id || key == *id) found.push_back(model);
    }
    DC_CHECK(!id || !found.empty(), "No model has the id ", *id, ". Get one from create_model().");
    return found;
  }

  Model& model(int64_t id) { return *models(id).front(); }

  // By storage, because autograd and the compiler may hand over an alias of the shard.
  Param* find(const Tensor& shard) {
    std::lock_guard lock(table_mutex());
    for (int attempt = 0; attempt < 2; ++attempt) {
      auto found = by_storage_.find(storage_of(shard));
      if (found != by_storage_.end() && storage_of(found->second->shard) == found->first)
        return found->second;
      if (attempt == 0) reindex();  // `shard.data = ...` changes the storage
    }
    return nullptr;
  }

  Param& param(const Tensor& shard) {
    Param* param = find(shard);
    DC_CHECK(param, "A tensor of shape ", shard.sizes(), " is not a registered shard. ",
             "Parameters cannot be added or replaced after shard().");
    DC_CHECK(shard.dim() == 1 && shard.numel() == param->shard_numel && shard.is_contiguous() &&
                 shard.scalar_type() == param->shard_dtype && shard.device() == param->device,
             "The shard of a ", at::IntArrayRef(param->shape), " parameter was moved, cast or ",
             "resized. Do that before shard(), or pass compute_dtype.");
    return *param;
  }

 private:
  static const void* storage_of(const Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  void reindex() {
    by_storage_.clear();
    for (auto& [id, model] : models_)
      for (auto& param : model->params) by_storage_[storage_of(param->shard)] = param.get();
  }

  int64_t next_id_ = 0;
  std::map<int64_t, std::shared_ptr<Model>> models_;  // ordered: every rank visits them alike
  std::unordered_map<const void*, Param*> by_storage_;
};

}  // namespace opbuild::dc
