// A "cuda" device for a CPU build of torch. Its memory is the host's and its operators are the CPU's, but it keeps a
// GPU's rules: no mixing with CPU tensors, a generator of its own, backward passes on another thread, no use after fork.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace {

using c10::DispatchKey;
const c10::Device kGpu(c10::kCUDA, 0), kHost(c10::kCPU);

void start() {
  static const pid_t owner = getpid();
  TORCH_CHECK(owner == getpid(), "Cannot re-initialize CUDA in forked subprocess.");
}

struct GpuAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto memory = c10::GetCPUAllocator()->allocate(size);
    memory.unsafe_set_device(kGpu);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  c10::Device getDevice() const override { return kGpu; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kGpu); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct GpuGenerator : at::CPUGeneratorImpl {
  GpuGenerator() { device_ = kGpu; }
};

at::Generator& default_generator = *new at::Generator();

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
    storage->set_allocator(device.is_cuda() ? &allocator : c10::GetCPUAllocator());
  }
};

// Tensors that pass for the CPU's while one of its kernels runs.
struct Disguised : std::vector<at::Tensor> {
  ~Disguised() {
    for (const auto& tensor : *this) Label::put(tensor, kGpu);
  }
};

template <class Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

bool may_be_on_host(const std::string& op, const c10::Argument& argument, const at::Tensor& tensor) {
  const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool is_index = argument.name() == "indices" && op.find("index") != std::string::npos;
  return op == "aten::copy_" || is_index || (tensor.dim() == 0 && !is_written);
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  static std::recursive_mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  start();
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  auto generator = default_generator;
  Disguised disguised;
  for (size_t n = 0; n < schema.arguments().size(); n++) {
    auto& value = (*stack)[first + n];
    each_tensor(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) return disguised.push_back(tensor);
      TORCH_CHECK(may_be_on_host(schema.name(), schema.arguments()[n], tensor),
                  "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", schema.name());
    });
    if (value.isDevice()) value = kHost;
    if (value.isGenerator()) {
      generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = c10::IValue();
    }
  }
  for (const auto& value : c10::ArrayRef(*stack).slice(first)) {
    if (!value.isStorage()) continue;
    TORCH_CHECK(value.toStorage().device().is_cuda(), "Attempted to set the storage of a cuda tensor to a cpu one");
    value.toStorage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(kHost);
  }
  const bool gives_host_tensor = schema.name() == "aten::copy_" && (*stack)[first].toTensor().is_cpu();
  for (const auto& tensor : disguised) Label::put(tensor, kHost);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  // Inductor expects the layout of torch's own CUDA kernels, since there is no cuDNN.
  for (size_t n = first; n < stack->size() && schema.name().starts_with("aten::convolution"); n++)
    if ((*stack)[n].isTensor() && (*stack)[n].toTensor().defined()) (*stack)[n] = (*stack)[n].toTensor().contiguous();
  for (size_t n = first; n < stack->size() && !gives_host_tensor; n++)
    each_tensor((*stack)[n], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.layout() == c10::kStrided, "The simulated GPU has only strided tensors.");
      disguised.push_back(tensor);
    });
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override { start(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<GpuGenerator>(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" void make_default(c10::GeneratorImpl* generator) {
  default_generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// Call it once torch is imported.
extern "C" void register_operators() {
  // These reach a device's kernel directly, and not through the dispatcher.
  const std::set<std::string> also = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  c10::SetAllocator(c10::kCUDA, &allocator);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.getNamespace() == "aten" && (op->hasKernelForDispatchKey(DispatchKey::CPU) || also.count(name.name)))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}
