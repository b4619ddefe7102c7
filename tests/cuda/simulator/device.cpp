// Two "cuda" devices for a CPU build of torch. Their memory is the host's and their operators are the CPU's, but they
// keep a GPU's rules: no mixing of devices, generators of their own, backward passes on another thread, no use after fork.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>
#include <unistd.h>

#include <csignal>

#include "capture.h"
#include "memory.h"

namespace {

using c10::DispatchKey;
using c10::GeneratorImpl;
const c10::Device kHost(c10::kCPU);

void start() {
  static const pid_t owner = getpid();
  TORCH_CHECK(owner == getpid(), "Cannot re-initialize CUDA in forked subprocess.");
}

// Its state is that of a CPU's generator, which the graph-safe methods share between two of these.
struct GpuGenerator : GeneratorImpl {
  at::Generator state;
  GpuGenerator(c10::DeviceIndex index, at::Generator state = at::detail::createCPUGenerator())
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(DispatchKey::CUDA)), state(std::move(state)) {}
  void set_current_seed(uint64_t seed) override { state.set_current_seed(seed); }
  uint64_t current_seed() const override { return state.current_seed(); }
  uint64_t seed() override { return state.unsafeGetGeneratorImpl()->seed(); }
  void set_offset(uint64_t) override { TORCH_CHECK(false, "The simulated GPU's generator has no offset."); }
  uint64_t get_offset() const override { TORCH_CHECK(false, "The simulated GPU's generator has no offset."); }
  void set_state(const c10::TensorImpl& to) override { state.unsafeGetGeneratorImpl()->set_state(to); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return state.unsafeGetGeneratorImpl()->get_state(); }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = static_cast<GpuGenerator&>(*other).state;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<GpuGenerator>(device_.index(), state);
  }
  GeneratorImpl* clone_impl() const override { return new GpuGenerator(device_.index(), state.clone()); }
};

auto* default_generators = new at::Generator[kDevices];

// The CPU's kernels draw from the CPU's generator, so that borrows the state of the GPU's.
struct Drawing {
  at::Generator gpu, host = at::detail::getDefaultCPUGenerator();
  at::Tensor before = host.get_state();
  explicit Drawing(at::Generator generator) : gpu(std::move(generator)) { host.set_state(gpu.get_state()); }
  ~Drawing() {
    gpu.set_state(host.get_state());
    host.set_state(before);
  }
};

struct Label : c10::TensorImpl {
  static void put(const at::Tensor& tensor, c10::Device device) {
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->_change_backend_component_keys(device);
    impl->*(&Label::device_opt_) = device;
    auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
    storage->_mutable_data_ptr_no_checks().unsafe_set_device(device);
    storage->set_allocator(device.is_cuda() ? &memory::allocator : c10::GetCPUAllocator());
  }
};

// Tensors that pass for the CPU's while one of its kernels runs, with the devices that they are on.
struct Disguised : std::vector<std::pair<at::Tensor, c10::Device>> {
  // What that kernel has allocated moves to the GPU's memory.
  void adopt() const {
    for (const auto& [tensor, device] : *this) {
      auto* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
      auto& data = storage->_mutable_data_ptr_no_checks();
      if (data.get_deleter() != c10::GetCPUAllocator()->raw_deleter()) continue;
      auto moved = memory::take(storage->nbytes(), device);
      if (streams::is_capturing()) capture::remember(moved.get(), storage->nbytes());
      if (storage->nbytes()) memcpy(moved.get(), data.get(), storage->nbytes());
      data = std::move(moved);
    }
  }
  ~Disguised() {
    for (const auto& [tensor, device] : *this) Label::put(tensor, device);
  }
};

template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Outside a CUDA graph, efficient attention keeps these on the host, and reads them through host pointers.
bool is_on_host(const c10::Argument& argument) {
  return argument.name().starts_with("philox_") && !streams::is_capturing();
}

bool may_be_on_host(const std::string& op, const c10::Argument& argument, const at::Tensor& tensor) {
  const bool is_index = argument.name() == "indices" && op.find("index") != std::string::npos;
  return op == "aten::copy_" || is_index || (tensor.dim() == 0 && !is_written(argument));
}

bool waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.schema().name() == "aten::copy_")
    return arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu() && !arguments[2].toBool();
  if (op.schema().name() != "aten::index" && op.schema().name() != "aten::_index_put_impl_")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  bool has_mask = false;
  each_tensor(arguments[1], [&](const at::Tensor& index) { has_mask |= index.dtype() == at::kBool; });
  return has_mask;
}

bool launches_kernel(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  const bool is_view = !schema.is_mutable() && schema.hasAnyAliasInfo();
  return !(is_view || op.hasTag(at::Tag::inplace_view) || schema.name().starts_with("aten::empty"));
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  static std::recursive_mutex one_at_a_time;
  start();
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const auto given = [&] { return c10::ArrayRef(*stack).slice(first); };
  std::optional<c10::Device> device;
  std::optional<at::Generator> generator;
  std::unique_lock lock(one_at_a_time);
  std::vector<std::pair<at::Tensor, c10::Device>> on_gpu;
  const bool is_captured = streams::is_capturing() && launches_kernel(op), does_wait = waits(op, given());
  auto captured = is_captured ? capture::by_address(given()) : c10::Stack();
  for (size_t n = 0; n < schema.arguments().size(); n++) {
    auto& value = (*stack)[first + n];
    const auto& argument = schema.arguments()[n];
    each_tensor(value, [&](const at::Tensor& tensor) {
      const bool is_misplaced = tensor.is_cuda() ? device.value_or(tensor.device()) != tensor.device()
                                                 : !may_be_on_host(schema.name(), argument, tensor);
      TORCH_CHECK(!is_misplaced || schema.name() == "aten::copy_",
                  "Expected all tensors to be on the same device, but found several in ", schema.name());
      if (!tensor.is_cuda()) return;
      if (is_on_host(argument) && !memory::blocks.at(int64_t(tensor.storage().data())).pool) raise(SIGSEGV);
      device = device.value_or(tensor.device());
      on_gpu.emplace_back(tensor, tensor.device());
      if (is_captured && is_written(argument)) capture::remember(tensor.storage().mutable_data(), tensor.storage().nbytes());
    });
    if (value.isDevice()) {
      device = {c10::kCUDA, streams::Guard::index(value.toDevice())};
      TORCH_CHECK(device->index() < kDevices, "CUDA error: invalid device ordinal");
      value = kHost;
    }
    if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
  }
  device = device.value_or(c10::Device(c10::kCUDA, streams::device));
  streams::launched += launches_kernel(op);
  if (does_wait) {
    lock.unlock();
    streams::wait(device->index());
    lock.lock();
  }
  for (const auto& value : given()) {
    if (!value.isStorage()) continue;
    TORCH_CHECK(value.toStorage().device() == device, "Attempted to set the storage of a tensor to another device's");
    value.toStorage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(kHost);
  }
  const bool gives_host_tensor = schema.name() == "aten::copy_" && (*stack)[first].toTensor().is_cpu();
  {
    Disguised disguised{on_gpu};
    for (const auto& [tensor, _] : disguised) Label::put(tensor, kHost);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator.value_or(default_generators[device->index()]));
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    // Inductor expects the layout of torch's own CUDA kernels, since there is no cuDNN.
    for (size_t n = first; n < stack->size() && schema.name().starts_with("aten::convolution"); n++)
      if ((*stack)[n].isTensor() && (*stack)[n].toTensor().defined()) (*stack)[n] = (*stack)[n].toTensor().contiguous();
    for (size_t n = first; n < stack->size() && !gives_host_tensor; n++)
      each_tensor((*stack)[n], [&](const at::Tensor& tensor) {
        TORCH_CHECK(tensor.layout() == c10::kStrided, "The simulated GPU has only strided tensors.");
        if (!is_on_host(schema.returns()[n - first])) disguised.emplace_back(tensor, *device);
      });
    disguised.adopt();
  }
  if (is_captured) capture::steps.push_back({op, std::move(captured), capture::by_address(given())});
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor&,
                         const std::optional<at::Tensor>&, double, bool, std::optional<double>, bool) {
  const bool fits = query.dim() == 4 && query.size(-1) % 8 == 0 && query.size(1) == key.size(1) && query.dtype() != at::kDouble;
  const bool is_efficient = fits && at::globalContext().userEnabledMemEfficientSDP();
  return int64_t(is_efficient ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override { start(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return memory::totals[index].peak > 0; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex current_device() const override { return streams::device; }
  DeviceIndex getCurrentDevice() const override { return streams::device; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &memory::allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[index < 0 ? streams::device : index];
  }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<GpuGenerator>(index); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void make_default(GeneratorImpl* generator) {
  default_generators[generator->device().index()] = at::Generator(c10::intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// Call it once torch is imported.
extern "C" void register_operators() {
  // These reach a device's kernel directly, and not through the dispatcher.
  const std::set<std::string> also = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  c10::SetAllocator(c10::kCUDA, &memory::allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.getNamespace() != "aten" || name.name == "aten::_fused_sdp_choice") continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || also.count(name.name))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
  library->impl("_fused_sdp_choice", &choose_attention);
}
