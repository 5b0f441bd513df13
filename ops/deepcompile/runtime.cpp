// The torch.ops.dc ops. Nothing here names a device: streams, events and collectives come
// through c10 and the dispatcher. One translation unit, as torch's headers are the build's cost.
//
// Ops that can start a collective return a token and take an earlier one as `after`. That data
// dependency is what keeps a compiler from changing their order.
#include <torch/library.h>

#include "gather.h"
#include "offload.h"
#include "reduce.h"

namespace opbuild::dc {
namespace {

using After = std::optional<Tensor>;
using Which = std::optional<int64_t>;  // one model, or all of them

Registry& registry() { return Registry::get(); }

Tensor token(const Tensor& like) { return at::empty({}, like.options().dtype(at::kByte)); }

// Graph ops

Tensor prefetch_params_fused(at::TensorList shards, bool early, const After&) {
  DC_CHECK(!shards.empty(), "prefetch_params_fused needs at least one shard.");
  std::vector<Param*> params;
  for (const Tensor& shard : shards) params.push_back(&registry().param(shard));
  Model& model = *params.front()->model;
  if (!early || model.prefetch) start_gather(params);
  if (!early && model.prefetch && model.trigger == params.front()) {
    model.trigger = nullptr;
    start_gather(model.upcoming);
  }
  return token(shards.front());
}

Tensor allgather_param(const Tensor& shard, at::IntArrayRef shape, at::ScalarType dtype,
                       const After&) {
  Param& param = registry().param(shard);
  DC_CHECK(shape == at::IntArrayRef(param.shape) && dtype == param.dtype,
           "This shard was registered as ", param.dtype, at::IntArrayRef(param.shape), ", not ",
           dtype, shape, ".");
  start_gather({&param});
  return param.gathered.narrow(0, 0, param.numel).view(shape).variable_data();
}

Tensor wait_allgather(const Tensor& weight, const Tensor& shard) {
  finish_gather(registry().param(shard));
  return weight.alias();
}

// The memory is freed once the graph has let go of the weight too, so a kernel that a compiler
// has moved past this call still reads a whole weight.
void release_param(const Tensor&, const Tensor& shard) {
  Param& param = registry().param(shard);
  if (!param.persistent) drop_gathered(param);
}

Tensor reduce_grad(const Tensor& grad, const Tensor& shard, bool last, const After&) {
  Param& param = registry().param(shard);
  DC_CHECK(grad.sizes() == at::IntArrayRef(param.shape), "A gradient of shape ", grad.sizes(),
           " does not fit a parameter of shape ", at::IntArrayRef(param.shape), ".");
  if (param.muted) return token(shard);
  PlainTensors plain;
  stage(param, grad.is_sparse() ? grad.to_dense() : grad);
  if (last && (param.model->boundary || !param.deferred)) enqueue(param);
  return token(shard);
}

// The handle

int64_t create_model(std::string group, int64_t world, int64_t rank, int64_t bucket_bytes,
                     std::string replica_group, int64_t replicas) {
  DC_CHECK(0 <= rank && rank < world && (world == 1 || !group.empty()), "Rank ", rank, " of ",
           world, " in group '", group, "' makes no sense.");
  DC_CHECK(replicas == 1 || (replicas > 1 && !group.empty() && !replica_group.empty()), replicas,
           " replicas in group '", replica_group, "' make no sense.");
  return registry().add(
      std::make_shared<Model>(Model{group, world, rank, bucket_bytes, replica_group, replicas}));
}

void register_param(int64_t id, const Tensor& shard, at::IntArrayRef shape, at::ScalarType dtype,
                    bool by_rows) {
  Model& model = registry().model(id);
  const int64_t numel = c10::multiply_integers(shape);
  const int64_t rows = by_rows && numel && !shape.empty() ? shape.front() : numel;
  const int64_t each = numel ? (rows + model.world - 1) / model.world * (numel / rows) : 1;
  DC_CHECK(shard.dim() == 1 && shard.numel() == each && shard.is_contiguous(), "A shard of ", shape,
           " over ", model.world, " ranks is flat with ", each, " elements, not ", shard.sizes());
  Param param{&model, shard, shape.vec(), numel, each, dtype, shard.scalar_type(), shard.device()};
  param.replicated = by_rows && shape.empty();
  registry().add(model, std::make_unique<Param>(std::move(param)));
}

void prefetch_after(const Tensor& trigger, at::TensorList shards) {
  Param& param = registry().param(trigger);
  param.model->trigger = &param;
  param.model->upcoming.clear();
  for (const Tensor& shard : shards) param.model->upcoming.push_back(&registry().param(shard));
}

void set_persistent(at::TensorList shards, bool persistent) {
  for (const Tensor& shard : shards) {
    Param& param = registry().param(shard);
    param.persistent = persistent;
    if (!persistent) drop_gathered(param);
  }
}

template <bool Param::* flag>
void set_flag(at::TensorList shards, bool value) {
  for (const Tensor& shard : shards) registry().param(shard).*flag = value;
}

void set_prefetch(int64_t id, bool enabled) { registry().model(id).prefetch = enabled; }

void set_offload(Which id, int64_t count, int64_t first) {
  offload_setting = {count, first};
  if (!id) return;
  offload_setting.counters = registry().model(*id).counters;
  offload_setting.staying = registry().model(*id).staying;
  offload_earlier();
}

void drop_weights(Which id) {
  for (auto& model : registry().models(id))
    for (auto& param : model->params) drop_gathered(*param);
}

void end_forward(Which id) {
  for (auto& model : registry().models(id)) {
    model->trigger = nullptr;
    for (auto& param : model->params)
      if (!param->persistent) drop_gathered(*param);
  }
}

bool start_forward(Which id) {
  end_forward(id);  // a pass that raised leaves weights behind
  bool stale = false;
  for (auto& model : registry().models(id)) stale |= has_stale_weight(*model, model->boundary);
  return stale;
}

void start_backward(bool boundary, Which id) {
  for (auto& model : registry().models(id)) {
    model->boundary = boundary;
    follow_cleared_grads(*model);
  }
}

void end_backward(Which id) {
  end_forward(id);
  for (auto& model : registry().models(id)) {
    for (auto& param : model->params) param->muted = false;
    settle(*model, model->boundary);
  }
}

void flush_grads(int64_t id, bool boundary) {
  Model& model = registry().model(id);
  follow_cleared_grads(model);
  settle(model, boundary);
  model.boundary |= boundary;
}

void reset(Which id) {
  drop_weights(id);
  for (auto& model : registry().models(id)) {
    arrived(*model, model->reducing);
    arrived(*model, model->averaging);
    model->bucket.clear();
    model->boundary = true;
    for (auto& param : model->params) {
      param->staged.reset();
      param->marked_grad.reset();
      param->queued = param->muted = false;
    }
  }
}

void destroy_model(int64_t id) { registry().remove(id); }

std::vector<int64_t> counters(int64_t id) {
  const Model& model = registry().model(id);
  auto bytes = [](const Tensor& tensor) { return tensor.defined() ? tensor.nbytes() : 0; };
  int64_t weights = 0, staged = 0, grads = 0;
  for (auto& param : model.params) {
    weights += bytes(param->gathered);
    staged += bytes(param->staged);
    grads += bytes(param->shard.grad());
  }
  const Counters& moved = *model.counters;
  return {moved.gathers,
          moved.gathered_bytes,
          moved.reductions,
          moved.reduced_bytes,
          moved.offloaded_bytes,
          moved.reloaded_bytes,
          weights,
          staged,
          grads};
}

// For ops that take part in graphs: autograd is the business of the passes, and Python adds fakes.
template <typename Function>
void def_graph_op(torch::Library& library, const std::string& schema, Function* function,
                  at::Tag layout = at::Tag::flexible_layout) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {layout});
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace

// A fragment, because a second owner of the namespace would abort the process while loading.
TORCH_LIBRARY_FRAGMENT(dc, m) {
  def_graph_op(m,
               "prefetch_params_fused(Tensor[] shards, bool early=False, Tensor? after=None)"
               " -> Tensor",
               prefetch_params_fused);
  def_graph_op(m,
               "allgather_param(Tensor shard, int[] shape, ScalarType dtype, Tensor? after=None)"
               " -> Tensor",
               allgather_param);
  def_graph_op(m, "wait_allgather(Tensor(a) weight, Tensor shard) -> Tensor(a)", wait_allgather);
  def_graph_op(m, "release_param(Tensor weight, Tensor shard) -> ()", release_param);
  def_graph_op(m,
               "reduce_grad(Tensor grad, Tensor shard, bool last=True, Tensor? after=None)"
               " -> Tensor",
               reduce_grad);
  def_graph_op(m, "offload_tensor(Tensor tensor, int index=0, Tensor? after=None) -> Tensor",
               offload_tensor, at::Tag::needs_exact_strides);
  def_graph_op(m, "wait_offload(Tensor ticket) -> Tensor", wait_offload);
  def_graph_op(m, "reload_tensor(Tensor ticket) -> Tensor", reload_tensor);
  def_graph_op(m, "wait_reload(Tensor ticket, int[] order) -> Tensor", wait_reload);

  m.def("fail(str kind, str message) -> ()");
  m.def("create_model", create_model);
  m.def("destroy_model", destroy_model);
  m.def("register_param", register_param);
  m.def("set_persistent", set_persistent);
  m.def("set_deferred", set_flag<&Param::deferred>);
  m.def("set_muted", set_flag<&Param::muted>);
  m.def("set_prefetch", set_prefetch);
  m.def("prefetch_after", prefetch_after);
  m.def("set_offload", set_offload);
  m.def("start_forward", start_forward);
  m.def("end_forward", end_forward);
  m.def("start_backward", start_backward);
  m.def("end_backward", end_backward);
  m.def("flush_grads", flush_grads);
  m.def("drop_weights", drop_weights);
  m.def("reset", reset);
  m.def("counters", counters);
  m.def("host_buffer", host_buffer);
}

}  // namespace opbuild::dc
