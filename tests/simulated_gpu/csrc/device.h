// What torch asks of a device type: the current device, streams, events and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace fake_cuda {

inline c10::Device add_index(c10::Device device) {
  return {CUDA, device.has_index() ? device.index() : current_card};
}

// Each card has a generator of its own. It is of the CPU's kind, since the CPU's kernels draw from it.
inline at::Generator& get_generator(int card) {
  static auto& generators = *[] {
    auto* made = new std::vector<at::Generator>(MAX_CARDS);
    std::generate(made->begin(), made->end(), [] { return at::detail::createCPUGenerator(); });
    return made;
  }();
  return generators[card < 0 ? current_card : card];
}

// Every stream is the default stream, and every event stands for all work so far.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return MAX_CARDS; }
  c10::Device getDevice() const override { return {CUDA, current_card}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_card = add_index(device).index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, add_index(device)); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return getStream(stream.device()); }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 0; }
  bool queryEvent(void*) const override { return queue.is_idle(); }
  bool queryStream(const c10::Stream&) const override { return queue.is_idle(); }
  void synchronizeEvent(void*) const override { queue.synchronize(); }
  void synchronizeStream(const c10::Stream&) const override { queue.synchronize(); }
  void synchronizeDevice(c10::DeviceIndex) const override { queue.synchronize(); }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace fake_cuda

namespace at {

// torch looks for a class of this name, once, to learn whether there is a CUDA.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return fake_cuda::MAX_CARDS; }
  DeviceIndex getCurrentDevice() const override { return fake_cuda::current_card; }
  const Generator& getDefaultGenerator(DeviceIndex card) const override { return fake_cuda::get_generator(card); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getCUDADeviceAllocator() const override { return &fake_cuda::card_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &fake_cuda::pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return fake_cuda::PinnedAllocator::contains(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
