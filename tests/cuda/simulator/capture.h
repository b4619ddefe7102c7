// What a CUDA graph records: operators with the addresses of their tensors, and every other argument as it then was.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include "streams.h"

namespace capture {

struct Step {
  c10::OperatorHandle op;
  c10::Stack arguments, results;
};

auto& steps = *new std::vector<Step>();
// A capture runs no kernel. Here it does, so what they overwrite is put back afterwards.
auto& overwritten = *new std::vector<std::pair<void*, std::string>>();

void remember(void* address, size_t size) { overwritten.emplace_back(address, std::string((char*)address, size)); }

at::Tensor by_address(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor.clone();
  const auto& storage = tensor.storage();
  c10::Storage borrowed({}, storage.nbytes(), c10::DataPtr(const_cast<void*>(storage.data()), tensor.device()));
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(borrowed), c10::DispatchKey::CUDA, tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return made;
}

c10::IValue by_address(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return by_address(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t n = 0; n < list.size(); n++) list.set(n, by_address(list.get(n)));
  return list;
}

c10::Stack by_address(c10::ArrayRef<c10::IValue> values) {
  c10::Stack found;
  for (const auto& value : values) found.push_back(by_address(value));
  return found;
}

void store(const c10::IValue& result, const c10::IValue& place) {
  if (result.isTensor() && result.toTensor().defined() && !result.toTensor().is_same(place.toTensor()))
    place.toTensor().copy_(result.toTensor());
  for (size_t n = 0; result.isList() && n < result.toListRef().size(); n++)
    store(result.toListRef()[n], place.toListRef()[n]);
}

}  // namespace capture

extern "C" {

void begin_capture(int64_t stream) { streams::capturing = stream; }
void remember(void* address, int64_t size) { capture::remember(address, size); }
int64_t steps_captured() { return capture::steps.size(); }

void end_capture() {
  streams::capturing = -1;
  for (auto& saved = capture::overwritten; !saved.empty(); saved.pop_back())
    saved.back().second.copy((char*)saved.back().first, saved.back().second.size());
}

void replay_steps(int64_t first, int64_t end) {
  const c10::InferenceMode as_kernels;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autocast_dispatch_keyset);
  for (const auto& step : c10::ArrayRef(capture::steps).slice(first, end - first)) {
    auto stack = step.arguments;
    step.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CUDA), &stack);
    for (size_t n = 0; n < stack.size(); n++) capture::store(stack[n], step.results[n]);
  }
}
}
