// The simulated GPUs' streams and events. Work is done at once, but counts as queued until the host waits for it.

#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <set>

constexpr int kDevices = 2;

namespace streams {

// The host can be this many launches ahead of the device.
constexpr int64_t kQueue = 1024;
thread_local c10::DeviceIndex device = 0;
thread_local c10::StreamId current[kDevices] = {};
std::atomic<int64_t> made = 0, launched = 0, finished = 0;
// The stream that a CUDA graph is recording, if any is.
std::atomic<int64_t> capturing = -1;
void (*on_wait)(int64_t device) = nullptr;

bool is_capturing() { return current[device] == capturing; }

void wait(c10::DeviceIndex on, int64_t until = launched) {
  TORCH_CHECK(!is_capturing(), "CUDA error: operation not permitted when stream is capturing");
  finished = std::max<int64_t>(finished, until);
  if (on_wait) on_wait(on);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::DeviceIndex index(c10::Device of) { return of.has_index() ? of.index() : device; }
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {c10::kCUDA, device}; }
  c10::Device exchangeDevice(c10::Device to) const override { return {c10::kCUDA, std::exchange(device, index(to))}; }
  void setDevice(c10::Device to) const override { device = index(to); }
  void uncheckedSetDevice(c10::Device to) const noexcept override { device = index(to); }

  static c10::Stream stream(c10::Device on, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index(on)}, id);
  }
  c10::Stream getStream(c10::Device on) const override { return stream(on, current[index(on)]); }
  c10::Stream getDefaultStream(c10::Device on) const override { return stream(on, 0); }
  c10::Stream getNewStream(c10::Device on, int) const override { return stream(on, ++made); }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(current[to.device_index()], to.id()));
  }
  bool isStreamCapturing(const c10::Stream& which) const override { return which.id() == capturing; }
  bool queryStream(const c10::Stream&) const override { return finished == launched; }
  void synchronizeStream(const c10::Stream& which) const override { wait(which.device_index()); }
  void synchronizeDevice(c10::DeviceIndex on) const override { wait(on < 0 ? device : on); }

  // An event is the number of the launch that comes after it.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(++launched);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return int64_t(event) <= std::max<int64_t>(finished, launched - kQueue); }
  void synchronizeEvent(void* event) const override { wait(device, int64_t(event)); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace streams

extern "C" {

void listen_for_waits(void (*listener)(int64_t)) { streams::on_wait = listener; }
int64_t current_device() { return streams::device; }
int64_t exchange_device(int64_t to) { return to < 0 ? -1 : std::exchange(streams::device, to); }
int64_t is_capturing() { return streams::is_capturing(); }
}
