// Activations on their way to the host and back.
//
// A graph saves a ticket in place of the activation: a tensor of the same shape with no elements
// of its own, whose storage owns a Parcel. The parcel holds the activation or its host copy, so
// the same graph serves with and without offloading, and dropping the graph frees everything.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "registry.h"

namespace opbuild::dc {

// When the device is the CPU, the only other place is a file: the kernel can evict its pages.
inline Tensor file_backed(int64_t numel, at::ScalarType dtype) {
  const size_t bytes = std::max<size_t>(1, numel * c10::elementSize(dtype));
  const char* setting = std::getenv("TMPDIR");
  const std::string folder = setting && *setting ? setting : "/tmp";
  std::string path = folder + "/opbuild-offload-XXXXXX";
  const int file = mkostemp(path.data(), O_CLOEXEC);
  int error = file < 0 ? errno : 0;
  void* data = MAP_FAILED;
  if (file >= 0) {
    unlink(path.c_str());
    error = posix_fallocate(file, 0, bytes);  // a full disk is an error now, not SIGBUS later
    if (!error) data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!error && data == MAP_FAILED) error = errno;
    close(file);
  }
  DC_CHECK(!error, "Cannot offload ", bytes, " bytes to ", folder, ": ", std::strerror(error),
           ". Point TMPDIR at a folder with room, or raise memory_budget.");
  return at::from_blob(
      data, {numel}, [bytes](void* start) { munmap(start, bytes); }, at::TensorOptions(dtype));
}

// Flat room outside the device for the elements of `like`.
inline Tensor host_buffer(const Tensor& like) {
  if (like.is_cpu()) return file_backed(like.numel(), like.scalar_type());
  return at::empty({like.numel()}, at::TensorOptions(like.scalar_type()).pinned_memory(true));
}

// The table's value for a device, which is made outside the lock.
template <typename Value, typename Make>
Value once_for(at::Device device, std::unordered_map<at::Device, Value>& table, Make make) {
  std::unique_lock lock(table_mutex());
  if (auto found = table.find(device); found != table.end()) return found->second;
  lock.unlock();
  Value made = make();
  std::lock_guard again(table_mutex());
  return table.emplace(device, made).first->second;
}

// A copy beside the compute stream. Its device buffer belongs to the compute stream, and must be
// held until `finish` has made that stream wait.
class Transfer {
 public:
  enum Direction { kToHost, kToDevice };

  void start(const Tensor& to, const Tensor& from, Direction direction) {
    device_ = (direction == kToHost ? from : to).device();
    if (device_.is_cpu()) {
      to.copy_(from);
      return;
    }
    c10::impl::VirtualGuardImpl backend(device_.type());
    const c10::Stream side = side_stream(backend, direction);
    c10::Event ready(device_.type());
    ready.record(backend.getStream(device_));
    ready.block(side);
    c10::StreamGuard guard(side);
    to.copy_(from, /*non_blocking=*/true);
    done_.emplace(device_.type());
    done_->record(side);
  }

  void finish() {
    if (!done_) return;
    done_->block(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
    done_.reset();
  }

 private:
  c10::Stream side_stream(const c10::impl::VirtualGuardImpl& backend, Direction direction) {
    static std::unordered_map<at::Device, c10::Stream> streams[2];
    return once_for(device_, streams[direction],
                    [&] { return backend.getStreamFromGlobalPool(device_); });
  }

  at::Device device_ = at::kCPU;
  std::optional<c10::Event> done_;
};

struct Parcel {
  Tensor on_device, on_host;
  std::vector<int64_t> strides;
  Transfer transfer;
  std::shared_ptr<Counters> counters;

  ~Parcel() {
    try {
      transfer.finish();
    } catch (const c10::Error&) {  // the device is already gone, at exit
    }
  }
};

// Of a pass's activations, the first `count` leave the device. The running graph's start at
// `first`.
struct OffloadSetting {
  int64_t count = std::numeric_limits<int64_t>::max(), first = 0;
  std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  std::shared_ptr<Staying> staying = std::make_shared<Staying>();
};
inline thread_local OffloadSetting offload_setting;

inline void delete_ticket(void* context) { delete static_cast<std::shared_ptr<Parcel>*>(context); }

inline Tensor make_ticket(std::shared_ptr<Parcel> parcel, const Tensor& like) {
  // Something valid for every ticket to point at.
  static auto& elements = *new std::unordered_map<at::Device, Tensor>;
  Tensor element = once_for(like.device(), elements,
                            [&] { return at::empty({16}, like.options().dtype(at::kByte)); });
  const std::vector<int64_t> strides(like.dim(), 0);
  return at::for_blob(element.data_ptr(), like.sizes())
      .strides(at::IntArrayRef(strides))
      .context(new std::shared_ptr<Parcel>(std::move(parcel)), delete_ticket)
      .options(like.options())
      .target_device(like.device())
      .make_tensor();
}

inline std::shared_ptr<Parcel> parcel_of(const Tensor& ticket) {
  auto* parcel = ticket.storage().data_ptr().cast_context<std::shared_ptr<Parcel>>(delete_ticket);
  DC_CHECK(parcel, "This tensor is not a ticket from dc.offload_tensor. A hook that copies saved ",
           "tensors, such as save_on_cpu, cannot be combined with a memory_budget.");
  return *parcel;
}

inline Tensor flat(const Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }

inline void start_offload(Parcel& parcel) {
  Tensor& tensor = parcel.on_device;
  if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.contiguous();
  parcel.strides = tensor.strides().vec();
  parcel.on_host = host_buffer(tensor);
  parcel.transfer.start(parcel.on_host, flat(tensor), Transfer::kToHost);
  parcel.counters = offload_setting.counters;
  parcel.counters->offloaded_bytes += tensor.nbytes();
}

// A pass of several graphs may find only in a later one that the earlier ones must make room.
inline void offload_earlier() {
  at::NoGradGuard no_grad;
  Staying& staying = *offload_setting.staying;
  if (offload_setting.first == 0) staying.clear();
  while (!staying.empty() && staying.begin()->first < offload_setting.count) {
    if (auto parcel = staying.extract(staying.begin()).mapped().lock()) {
      start_offload(*parcel);
      parcel->transfer.finish();
      parcel->on_device.reset();
    }
  }
}

inline Tensor offload_tensor(const Tensor& tensor, int64_t index, const std::optional<Tensor>&) {
  at::NoGradGuard no_grad;
  auto parcel = std::make_shared<Parcel>();
  parcel->on_device = tensor.detach();
  const int64_t position = offload_setting.first + index;
  if (position < offload_setting.count) start_offload(*parcel);
  else (*offload_setting.staying)[position] = parcel;
  return make_ticket(std::move(parcel), tensor);
}

inline Tensor wait_offload(const Tensor& ticket) {
  auto parcel = parcel_of(ticket);
  parcel->transfer.finish();
  if (parcel->on_host.defined()) parcel->on_device.reset();
  return make_ticket(std::move(parcel), ticket);
}

inline void start_reload(Parcel& parcel, const Tensor& ticket) {
  if (parcel.on_device.defined()) return;
  Tensor buffer = at::empty({ticket.numel()}, ticket.options());
  parcel.transfer.start(buffer, parcel.on_host, Transfer::kToDevice);
  parcel.on_device = buffer.as_strided(ticket.sizes(), parcel.strides).detach();
  parcel.counters->reloaded_bytes += buffer.nbytes();
}

inline Tensor reload_tensor(const Tensor& ticket) {
  auto parcel = parcel_of(ticket);
  start_reload(*parcel, ticket);
  return make_ticket(std::move(parcel), ticket);
}

// The activation, dense, with its dimensions laid out in `order` (outermost first).
inline Tensor wait_reload(const Tensor& ticket, at::IntArrayRef order) {
  auto parcel = parcel_of(ticket);
  start_reload(*parcel, ticket);
  parcel->transfer.finish();
  Tensor value = parcel->on_device.detach();
  if (parcel->on_host.defined()) parcel->on_device.reset();  // a second backward reloads it
  if (value.permute(order).is_contiguous()) return value;
  return at::empty_permuted(value.sizes(), order, value.options()).copy_(value);
}

}  // namespace opbuild::dc
